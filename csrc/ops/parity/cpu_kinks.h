// Watching vectors of y = -z for units in doubt; see Doubt in kinks.h.
#pragma once

#include "cpu/vector.h"
#include "ops/parity/kinks.h"

namespace gradvar::GRADVAR_ISA {

GRADVAR_INLINE Vector<double> load_wide(const double* from) { return load(from); }
GRADVAR_INLINE Vector<double> load_wide(const float* from) {
  return widen(load_as<Vector<float, kLanes<double>>>(from));
}

// Lets NaN through, and is one instruction on x86.
template <class T>
GRADVAR_INLINE Vector<T> positive_part(Vector<T> z) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_max_ps(0xffff, Vector<T>{}, z);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_max_ps(Vector<T>{}, z);
#endif
  return z < 0 ? Vector<T>{} : z;
}

template <class T>
GRADVAR_INLINE Vector<T> sizes_of(Vector<T> values) {
  return bit_cast<Vector<T>>(bit_cast<Bits<T>>(values) & ~bit_cast<Bits<T>>(splat(T(-0.0))));
}

// The lesser, where y is not negative: one instruction, since as unsigned integers those are in
// order and come first.
template <class T>
GRADVAR_INLINE Vector<T> nearest_inactive(Vector<T> nearest, Vector<T> y) {
  const auto a = bit_cast<Bits<T>>(nearest), b = bit_cast<Bits<T>>(y);
  return bit_cast<Vector<T>>(b < a ? b : a);
}

// Bit i says whether nearest[i] <= window[i].
GRADVAR_INLINE u64 lanes_in_doubt(Vector<float> nearest, Vector<float> window) {
  return ~less_bits(window, nearest) & ((1 << kLanes<float>)-1);
}

GRADVAR_INLINE u64 lanes_in_doubt(Vector<double> nearest, Vector<double> window) {
#if defined(__AVX512F__)
  return _mm512_cmp_pd_mask(nearest, window, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_pd(bit_cast<__m256d>(nearest <= window));
#else
  return (nearest[0] <= window[0]) | (nearest[1] <= window[1]) << 1;
#endif
}

}  // namespace gradvar::GRADVAR_ISA
