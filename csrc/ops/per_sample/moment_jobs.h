// The light steps of moments from factors.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

GRADVAR_INLINE void raise_flag(int* flag) {
#ifdef __CUDA_ARCH__
  *flag = 1;
#else
  __atomic_store_n(flag, 1, __ATOMIC_RELAXED);
#endif
}

// Gradients formed in float32 are off by about 3e-7 of their size. That is 1e-4 of the variance
// once the mean passes 100 standard deviations, and then the batch is formed again in float64.
constexpr double kLargestSquaredMean = 1e4;  // in variances

struct CheckBatch : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_check_batch";
  reduce::State state, batch;
  int* redo;
};

GRADVAR_INLINE void apply(const CheckBatch& job, i64 column) {
  const double mean = job.batch.mean[column];
  const double deviations =
      job.batch.deviations[column] + (job.state.count ? job.state.deviations[column] : 0);
  if (!(static_cast<double>(job.batch.count) * mean * mean <= kLargestSquaredMean * deviations))
    raise_flag(job.redo);
}

// A rank-one gradient's sum of squares is the product of its factors' squares.
struct Extremes {
  int tiny, huge;  // whether any factor's square can underflow in a product, or magnify that
};

// An item is [sample][feature].
struct SquareFactor : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_square_factor";
  View factor;
  void* squares;
  Dtype dtype;
  Extremes* extremes;
};

template <class T>
constexpr T kTiny = T(sizeof(T) == 4 ? 0x1p-31 : 0x1p-250);
template <class T>
constexpr T kHuge = sizeof(T) == 4 ? T(0x1p20) : T(0x1p126);

GRADVAR_INLINE void apply(const SquareFactor& job, i64 item) {
  const i64 width = job.factor.features.length;
  const double size = magnitude(value_at(job.factor, item / width, 0, item % width));
  const bool single = job.dtype == Dtype::kFloat32;
  if (size != 0 && size < (single ? kTiny<float> : kTiny<double>)) raise_flag(&job.extremes->tiny);
  if (size > (single ? kHuge<float> : kHuge<double>)) raise_flag(&job.extremes->huge);
  write_as(job.squares, item, job.dtype, size * size);
}

// Takes a band's moments from its sums and sums of squares, wherever that does not cancel. Any
// other entry is worked out from the factors in float64. An item is an entry of the band.
struct MergeRankOne : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_merge_rank_one";
  View left, right;
  double factor;
  i64 samples;
  product::Band band;
  const void *sums, *squares;  // the squares lack the factor
  Dtype sums_dtype, squares_dtype;
  double sums_factor;
  const Extremes* extremes;
  reduce::State state;
};

// The least sum of squares that underflow cannot have spoiled.
GRADVAR_INLINE double trusted_floor(const MergeRankOne& job) {
  if (!job.extremes->tiny) return 0;
  if (job.extremes->huge) return infinity();
  return static_cast<double>(job.samples) * (job.squares_dtype == Dtype::kFloat32 ? 1e-20 : 1e-200);
}

// How far the sum of squares may exceed the squared deviations that are left of it.
GRADVAR_INLINE double trusted_ratio(const MergeRankOne& job) {
  return job.squares_dtype == Dtype::kFloat32 ? 8 : 1000;
}

GRADVAR_INLINE void merge_from_factors(const MergeRankOne& job, i64 item) {
  const i64 row = job.band.first_row + item / job.band.columns, column = item % job.band.columns;
  const char *left = address_of(job.left, 0, 0, row), *right = address_of(job.right, 0, 0, column);
  const auto gradient = [&](i64 n) {
    return rounded(read_as<double>(left + n * job.left.sample_stride, job.left.dtype) *
                   read_as<double>(right + n * job.right.sample_stride, job.right.dtype));
  };
  const double shift = gradient(0);
  double sum = 0, squares = 0;
  for (i64 n = 1; n < job.samples; ++n) {
    const double difference = gradient(n) - shift;
    sum += difference;
    squares += difference * difference;
  }
  const double step = sum / static_cast<double>(job.samples), deviations = squares - sum * step;
  merge(job.state, item, job.samples, job.factor * (shift + step),
        job.factor * job.factor * (deviations < 0 ? 0 : deviations));
}

GRADVAR_INLINE void apply(const MergeRankOne& job, i64 item) {
  const double sum = job.sums_factor * read_at(job.sums, item, job.sums_dtype);
  const double raw = read_at(job.squares, item, job.squares_dtype),
               squares = job.factor * job.factor * raw;
  const double mean = sum / static_cast<double>(job.samples), deviations = squares - sum * mean;
  if (raw >= trusted_floor(job) && raw < infinity() && squares <= trusted_ratio(job) * deviations) {
    return merge(job.state, item, job.samples, mean, deviations);
  }
  merge_from_factors(job, item);
}

}  // namespace gradvar::per_sample
