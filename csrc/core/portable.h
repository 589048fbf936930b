// What code shared by the host compilers, nvcc and NVRTC may rely on. NVRTC has no standard
// headers, so such code includes nothing but this file and others like it.
#pragma once

// Internal linkage keeps the linker from handing baseline code an AVX copy of a function.
#ifdef __CUDACC__
#define GRADVAR_INLINE static __host__ __device__ __forceinline__
#else
#define GRADVAR_INLINE static inline __attribute__((always_inline))
#endif

namespace gradvar {

using i64 = long long;
using u64 = unsigned long long;

GRADVAR_INLINE constexpr i64 ceil_div(i64 value, i64 step) { return (value + step - 1) / step; }
GRADVAR_INLINE constexpr i64 round_up(i64 value, i64 step) { return ceil_div(value, step) * step; }

template <class T>
GRADVAR_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GRADVAR_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

}  // namespace gradvar
