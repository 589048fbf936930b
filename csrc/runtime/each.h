// Light steps, written once for both devices as a job: a plain struct in an operation's jobs.h.
//
//   for_each     apply(job, item) for every item
//   reduce_each  add(job, item, i, totals) for i < length, then finish(job, item, totals)
//
// A job names its kernel's file and name, and that file declares it with GRADVAR_FOR_EACH or
// GRADVAR_REDUCE_EACH.
#pragma once

#include "runtime/call.h"

namespace gradvar {

constexpr i64 kEachPerTask = 1 << 14;

// Enough blocks to fill the card; kernels stride over the rest.
inline i64 grid_for(const Call& call, i64 blocks) {
  return lesser<i64>(blocks, 32 * call.multiprocessors());
}

template <class Job>
void for_each(Call& call, const Job& job, i64 items) {
  if (!call.ready()) return;
  if (call.on_gpu()) {
    return call.launch({Job::kSource, Job::kKernel, kEachThreads, 0},
                       grid_for(call, ceil_div(items, kEachThreads)),
                       EachParameters<Job>{job, items, 1});
  }
  const i64 tasks = ceil_div(items, kEachPerTask);
  parallel_for_runs(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    const Job local = job;  // so that the compiler knows that stores cannot change it
    const i64 end = lesser(items, (task + 1) * kEachPerTask);
    for (i64 item = task * kEachPerTask; item < end; ++item) apply(local, item);
  });
}

// On the CPU, where a job has a vector kernel that takes a range of rows of `width` elements.
template <class Job>
void for_rows(Call& call, const Job& job, i64 rows, i64 width,
              void (*kernel)(const Job&, i64, i64)) {
  if (!call.ready()) return;
  const i64 per_task = ceil_div(2 * kEachPerTask, width), tasks = ceil_div(rows, per_task);
  parallel_for_runs(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    kernel(job, task * per_task, lesser(rows, (task + 1) * per_task));
  });
}

// for_each over a matrix of items, with that kernel on the CPU.
template <class Job>
void for_each_row(Call& call, const Job& job, i64 rows, i64 width,
                  void (*kernel)(const Job&, i64, i64)) {
  call.on_gpu() ? for_each(call, job, rows * width) : for_rows(call, job, rows, width, kernel);
}

template <class Job>
void reduce_each(Call& call, const Job& job, i64 items, i64 length) {
  if (!call.ready()) return;
  if (call.on_gpu()) {
    const i64 blocks = length > kSerialLength ? items : ceil_div(items, kEachThreads);
    return call.launch({Job::kSource, Job::kKernel, kEachThreads, sizeof(EachShared)},
                       grid_for(call, blocks), EachParameters<Job>{job, items, length});
  }
  const i64 per_task = ceil_div(kEachPerTask, greater(length, 1LL)),
            tasks = ceil_div(items, per_task);
  parallel_for(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    const Job local = job;
    for (i64 item = task * per_task; item < lesser(items, (task + 1) * per_task); ++item) {
      Totals totals{};
      for (i64 i = 0; i < length; ++i) add(local, item, i, totals);
      finish(local, item, totals);
    }
  });
}

}  // namespace gradvar
