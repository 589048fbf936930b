// A ReLU network at one point in exact arithmetic, on integers as long as its weights need.
#pragma once

#include "ops/parity/kinks.h"

namespace gradvar::parity {

using Limb = unsigned;

// For layers 0 to `layer`, whatever their weights: each adds at most its type's range of exponents,
// and the bits of its width.
template <class T>
GRADVAR_INLINE i64 most_limbs(int layer) {
  return (layer + 1) * (sizeof(T) == 4 ? 10 : 67) + 1;
}

// Of one of the two buffers, which layers take in turn.
template <class T>
GRADVAR_INLINE i64 buffer_limbs(const Network& net, int parity) {
  i64 most = 0;
  for (int layer = parity; layer < net.layers; layer += 2) {
    most = greater(most, net.widths[layer + 1] * most_limbs<T>(layer));
  }
  return most;
}

template <class T>
GRADVAR_INLINE i64 exact_limbs(const Network& net) {
  return has_kinks(net) ? buffer_limbs<T>(net, 0) + buffer_limbs<T>(net, 1) : 0;
}

// Two's complement, in units of 2^lowest of the layer's range.
struct Long {
  Limb* limbs;
  int count;
};

// sum += weight / 2^from * the unsigned number with limbs limb(0) to limb(length - 1).
template <class Limbs>
GRADVAR_INLINE void add_product(Long sum, double weight, int from, int length, Limbs limb) {
  const Binary parts = binary(weight);
  if (parts.mantissa == 0) return;
  const int first = greater(parts.exponent - from, 0) / 32;
  for (int place = first; place < first + 3; ++place) {
    const u64 digit = static_cast<Limb>(bits_from(parts, from + 32 * place));
    if (digit == 0) continue;
    u64 high = 0;
    i64 carry = 0;
    for (int k = 0; place + k < sum.count && (k < length || high || carry); ++k) {
      high += k < length ? digit * limb(k) : 0;
      const i64 low = static_cast<Limb>(high);
      carry += sum.limbs[place + k] + (weight < 0 ? -low : low);
      sum.limbs[place + k] = static_cast<Limb>(carry);
      high >>= 32;
      carry >>= 32;
    }
  }
}

GRADVAR_INLINE void add_number(Long sum, double number, int from) {
  add_product(sum, number, from, 1, [](int) -> Limb { return 1; });
}

GRADVAR_INLINE int sign_of(Long number) {
  if (number.limbs[number.count - 1] >> 31) return -1;
  for (int k = 0; k < number.count; ++k) {
    if (number.limbs[k]) return 1;
  }
  return 0;
}

GRADVAR_INLINE int limbs_of(const LayerRange& range) {
  return (range.highest - range.lowest) / 32 + 1;
}

// The nearest value to `output` that is at least 1, within the margin, or at most -1, for a `side`
// of 1, 0 or -1. Only the hinge has sides, and an overflow has to be seen.
GRADVAR_INLINE double on_side(const Network& net, double output, int side) {
  constexpr double kInside = 1 - kRounding<double>;
  if (net.loss != Loss::kHinge || output - output != 0) return output;
  return side ? side * greater(side * output, 1.0) : greater(lesser(output, kInside), -kInside);
}

// Starts a unit's pre-activation at its bias.
template <class T>
GRADVAR_INLINE Long start_unit(const Network& net, int layer, i64 unit, Limb* limbs) {
  const Long z{limbs, limbs_of(net.ranges[layer])};
  for (int k = 0; k < z.count; ++k) limbs[k] = 0;
  add_number(z, static_cast<const T*>(net.biases[layer])[unit], net.ranges[layer].lowest);
  return z;
}

template <class T, class Bit>
GRADVAR_INLINE void add_coordinates(Long z, const Network& net, i64 unit, Bit bit) {
  const Unit<T> own = first_layer_unit<T>(net, unit);
  for (int i = 0; i < own.d; ++i) add_number(z, summand_of(own, i, bit), net.ranges[0].lowest);
}

// Past the first layer: adds what one pre-activation of the layer before gives.
template <class T>
GRADVAR_INLINE void add_input(Long z, const Network& net, int layer, i64 unit, i64 i,
                              const Limb* input) {
  const int length = limbs_of(net.ranges[layer - 1]);
  if (input[length - 1] >> 31) return;  // negative
  add_product(z, static_cast<const T*>(net.weights[layer])[unit * net.widths[layer] + i],
              net.ranges[layer].lowest - net.ranges[layer - 1].lowest, length,
              [&](int k) { return input[k]; });
}

// `output`, moved by no more than its error to the side of 1 and of -1 on which `exact` lies. That
// is used up.
GRADVAR_INLINE double on_side_of(const Network& net, double output, Long exact) {
  const int sign = sign_of(exact);
  add_number(exact, -sign, net.ranges[net.layers - 1].lowest);
  return on_side(net, output, sign * sign_of(exact) >= 0 ? sign : 0);
}

// Calls report(layer, unit, is_active) for the hidden units, and gives `output` back on its true
// side. Only the worker with `first` = 0 gets that.
//
// A worker takes units first, first + step, ..., and wait() holds it until all have got there.
template <class T, class Bit, class Report, class Wait>
GRADVAR_INLINE double evaluate_exactly(const Network& net, Bit bit, double output, Limb* scratch,
                                       int first, int step, Report report, Wait wait) {
  const i64 second = buffer_limbs<T>(net, 0);
  for (int layer = 0; layer < net.layers; ++layer) {
    wait();
    const int count = limbs_of(net.ranges[layer]);
    const int length = layer ? limbs_of(net.ranges[layer - 1]) : 0;
    const Limb* inputs = scratch + (layer + 1) % 2 * second;
    for (i64 unit = first; unit < net.widths[layer + 1]; unit += step) {
      const Long z = start_unit<T>(net, layer, unit, scratch + layer % 2 * second + unit * count);
      if (layer == 0) add_coordinates<T>(z, net, unit, bit);
      for (i64 i = 0; layer && i < net.widths[layer]; ++i) {
        add_input<T>(z, net, layer, unit, i, inputs + i * length);
      }
      if (layer + 1 < net.layers) {
        report(layer, unit, sign_of(z) > 0);
      } else {
        output = on_side_of(net, output, z);
      }
    }
  }
  return output;
}

// One hidden layer needs only one unit at a time, and the output.
template <class T>
GRADVAR_INLINE i64 shallow_limbs() {
  return most_limbs<T>(0) + most_limbs<T>(1);
}

// What its units first, first + step, ... add to the output. The part of unit 0 has the bias.
template <class T, class Bit>
GRADVAR_INLINE Long exact_part(const Network& net, Bit bit, Limb* scratch, int first, int step) {
  const Long output = start_unit<T>(net, 1, 0, scratch + most_limbs<T>(0));
  for (int k = 0; first > 0 && k < output.count; ++k) output.limbs[k] = 0;
  for (i64 unit = first; unit < net.widths[1]; unit += step) {
    add_coordinates<T>(start_unit<T>(net, 0, unit, scratch), net, unit, bit);
    add_input<T>(output, net, 1, 0, unit, scratch);
  }
  return output;
}

// Its output, by one worker, from a value that was computed in float64.
template <class T, class Bit>
GRADVAR_INLINE double settled_output(const Network& net, Bit bit, double output, Limb* scratch) {
  if (settle_output(net, output, output_error<double>(net, net.widths[1] + 4))) return output;
  return on_side_of(net, output, exact_part<T>(net, bit, scratch, 0, 1));
}

}  // namespace gradvar::parity
