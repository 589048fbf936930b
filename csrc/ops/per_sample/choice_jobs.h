// Choosing samples, and weighing them.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

// Copies some rows of a tensor of any dtype. An item is [row of the copy][element].
struct TakeRows : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_take_rows";
  View from;
  const i64* rows;
  void* to;
};

GRADVAR_INLINE void apply(const TakeRows& job, i64 item) {
  const i64 width = job.from.features.length;
  const char* from = address_of(job.from, job.rows[item / width], 0, item % width);
  const auto copy = [&](auto word) {
    static_cast<decltype(word)*>(job.to)[item] = raw_at<decltype(word)>(from);
  };
  const int bytes = item_bytes(job.from.dtype);
  bytes == 2 ? copy(Float16{}) : bytes == 4 ? copy(0u) : copy(u64{});
}

// Turns each squared norm into min(1, max_norm / norm).
struct ClipWeights : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_clip_weights";
  double* values;
  double max_norm;
};

GRADVAR_INLINE void apply(const ClipWeights& job, i64 n) {
  const double norm = GRADVAR_SQRT(job.values[n]);
  // A weight of zero would hide a norm that has overflowed.
  job.values[n] = norm <= job.max_norm ? 1
                  : norm < infinity()  ? job.max_norm / norm
                                       : not_a_number();
}

}  // namespace gradvar::per_sample
