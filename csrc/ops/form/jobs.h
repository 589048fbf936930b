#pragma once

#include "ops/form/params.h"

namespace gradvar::form {

// Zeroes 32-bit words.
struct Clear {
  static constexpr const char *kSource = "ops/form/cuda.cuh", *kKernel = "form_clear";
  unsigned* words;
  Condition condition;
};

GRADVAR_INLINE void apply(const Clear& job, i64 item) {
  if (holds(job.condition)) job.words[item] = 0;
}

}  // namespace gradvar::form
