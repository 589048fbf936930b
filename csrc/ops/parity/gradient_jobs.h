#pragma once

#include "core/portable.h"

namespace gradvar::parity {

// sum[i] += the sum of parts[part][i], in float64.
template <class T>
struct AddParts {
  static constexpr const char* kSource = "ops/parity/cuda.cuh";
  static constexpr const char* kKernel =
      sizeof(T) == 4 ? "parity_add_parts_f32" : "parity_add_parts_f64";
  const T* parts;
  i64 count, size;
  double* sum;
};

template <class T>
GRADVAR_INLINE void apply(const AddParts<T>& job, i64 item) {
  double total = 0;
  for (i64 part = 0; part < job.count; ++part) total += job.parts[part * job.size + item];
  job.sum[item] += total;
}

}  // namespace gradvar::parity
