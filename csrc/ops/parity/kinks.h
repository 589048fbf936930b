// On which side of a kink a point lies: a ReLU's at 0, or the hinge's at |p| = 1.
//
// The side is the one that exact arithmetic on the stored weights gives. Kernels compute in
// floating point with a bound on the error, and come here for what that bound leaves in doubt.
#pragma once

#include "ops/parity/params.h"

namespace gradvar::parity {

// Half the gap between 1 and the next number.
template <class T>
constexpr double kRounding = sizeof(T) == 4 ? 0x1p-24 : 0x1p-53;

// |number| = mantissa * 2^exponent. One that is not finite counts as 0.
struct Binary {
  u64 mantissa;
  int exponent;
};

GRADVAR_INLINE Binary binary(double number) {
  const u64 bits = bit_cast<u64>(number), fraction = bits & ((1ULL << 52) - 1);
  const int field = static_cast<int>(bits >> 52 & 0x7ff);
  return {field == 0x7ff ? 0 : field ? fraction | 1ULL << 52 : fraction, greater(field, 1) - 1075};
}

// The least power of two above the number's size, and the lowest bit of one that is not 0.
GRADVAR_INLINE int highest_bit(double number) { return binary(number).exponent + 53; }

GRADVAR_INLINE int lowest_bit(double number) {
  const Binary parts = binary(number);
  return parts.exponent + highest_bit(static_cast<double>(parts.mantissa & (0 - parts.mantissa))) -
         1;
}

// floor(|number| / 2^from), modulo 2^64.
GRADVAR_INLINE u64 bits_from(Binary number, int from) {
  const int shift = number.exponent - from;
  return magnitude(shift) >= 64 ? 0
         : shift >= 0           ? number.mantissa << shift
                                : number.mantissa >> -shift;
}

// ---- A unit of the first layer

template <class T>
struct Unit {
  const T* weights;
  double bias;
  int d;
  Encoding encoding;
};

template <class T>
GRADVAR_INLINE Unit<T> first_layer_unit(const Network& net, i64 index) {
  return {static_cast<const T*>(net.weights[0]) + index * net.widths[0],
          static_cast<const T*>(net.biases[0])[index], net.widths[0], net.encoding};
}

// A bound on every partial sum of its pre-activation.
template <class T>
GRADVAR_INLINE double reach_of(const Unit<T>& unit) {
  double reach = magnitude(unit.bias);
  for (int i = 0; i < unit.d; ++i) reach += GRADVAR_ABS(1.0 * unit.weights[i]);
  return reach;
}

// Summand i of z at the point with coordinates bit(i), or for -1 the bias.
template <class T, class Bit>
GRADVAR_INLINE double summand_of(const Unit<T>& unit, int i, Bit bit) {
  return i < 0 ? unit.bias : input_value(unit.encoding, bit(i)) * unit.weights[i];
}

// Whether z > 0. The summands' bits are added from the top down, a window at a time, until the rest
// cannot change the sign. So this needs no memory.
template <class T, class Bit>
GRADVAR_INLINE bool is_active_by_windows(const Unit<T>& unit, double reach, Bit bit) {
  constexpr int kWindow = 40;
  i64 total = 0;
  for (int from = highest_bit(reach) - kWindow;; from -= kWindow) {
    total *= 1LL << kWindow;
    bool has_rest = false;
    for (int i = -1; i < unit.d; ++i) {
      const double summand = summand_of(unit, i, bit);
      const Binary parts = binary(summand);
      const auto digit = static_cast<i64>(bits_from(parts, from) & ((1ULL << kWindow) - 1));
      total += summand < 0 ? -digit : digit;
      const int below = lesser(from - parts.exponent, 63);
      has_rest |= below > 0 && parts.mantissa << (64 - below) != 0;
    }
    if (!has_rest || magnitude(total) > unit.d) return total > 0;
  }
}

// A summand in parts that have exact sums. Adding and subtracting a large number cuts it at that
// number's last bit. Two cuts leave no rest of weights that span 80 bits or fewer.
struct Cut {
  double high, low, rest;
};

GRADVAR_INLINE Cut cut_of(double summand, double reach) {
  const double coarse = rounded(4 * reach), fine = rounded(coarse * 0x1p-30);
  const double high = summand + coarse - coarse, low = summand - high + fine - fine;
  return {high, low, GRADVAR_ABS(summand - high - low)};
}

// As is_active_by_windows.
template <class T, class Bit>
GRADVAR_INLINE bool is_active(const Unit<T>& unit, double reach, Bit bit) {
  Cut sums{0, 0, 0};
  for (int i = -1; i < unit.d; ++i) {
    const Cut cut = cut_of(summand_of(unit, i, bit), reach);
    sums = {sums.high + cut.high, sums.low + cut.low, sums.rest + cut.rest};
  }
  return sums.rest == 0 ? sums.high + sums.low > 0 : is_active_by_windows(unit, reach, bit);
}

struct Activity {
  double z;
  bool is_active;
};

template <class T, class Bit>
GRADVAR_INLINE Activity activity_at(const Unit<T>& unit, Bit bit) {
  double z = unit.bias, reach = magnitude(z);
  for (int i = 0; i < unit.d; ++i) {
    z += input_value(unit.encoding, bit(i)) * static_cast<double>(unit.weights[i]);
    reach += GRADVAR_ABS(1.0 * unit.weights[i]);
  }
  const bool is_near = magnitude(z) <= (unit.d + 1) * kRounding<double> * reach;
  return {z, is_near ? is_active(unit, reach, bit) : z > 0};
}

GRADVAR_INLINE auto bits_of(u64 index) {
  return [index](int i) -> bool { return index >> i & 1; };
}

// For kernels that test y = -z < 0. With z lowered by `lowering`, a unit that they find active is
// so. One that they find inactive is in doubt only if y <= window.
struct Doubt {
  double lowering, window, reach;
};

// The kernel takes two partial sums in `Sum`, rounds each to `Part` and subtracts them.
template <class Sum, class Part, class T>
GRADVAR_INLINE Doubt doubt_of(const Unit<T>& unit) {
  const double reach = reach_of(unit), lowering = (unit.d + 4) * kRounding<Sum> * reach;
  const double window =
      2 * lowering + 4 * kRounding<Part> * reach + (sizeof(Part) == 4 ? 3e-38 : 0);
  // Where all weights are multiples of one large number, as ternary ones are, only ties come near.
  double divisor = magnitude(unit.bias);
  for (int i = 0; i < unit.d; ++i) {
    for (double rest = GRADVAR_ABS(1.0 * unit.weights[i]); rest != 0;) {
      if (!(rest > window && rest < infinity())) return {lowering, window, reach};
      const double next = GRADVAR_FMOD(divisor, rest);
      divisor = rest;
      rest = next;
    }
  }
  return {lowering, divisor == 0 || divisor > window ? -1 : window, reach};
}

// ---- One hidden ReLU layer

struct PointValues {
  double output, norm;
};

// What the hidden units add to the output and to |g|^2.
template <class T, class Bit>
GRADVAR_INLINE PointValues hidden_part(const Network& net, Bit bit, int ones) {
  const double factor = input_factor(net.encoding, net.widths[0], ones);
  PointValues part{0, 0};
  for (i64 unit = 0; unit < net.widths[1]; ++unit) {
    const Activity at = activity_at(first_layer_unit<T>(net, unit), bit);
    const double head = static_cast<const T*>(net.weights[1])[unit];
    if (at.is_active)
      part = {part.output + head * at.z, part.norm + at.z * at.z + head * head * factor};
  }
  return part;
}

// A bound on the error of an output that took this many roundings in T on any path.
template <class T>
GRADVAR_INLINE double output_error(const Network& net, double roundings) {
  const LayerRange &first = net.ranges[0], &head = net.ranges[1];
  const double hidden = first.row_norm * GRADVAR_SQRT(1.0 * net.widths[0]) + first.bias;
  const double reach = head.row_norm * GRADVAR_SQRT(1.0 * net.widths[1]) * hidden + head.bias;
  const double underflow = sizeof(T) == 4 ? 1e-37 * net.widths[1] * (1 + head.row_norm) : 1e-300;
  return (roundings * kRounding<T> + 4 * (net.widths[0] + 4) * kRounding<double>)*reach + underflow;
}

// ---- The hinge

// Whether an output with this error shows its side. If the true one can only be 1 or -1, it is set.
GRADVAR_INLINE bool settle_output(const Network& net, double& output, double error) {
  if (net.loss != Loss::kHinge || !(GRADVAR_ABS(GRADVAR_ABS(output) - 1) <= error)) return true;
  if (output - output != 0) return true;  // an overflow, which has to be seen
  if (!(2 * error < lesser(net.ranges[net.layers - 1].spacing, 1.0))) return false;
  output = output < 0 ? -1 : 1;
  return true;
}

// ---- Any depth

// Follows a point through the layers, with a bound on the 2-norm of its values' errors.
struct ErrorBound {
  double of_inputs = 0;
};

// The largest error of the layer's pre-activations, and 0 if they are exact. `squares` is
// |input|^2. A sum in T takes at most `roundings`, by default as many as in any order.
template <class T = double>
GRADVAR_INLINE double next_error(ErrorBound& bound, const Network& net, int layer, double squares,
                                 double roundings = 0) {
  // A worst case grows by the root of the width with each layer, and real errors do not. Past this
  // the values themselves would not have their stated accuracy.
  constexpr double kLargestGrowth = 1024;
  const LayerRange& range = net.ranges[layer];
  const double least_input = sizeof(T) == 4 ? 1e-27 : 1e-150;  // these two cover underflow
  const double least_error = sizeof(T) == 4 ? 1e-31 : 1e-300;
  const double reach = range.row_norm * (GRADVAR_SQRT(squares) + least_input) + range.bias;
  const double own =
      (roundings ? roundings : net.widths[layer] + 2) * kRounding<T> * reach + least_error;
  if (bound.of_inputs == 0 && own < range.spacing) return 0;
  const double error = own + range.row_norm * bound.of_inputs;
  bound.of_inputs = GRADVAR_SQRT(1.0 * net.widths[layer + 1]) * lesser(error, kLargestGrowth * own);
  return error;
}

}  // namespace gradvar::parity
