// The kernels behind runtime/each.h.
#pragma once

#include "cuda/device.cuh"

#define GRADVAR_FOR_EACH(name, Job) \
  GRADVAR_KERNEL(name, EachParameters<Job>, kEachThreads, 1, run_for_each)
#define GRADVAR_REDUCE_EACH(name, Job) \
  GRADVAR_KERNEL(name, EachParameters<Job>, kEachThreads, 1, run_reduce_each)

namespace gradvar {

template <class Job>
GRADVAR_DEVICE void run_for_each(const EachParameters<Job>& each) {
  for (i64 item = grid_thread(); item < each.items; item += grid_threads()) apply(each.job, item);
}

template <class Job>
GRADVAR_DEVICE void run_reduce_each(const EachParameters<Job>& each) {
  if (each.length <= kSerialLength) {
    for (i64 item = grid_thread(); item < each.items; item += grid_threads()) {
      Totals totals{};
      for (i64 i = 0; i < each.length; ++i) add(each.job, item, i, totals);
      finish(each.job, item, totals);
    }
    return;
  }
  auto& shared = GRADVAR_SHARED(EachShared);
  for (i64 item = blockIdx.x; item < each.items; item += gridDim.x) {
    Totals totals{};
    for (i64 i = threadIdx.x; i < each.length; i += kEachThreads) add(each.job, item, i, totals);
#pragma unroll
    for (int k = 0; k < Job::kTotals; ++k) totals.at[k] = block_sum(totals.at[k], shared.scratch);
    if (threadIdx.x == 0) finish(each.job, item, totals);
  }
}

}  // namespace gradvar
