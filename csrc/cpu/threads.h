// Parallel loops. Tasks go to whichever thread is free, so for results that do not depend on the
// thread count, an operation fixes its tasks from the shapes alone and merges them in task order.
#pragma once

#include "core/portable.h"

namespace gradvar {

constexpr int kMaxThreads = 4096;

int default_threads();

struct Team {
  int threads;
  int (*progress)(void* user, double fraction);
  void* progress_user;
  // The part of the whole call that the next loop stands for.
  double progress_from = 0, progress_to = 1;
};

template <class T>
struct PerThread {
  T* base;
  i64 stride;
};

struct Loop;
struct Worker {
  Loop* loop;
  int index;
};

template <class T>
GRADVAR_INLINE T* own(const PerThread<T>& memory, const Worker& worker) {
  return memory.base + memory.stride * worker.index;
}

// Long tasks call this every millisecond or so, with the share of the task that is done, and
// return early when it says false.
bool keep_going(const Worker& worker, double task_fraction);

// Tasks that write to one place can do so in their order: each waits until the counter has its
// number, and then passes it on. Tasks start in order, so the earliest never waits. False if the
// loop was cancelled meanwhile.
bool wait_for_turn(const i64* counter, i64 number, const Worker& worker);
void pass_turn(i64* counter);

void run_tasks(const Team& team, i64 tasks, void (*task)(void*, i64, const Worker&), void* closure);

// Calls body(task, worker) for each task. The body must not throw.
template <class Body>
GRADVAR_INLINE void parallel_for(const Team& team, i64 tasks, Body body) {
  run_tasks(
      team, tasks,
      [](void* closure, i64 task, const Worker& worker) {
        (*static_cast<Body*>(closure))(task, worker);
      },
      &body);
}

// The same for tasks that fill adjacent parts of an array. A thread takes a run of them: two that
// fault in the same page of new memory both clear it, or wait for each other's lock.
template <class Body>
GRADVAR_INLINE void parallel_for_runs(const Team& team, i64 tasks, Body body) {
  const i64 run = greater<i64>(1, tasks / (8 * team.threads));
  parallel_for(team, ceil_div(tasks, run), [&](i64 index, const Worker& worker) {
    for (i64 done = 0; done < lesser(run, tasks - index * run); ++done) {
      if (done && !keep_going(worker, 1.0 * done / run)) return;
      body(index * run + done, worker);
    }
  });
}

}  // namespace gradvar
