#pragma once

#include "primitives/product/params.h"

namespace gradvar::product {

// Zeroes 32-bit words.
struct Clear {
  static constexpr const char *kSource = "primitives/product/cuda.cuh", *kKernel = "product_clear";
  unsigned* words;
  Condition condition;
};

GRADVAR_INLINE void apply(const Clear& job, i64 item) {
  if (holds(job.condition)) job.words[item] = 0;
}

}  // namespace gradvar::product
