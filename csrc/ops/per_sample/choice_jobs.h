// Choosing samples.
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

}  // namespace gradvar::per_sample
