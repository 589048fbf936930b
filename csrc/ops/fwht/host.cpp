// Shares a dense transform out among CPU threads. Unlike other operations' tasks these depend on
// the thread count, which is safe because every element meets the same additions in the same order.
#include "ops/fwht/cpu.h"
#include "ops/fwht/steps.h"

namespace gradvar::fwht {
namespace {

constexpr i64 kTaskBytes = 256 << 10;
constexpr i64 kLargestTaskBytes = 8 << 20;  // so that a long call can be cancelled

// Calls body(first, count) for ranges that cover `total`.
template <class Body>
void for_ranges(const Call& call, i64 total, i64 per_task, Body body) {
  const i64 tasks = ceil_div(total, per_task);
  parallel_for(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    body(task * per_task, lesser(per_task, total - task * per_task));
  });
}

// A few levels of large groups, a range of columns to a task.
void sweep_columns(const Call& call, const Dense& job) {
  const auto sweep = GRADVAR_DISPATCH(fwht_columns);
  const i64 item = item_bytes(job.dtype), columns = 2 * kTaskBytes / item >> job.levels;
  const i64 per_group = ceil_div(job.width, columns);
  for_ranges(call, job.groups * per_group, 1, [&](i64 task, i64) {
    Dense part = groups_of(job, task / per_group, 1);
    const i64 first = task % per_group * columns;
    part.from = static_cast<const char*>(part.from) + first * item;
    part.to = static_cast<char*>(part.to) + first * item;
    sweep(part, lesser(columns, job.width - first));
  });
}

void share_out(const Call& call, const Dense& job) {
  const i64 bytes = (job.width << job.levels) * item_bytes(job.dtype);
  const int threads = call.team(kMaxThreads).threads;
  const bool is_balanced = job.groups % threads == 0 || job.groups >= 4 * threads;
  if (bytes <= (is_balanced ? kLargestTaskBytes : kTaskBytes)) {
    const auto transform_groups = GRADVAR_DISPATCH(fwht_groups);
    return for_ranges(call, job.groups, ceil_div(kTaskBytes, bytes), [&](i64 first, i64 count) {
      transform_groups(groups_of(job, first, count));
    });
  }
  // One such group occupies all threads, and its last sweep may then find it in the shared cache.
  if (job.groups > 1 && bytes > greater(kLargestTaskBytes, 4 * threads * kTaskBytes)) {
    for (i64 group = 0; group < job.groups; ++group) share_out(call, groups_of(job, group, 1));
    return;
  }
  const int last = last_sweep_levels(job.levels, bytes), rest = job.levels - last;
  if (rest) share_out(call, {job.from, job.to, job.dtype, job.groups << last, rest, job.width, 1});
  sweep_columns(call, {rest ? job.to : job.from, job.to, job.dtype, job.groups, last,
                       job.width << rest, job.scale});
}

}  // namespace

void transform_on_cpu(Call& call, const Dense& job, float* wide) {
  if (!call.ready()) return;
  if (!wide) return share_out(call, job);
  const i64 total = job.groups * job.width << job.levels, per_task = kTaskBytes / sizeof(float);
  const auto widen = GRADVAR_DISPATCH(fwht_widen);
  const auto narrow = GRADVAR_DISPATCH(fwht_narrow);
  for_ranges(call, total, per_task, [&](i64 first, i64 count) {
    widen(static_cast<const char*>(job.from) + 2 * first, job.dtype, count, wide + first);
  });
  share_out(call, {wide, wide, Dtype::kFloat32, job.groups, job.levels, job.width, job.scale});
  for_ranges(call, total, per_task, [&](i64 first, i64 count) {
    narrow(wide + first, count, job.dtype, static_cast<char*>(job.to) + 2 * first);
  });
}

}  // namespace gradvar::fwht
