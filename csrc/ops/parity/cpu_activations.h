// Activations and their derivatives on vectors, to a few units in the last place. Each keeps its
// relative accuracy where it is small, since the next layer's weights may be large.
#pragma once

#include "cpu/vector.h"
#include "ops/parity/params.h"

namespace gradvar::GRADVAR_ISA {

template <class T>
struct Exponential {
  Vector<T> value, minus_one;
};

// exp(x) and exp(x) - 1 for x <= 0, as 2^n exp(r) with |r| <= log(2) / 2 and a Taylor series.
template <class T>
GRADVAR_INLINE Exponential<T> exp_nonpositive(Vector<T> x) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissaBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  constexpr int kDegree = kSingle ? 7 : 13;
  // At this floor n is -kBias, whose exponent field is zero, so the result is exactly 0.
  const Vector<T> floor = splat(T(-kBias * 0.69314718055994531));
  x = floor > x ? floor : x;
  // Adding this rounds to a whole number and leaves n + kBias in the low bits.
  constexpr T kShift = T(3LL << (kMantissaBits - 1)) + kBias;
  const Vector<T> shifted = x * T(1.4426950408889634) + kShift, n = shifted - kShift;
  // log(2) in two parts, the first short enough for an exact product.
  const Vector<T> r = x - n * T(0.693145751953125) - n * T(1.4286068203094173e-6);
  double coefficient = 1;
  GRADVAR_UNROLL for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Vector<T> series = splat(T(coefficient));
  GRADVAR_UNROLL for (int k = kDegree; k > 1; --k) series = series * r + T(coefficient *= k);
  const auto power = bit_cast<Vector<T>>(bit_cast<Bits<T>>(shifted) << kMantissaBits);
  const Vector<T> scaled = power * r;
  return {scaled * series + power, scaled * series + (power - 1)};
}

// The normal tail P(Z > a), a >= 0, divided by exp(-a^2 / 2). With t = 1 / (1 + a / 4) it is t
// times a polynomial in t - 1/2, here Chebyshev interpolants up to where the exponential underflows
// (mpmath.chebyfit; a <= 13.3 with error 1.4e-8, and a <= 37.7 with error 5.6e-16).
template <class T>
GRADVAR_INLINE Vector<T> scaled_normal_tail(Vector<T> a) {
  constexpr double kSingle[] = {0.0294926973, -0.0531666796, -0.058507497,
                                0.0608262512, 0.241705862,   0.37301912,
                                0.387135696,  0.303948588,   0.188821287};
  constexpr double kDouble[] = {
      0.000270140737843231,    -0.0029096969717834188, 0.0033288906487668991,
      0.0038362982396552799,   -0.0077798285990634524, -0.0025161978790782276,
      0.012016945030487671,    0.00073332152470692351, -0.017982357077673376,
      -0.00048901660180015915, 0.029579373962158397,   0.0085340850247433435,
      -0.052186160037198039,   -0.055675079895760899,  0.060321511073825028,
      0.241586299601118,       0.37304371592586984,    0.38713740074196295,
      0.30394832098592668,     0.18882128260393814};
  const Vector<T> t = 4 / (4 + a), centred = t - T(0.5);
  Vector<T> series{};
  if constexpr (sizeof(T) == 4) {
    GRADVAR_UNROLL for (double coefficient : kSingle) series = series * centred + T(coefficient);
  } else {
    GRADVAR_UNROLL for (double coefficient : kDouble) series = series * centred + coefficient;
  }
  return t * series;
}

template <class T>
struct Activated {
  Vector<T> value, slope;
};

// NaN gives a NaN value, so an overflow upstream reaches the result.
template <parity::Activation Kind, class T>
GRADVAR_INLINE Activated<T> activate(Vector<T> z) {
  using parity::Activation;
  const Bits<T> sign_bit = bit_cast<Bits<T>>(splat(T(-0.0))), bits = bit_cast<Bits<T>>(z);
  const auto minus_abs = bit_cast<Vector<T>>(bits | sign_bit);
  if constexpr (Kind == Activation::kRelu) {
    return {z <= 0 ? Vector<T>{} : z, z > 0 ? splat(T(1)) : Vector<T>{}};
  } else if constexpr (Kind == Activation::kTanh) {
    const auto [decay, minus_one] = exp_nonpositive<T>(minus_abs + minus_abs);
    const Vector<T> inverse = 1 / (1 + decay), twice = inverse + inverse;
    const Bits<T> size = bit_cast<Bits<T>>(minus_one * inverse) & ~sign_bit;
    return {bit_cast<Vector<T>>(size | (bits & sign_bit)), decay * twice * twice};
  } else if constexpr (Kind == Activation::kSigmoid) {
    const Vector<T> decay = exp_nonpositive<T>(minus_abs).value, inverse = 1 / (1 + decay);
    return {z > 0 ? inverse : decay * inverse, decay * inverse * inverse};
  } else {
    const Vector<T> bell = exp_nonpositive<T>(z * z * T(-0.5)).value;
    const Vector<T> tail = bell * scaled_normal_tail<T>(-minus_abs), cdf = z > 0 ? 1 - tail : tail;
    return {z * cdf, cdf + z * bell * T(0.39894228040143268)};
  }
}

}  // namespace gradvar::GRADVAR_ISA
