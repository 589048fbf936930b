// What code shared by the host compilers, nvcc and NVRTC may rely on. NVRTC has no standard
// headers, so such code includes nothing but this file and others like it.
#pragma once

// Without optimisation, forced inlining only doubles the time to compile.
#ifdef __OPTIMIZE__
#define GRADVAR_ALWAYS_INLINE __attribute__((always_inline))
#else
#define GRADVAR_ALWAYS_INLINE
#endif

// Internal linkage keeps the linker from handing baseline code an AVX copy of a function.
#ifdef __CUDACC__
#define GRADVAR_INLINE static __host__ __device__ __forceinline__
#define GRADVAR_MEMCPY memcpy
#define GRADVAR_SQRT sqrt
#define GRADVAR_EXP exp
#define GRADVAR_ABS fabs
#define GRADVAR_FMOD fmod
#else
#define GRADVAR_INLINE static inline GRADVAR_ALWAYS_INLINE
#define GRADVAR_MEMCPY __builtin_memcpy
#define GRADVAR_SQRT __builtin_sqrt
#define GRADVAR_EXP __builtin_exp
#define GRADVAR_ABS __builtin_fabs
#define GRADVAR_FMOD __builtin_fmod
#endif

namespace gradvar {

using i64 = long long;
using u64 = unsigned long long;

// The unsigned integer that is as wide as a float or a double.
template <class T>
struct WordOf {
  using Type = u64;
};
template <>
struct WordOf<float> {
  using Type = unsigned;
};
template <class T>
using Word = typename WordOf<T>::Type;

GRADVAR_INLINE constexpr i64 ceil_div(i64 value, i64 step) { return (value + step - 1) / step; }
GRADVAR_INLINE constexpr i64 round_up(i64 value, i64 step) { return ceil_div(value, step) * step; }

template <class T>
GRADVAR_INLINE constexpr T magnitude(T value) {
  return value < 0 ? -value : value;
}

template <class T>
GRADVAR_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GRADVAR_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
GRADVAR_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  GRADVAR_MEMCPY(&to, &from, sizeof to);
  return to;
}

// Keeps a product from fusing with the subtraction that follows, so that equal products differ by
// exactly 0.
GRADVAR_INLINE double rounded(double product) {
#if defined(__CUDA_ARCH__)
  return __dadd_rn(product, 0);
#elif defined(__x86_64__)
  asm("" : "+x"(product));
  return product;
#else
  asm("" : "+w"(product));
  return product;
#endif
}

GRADVAR_INLINE double infinity() { return bit_cast<double>(0x7ff0000000000000); }
GRADVAR_INLINE double not_a_number() { return bit_cast<double>(0x7ff8000000000000); }

// The running sums of a job that `reduce_each` runs; see runtime/each.h.
struct Totals {
  double at[4];
};

constexpr int kEachThreads = 256;
constexpr int kSerialLength = 64;  // up to here a GPU thread reduces an item alone; then a block

template <class Job>
struct EachParameters {
  Job job;
  i64 items, length;
};

struct EachShared {
  double scratch[kEachThreads / 32];
};

}  // namespace gradvar
