#pragma once

#include "cuda/device.cuh"
#include "ops/per_sample/sort_jobs.h"

namespace gradvar::per_sample {

// A block sorts a chunk in shared memory, with a bitonic network.
template <class Keys>
GRADVAR_DEVICE void sort_chunks(const SortChunks<Keys>& job) {
  auto& shared = GRADVAR_SHARED(SortShared);
  const i64 first = static_cast<i64>(blockIdx.x) * kSortChunk;
  const int count = static_cast<int>(lesser<i64>(kSortChunk, job.count - first));
  int size = 1;
  while (size < count) size *= 2;
  for (int i = threadIdx.x; i < size; i += kSortThreads) {
    shared.keys[i] = i < count ? key_at(job.from, first + i) : kNoKey;
  }
  for (int block = 2; block <= size; block *= 2) {
    for (int distance = block / 2; distance > 0; distance /= 2) {
      __syncthreads();  // the previous round is over
      for (int pair = threadIdx.x; pair < size / 2; pair += kSortThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const u64 a = shared.keys[low], b = shared.keys[high];
        if ((a > b) == ((low & block) == 0)) {
          shared.keys[low] = b;
          shared.keys[high] = a;
        }
      }
    }
  }
  __syncthreads();  // the last round is over
  for (int i = threadIdx.x; i < count; i += kSortThreads) job.to[first + i] = shared.keys[i];
}

}  // namespace gradvar::per_sample
