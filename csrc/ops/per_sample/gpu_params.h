// What the fused product's kernels and their launch plans agree on.
#pragma once

#include "ops/per_sample/fused_jobs.h"
#include "primitives/product/gpu_params.h"

namespace gradvar::per_sample {

// A launch's parameters have room for a few. The others lie in the workspace.
template <class T, int Room>
struct Listed {
  T first[Room];
  const T* others;
  int count;
};

template <class T, int Room>
GRADVAR_INLINE const T& entry_of(const Listed<T, Room>& list, int index) {
  return index < Room ? list.first[index] : list.others[index - Room];
}

// Takes some of those there. An item is a word.
struct Upload : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_upload";
  unsigned words[1000];
  unsigned* to;
};

GRADVAR_INLINE void apply(const Upload& job, i64 word) { job.to[word] = job.words[word]; }

using Lookups = Listed<Tokens, 1>;  // of a tied table

// For moments a thread holds four numbers for each of its entries, so it has fewer of those.
constexpr int kFusedSide = 64;

struct FusedParameters {
  Fused job;
  product::Reading reading;
  Lookups lookups;
  void* group_sums;  // [sample % kGroups][row][column] of sum_dtype, with the factor; or null
  int* redo;         // [tile]: written by the float32 kernel, and a condition for the float64 one
};

// The fused product without moments.
struct NormsParameters {
  product::Product product;  // its target's data is null, or takes each slab's sum
  product::Tiling tiling;
  product::Reading reading;
  Lookups lookups;
  Scale scale;
  int tiles, samples, slab_samples;
  double* tile_norms;  // [sample][tile]
};

struct PlannedProduct {
  product::Product product;
  product::Reading reading;
};

// The norms of doubtful samples, from the float64 sum of all their terms.
struct RedoParameters {
  Listed<PlannedProduct, 1> products;  // even if there is none, the first has the tiles' shape
  Lookups lookups;
  product::Tiling tiling;
  Scale scale;
  Doubts doubts;
  int tiles, parts;
  double* part_norms;  // [sample][part]
};

}  // namespace gradvar::per_sample
