#pragma once

#include "cuda/each.cuh"
#include "ops/inner/jobs.h"

namespace gradvar::inner {

// The end of the run that has index `inside`.
GRADVAR_DEVICE i64 search_end(const Owners& owners, i64 inside) {
  const i64 owner = owner_at(owners, inside);
  i64 end = owners.count;
  while (inside + 1 < end) {
    const i64 middle = (inside + end) / 2;
    (owner_at(owners, middle) == owner ? inside : end) = middle;
  }
  return end;
}

// A warp takes the runs that start among 32 adjacent entries of a line.
template <class T>
GRADVAR_DEVICE void sum_runs(const SumRuns& job) {
  const AddBlocks& blocks = job.blocks;
  T* const first = static_cast<T*>(blocks.first.data);
  const T* const second = static_cast<const T*>(blocks.second.data);
  const Owners& along = job.is_along_rows ? blocks.columns : blocks.rows;
  const Owners& lines = job.is_along_rows ? blocks.rows : blocks.columns;
  const i64 width = blocks.columns.count, step = job.is_along_rows ? 1 : width;
  const i64 chunks = ceil_div(along.count, kWarp);
  const int lane = threadIdx.x % kWarp;
  for (i64 item = grid_thread() / kWarp; item < lines.count * chunks;
       item += grid_threads() / kWarp) {
    const i64 line = item / chunks, chunk = item % chunks * kWarp;
    if (!job.is_along_rows && !starts_run(lines, line)) continue;
    const i64 origin = job.is_along_rows ? line * width : line;
    const bool is_start = chunk + lane < along.count && starts_run(along, chunk + lane);
    for (unsigned starts = __ballot_sync(kAllLanes, is_start); starts; starts &= starts - 1) {
      const i64 start = chunk + __ffs(starts) - 1, end = search_end(along, start);
      double sum = 0;
#pragma unroll 4
      for (i64 i = start + lane; i < end; i += kWarp) {
        const i64 at = origin + i * step;
        sum += double{first[at]} * (second ? second[at] : 1);
      }
      sum = blocks.factor * warp_sum(sum);
      if (lane > 0) continue;
      if (job.is_along_rows) {
        first[origin + start] = static_cast<T>(sum);
      } else {
        blocks.total[owner_at(along, start) * blocks.stride + owner_at(lines, line)] += sum;
      }
    }
  }
}

GRADVAR_FOR_EACH(inner_join_planes, JoinPlanes)
GRADVAR_FOR_EACH(inner_add_gram, AddGram)
GRADVAR_FOR_EACH(inner_label_positions, LabelPositions)
GRADVAR_FOR_EACH(inner_gather_factor, GatherFactor)
GRADVAR_FOR_EACH(inner_lookup_pairs, LookupPairs)
GRADVAR_FOR_EACH(inner_add_blocks, AddBlocks)
GRADVAR_KERNEL(inner_sum_runs_f32, SumRuns, kRunThreads, 8, sum_runs<float>)
GRADVAR_KERNEL(inner_sum_runs_f64, SumRuns, kRunThreads, 8, sum_runs<double>)
GRADVAR_FOR_EACH(inner_add_mirror, AddMirror)
GRADVAR_REDUCE_EACH(inner_doubt_factor, DoubtFactor)
GRADVAR_REDUCE_EACH(inner_check_results, CheckResults)
GRADVAR_REDUCE_EACH(inner_doubt_results, DoubtResults)
GRADVAR_FOR_EACH(inner_spoil_results, SpoilResults)

}  // namespace gradvar::inner
