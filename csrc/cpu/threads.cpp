#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "core/status.h"

namespace gradvar {

struct Loop {
  const Team& team;
  i64 tasks;
  std::atomic<i64> next{0}, finished{0};
  std::atomic<bool> cancelled{false};
};

namespace {
// A child forked after an OpenMP region waits for ever on threads that it did not inherit, unless
// the pool is taken down first.
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}  // namespace

int default_threads() {
  const char* text = std::getenv("GRADVAR_NUM_THREADS");
  if (!text || !*text) return lesser(omp_get_max_threads(), kMaxThreads);
  char* end;
  const long threads = std::strtol(text, &end, 10);
  GRADVAR_REQUIRE(!*end && threads >= 1 && threads <= kMaxThreads,
                  "GRADVAR_NUM_THREADS is '%s'; set it to a whole number from 1 to %d, or unset it",
                  text, kMaxThreads);
  return static_cast<int>(threads);
}

bool keep_going(const Worker& worker, double task_fraction) {
  Loop& loop = *worker.loop;
  const Team& team = loop.team;
  // Worker 0 is the calling thread, the only one on which Python sees signals.
  if (worker.index == 0 && team.progress && !loop.cancelled) {
    const double done = (static_cast<double>(loop.finished) + task_fraction) / loop.tasks;
    const double fraction = team.progress_from + done * (team.progress_to - team.progress_from);
    if (team.progress(team.progress_user, fraction)) loop.cancelled = true;
  }
  return !loop.cancelled;
}

bool wait_for_turn(const i64* counter, i64 number, const Worker& worker) {
  while (__atomic_load_n(counter, __ATOMIC_ACQUIRE) != number) {
    if (!keep_going(worker, 0)) return false;
    sched_yield();
  }
  return true;
}

void pass_turn(i64* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }

void run_tasks(const Team& team, i64 tasks, void (*task)(void*, i64, const Worker&),
               void* closure) {
  Loop loop{team, tasks};
  const auto work = [&](int index) {
    const Worker worker{&loop, index};
    for (i64 next; (next = loop.next++) < tasks && keep_going(worker, 0); ++loop.finished) {
      task(closure, next, worker);
    }
    // Keep listening for a cancellation while the others finish their last tasks.
    while (index == 0 && team.progress && loop.finished < tasks && keep_going(worker, 0)) {
      sched_yield();
    }
  };
  if (team.threads == 1 || tasks <= 1) {
    work(0);
  } else {
#pragma omp parallel num_threads(team.threads)
    work(omp_get_thread_num());
  }
  if (loop.cancelled) fail(GRADVAR_CANCELLED, "cancelled by context->progress");
}

}  // namespace gradvar
