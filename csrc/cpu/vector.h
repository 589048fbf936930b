// Vectors of the width that GRADVAR_ISA has, on the GCC and Clang vector extensions.
//
// Per-ISA files use no standard templates: the linker keeps one copy of each, and it could be the
// AVX-512 one.
#pragma once

#include "core/portable.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define GRADVAR_UNROLL _Pragma("GCC unroll 32")
#define GRADVAR_MEMBER inline GRADVAR_ALWAYS_INLINE  // of a class with internal linkage

namespace gradvar::GRADVAR_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

// The unsigned vector with the lanes of Vector<T>.
template <class T>
using Bits = Vector<Word<T>>;

// Loads and stores need no alignment, not even the element's.
template <class V>
GRADVAR_INLINE V load_as(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
GRADVAR_INLINE Vector<T> load(const T* from) {
  return load_as<Vector<T>>(from);
}

template <class V>
GRADVAR_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Into L1, or with a `Locality` of 2 into L2. In integers, because the address may be past the end
// of the array.
template <int Locality = 3>
GRADVAR_INLINE void prefetch(const void* address, i64 bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<u64>(address) + bytes_ahead), 0,
                     Locality);
}

template <class T>
GRADVAR_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // unlike + 0, - 0 folds away
}

template <class T>
GRADVAR_INLINE Vector<T> lane_numbers() {
  Vector<T> numbers{};
  GRADVAR_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class T, int Lanes>
GRADVAR_INLINE T sum_lanes(Vector<T, Lanes> value) {
  if constexpr (Lanes == 2) {
    return value[0] + value[1];
  } else {
    struct Halves {
      Vector<T, Lanes / 2> low, high;
    };
    const auto halves = bit_cast<Halves>(value);
    return sum_lanes<T, Lanes / 2>(halves.low + halves.high);
  }
}

GRADVAR_INLINE float sum(Vector<float> value) { return sum_lanes<float, kLanes<float>>(value); }
GRADVAR_INLINE double sum(Vector<double> value) { return sum_lanes<double, kLanes<double>>(value); }

// to[i] += value[i], in float64.
GRADVAR_INLINE void accumulate(double* to, Vector<double> value) { store(to, load(to) + value); }

GRADVAR_INLINE Vector<double> widen(Vector<float, kLanes<double>> value) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, value);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(value);
#else
  return __builtin_convertvector(value, Vector<double>);
#endif
}

struct Widened {
  Vector<double> low, high;
};

GRADVAR_INLINE Widened widen_halves(Vector<float> value) {
  struct Halves {
    Vector<float, kLanes<double>> low, high;
  };
  const auto halves = bit_cast<Halves>(value);
  return {widen(halves.low), widen(halves.high)};
}

GRADVAR_INLINE void accumulate(double* to, Vector<float> value) {
  const Widened wide = widen_halves(value);
  accumulate(to, wide.low);
  accumulate(to + kLanes<double>, wide.high);
}

GRADVAR_INLINE Vector<short> maximum(Vector<short> a, Vector<short> b) { return a > b ? a : b; }

// One level of a Walsh-Hadamard transform, across whole vectors.
template <class V, int Count>
GRADVAR_INLINE void butterflies(V (&values)[Count], int distance) {
  GRADVAR_UNROLL for (int i = 0; i < Count; ++i) {
    if (i & distance) continue;
    const V low = values[i], high = values[i + distance];
    values[i] = low + high;
    values[i + distance] = low - high;
  }
}

// Lane i is negated if bit i is set.
template <class V>
GRADVAR_INLINE V negated_where(u64 bits, V value) {
  constexpr int kBits = 8 * sizeof value[0], kCount = sizeof value / sizeof value[0];
#if defined(__AVX512F__)
  if constexpr (kBits == 32) return _mm512_mask_xor_ps(value, bits, value, splat(-0.f));
  if constexpr (kBits == 64) return _mm512_mask_xor_pd(value, bits, value, splat(-0.));
#endif
  using Words = Vector<unsigned>;
  Words own{}, sign{};  // of each lane's last word
  GRADVAR_UNROLL for (int lane = 0; lane < kCount; ++lane) {
    own[(lane + 1) * (kBits / 32) - 1] = 1u << lane;
    sign[(lane + 1) * (kBits / 32) - 1] = 1u << 31;
  }
  const auto is_set = (own & static_cast<unsigned>(bits)) == own;
  return bit_cast<V>(bit_cast<Words>(value) ^ (bit_cast<Words>(is_set) & sign));
}

// Bit i says whether a[i] < b[i]; never where either is NaN.
GRADVAR_INLINE u64 less_bits(Vector<float> a, Vector<float> b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<__m256>(a < b));
#elif defined(__x86_64__)
  return _mm_movemask_ps(bit_cast<__m128>(a < b));
#else
  const auto bits = (a < b) & Vector<int>{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

}  // namespace gradvar::GRADVAR_ISA
