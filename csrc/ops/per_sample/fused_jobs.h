// The fused product. A tile of each sample's gradient is finished in registers, and goes from there
// into the sample's norm, the sum and the moments. So all of those cost one product.
#pragma once

#include "ops/per_sample/moment_jobs.h"
#include "ops/per_sample/norm_jobs.h"
#include "ops/per_sample/token_jobs.h"

namespace gradvar::per_sample {

// The outputs start at the band's first parameter, and each may be null.
struct Fused {
  product::Product product;  // its target gives the samples and the band
  product::Tiling tiling;
  Scale scale;
  void* sum;  // without the product's factor and the scale
  Dtype sum_dtype;
  bool adds_to_sum;
  reduce::State state;
  // Never null. On a CPU [tile][sample], without the factor; on a GPU [sample][tile], with it.
  double* tile_norms;
};

// Sums in a tile run over at most this many samples before they move to float64.
constexpr i64 kSlabSamples = 256;

// Float32 gradients are multiplied by this, so that their squares hold from 1e-34 to 1e7. A tile
// that leaves that range, or whose mean is too large, is done again in float64.
template <class T>
constexpr double kLift = sizeof(T) == 4 ? 0x1p40 : 1;
constexpr double kLeastSquare = 0x1p-110;

// Welford's update with the gradient that makes `count` of them. `share` is 1 / count.
template <class Value, class T>
GRADVAR_INLINE void add_sample(Value gradient, T share, Value& mean, Value& deviations) {
  const Value gap = gradient - mean;
  mean += gap * share;
  deviations += gap * (gradient - mean);
}

// These two take lifted values.
GRADVAR_INLINE bool is_sound_square(double square) {
  return (square == 0) | ((square >= kLeastSquare) & (square < infinity()));
}

GRADVAR_INLINE bool are_sound_moments(double count, double mean, double deviations,
                                      double earlier_deviations) {
  return is_sound_square(deviations) &
         (count * mean * mean <= kLargestSquaredMean * (deviations + earlier_deviations));
}

// norms[n] (+)= factor * the sum over tiles. An item is a sample.
struct JoinTiles : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_join_tiles";
  const double* tile_norms;
  i64 tile_stride, sample_stride;
  double factor;
  double* norms;
  bool accumulate;
  Doubts doubts = {};  // whose norms stand for the samples that were not wanted
};

GRADVAR_INLINE void add(const JoinTiles& job, i64 n, i64 tile, Totals& totals) {
  if (is_wanted(job.doubts, n))
    totals.at[0] += job.tile_norms[tile * job.tile_stride + n * job.sample_stride];
}

GRADVAR_INLINE void finish(const JoinTiles& job, i64 n, const Totals& totals) {
  const double norm = is_wanted(job.doubts, n) ? job.factor * totals.at[0] : job.doubts.norms[n];
  job.norms[n] = (job.accumulate ? job.norms[n] : 0) + norm;
}

}  // namespace gradvar::per_sample
