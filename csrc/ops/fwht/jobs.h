// One level of the transform.
#pragma once

#include "core/portable.h"

namespace gradvar::fwht {

template <class T>
struct Level {
  static constexpr const char* kSource = "ops/fwht/cuda.cuh";
  static constexpr const char* kKernel = sizeof(T) == 4 ? "fwht_level_f32" : "fwht_level_f64";
  T* data;
  i64 distance;
};

template <class T>
GRADVAR_INLINE void apply(const Level<T>& job, i64 pair) {
  T* low = job.data + pair + (pair & -job.distance);
  const T a = low[0], b = low[job.distance];
  low[0] = a + b;
  low[job.distance] = a - b;
}

}  // namespace gradvar::fwht
