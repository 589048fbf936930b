// What exact.h does for one point, for a vector of them and at the speed of a matrix product.
//
// A number is a list of signed digits, held as whole numbers in float64. They are so short that a
// layer's sums of their products are exact.
#pragma once

#include "cpu/product.h"
#include "ops/parity/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

template <class W>
class ExactPoints {
 public:
  static constexpr int kMost = kLanes<double>;

  // The scratch has exact_scratch_limbs().
  ExactPoints(const Network& net, Limb* scratch) : net_(net), scratch_(scratch) {}

  // Takes `count` points, whose coordinates are bit(lane, i), through the layers up to `top`.
  //
  // Calls report(layer, unit, lane, is_active) for at least the hidden units for which
  // is_needed(layer, unit) holds. Below `top`, the others must be inactive at all the points. If
  // `top` is the last layer, the outputs move to the true side of the hinge's margin.
  template <class Bit, class IsNeeded, class Report>
  void evaluate(int count, int top, Bit bit, double* outputs, IsNeeded is_needed, Report report) {
    if (!fits(top)) {
      for (int lane = 0; lane < count; ++lane) {
        outputs[lane] = evaluate_exactly<W>(
            net_, [&](int i) { return bit(lane, i); }, outputs[lane], scratch_, 0, 1,
            [&](int layer, i64 unit, bool is_active) { report(layer, unit, lane, is_active); },
            [] {});
      }
      return;
    }
    for (int i = 0; i < net_.widths[0]; ++i) {
      for (int lane = 0; lane < kMost; ++lane) {
        inputs_of(0)[i * kMost + lane] =
            lane < count ? input_value(net_.encoding, bit(lane, i)) : 0;
      }
    }
    for (int layer = 0; layer <= lesser(top, net_.layers - 2); ++layer) {
      const i64 units = net_.widths[layer + 1], length = length_of(layer);
      double* const values = inputs_of(layer + 1);
      for (i64 next = 0; next < units;) {
        i64 rows[kProductRows];
        int found = 0;
        for (; next < units && found < kProductRows; ++next) {
          if (is_needed(layer, next)) {
            rows[found++] = next;
          } else {
            for (i64 k = 0; layer < top && k < length; ++k)
              store(values + (next * length + k) * kMost, V{});
          }
        }
        if (!found) break;
        for (int r = found; r < kProductRows; ++r) rows[r] = rows[0];
        Number z[kProductRows];
        multiply(layer, rows, z);
        for (int r = 0; r < found; ++r) {
          const auto is_active = carry(z[r], length) > 0;
          for (i64 k = 0; layer < top && k < length; ++k)
            store(values + (rows[r] * length + k) * kMost, is_active ? z[r][k] : V{});
          for (int lane = 0; lane < count; ++lane) report(layer, rows[r], lane, is_active[lane]);
        }
      }
    }
    if (top == net_.layers - 1) place_outputs(count, outputs);
  }

 private:
  using V = Vector<double>;
  static constexpr int kMostWeightDigits = 4;
  using Number = V[kMostDigits + kMostWeightDigits + kProductVectors];  // from the lowest digit up

  static double power_of_two(int exponent) {
    return bit_cast<double>(static_cast<u64>(1023 + exponent) << 52);
  }

  // To the nearest multiple of 2^exponent.
  template <class Value>
  static GRADVAR_MEMBER Value rounded_at(Value value, int exponent) {
    const double shift = 1.5 * power_of_two(52 + exponent);
    return value + shift - shift;
  }

  // Of a layer's values, where layer -1 has the inputs.
  int lowest_of(int layer) const { return layer < 0 ? 0 : net_.ranges[layer].lowest; }
  int length_of(int layer) const {
    return layer < 0 ? 1 : ceil_div(net_.ranges[layer].highest - lowest_of(layer) + 2, bits_);
  }

  int lowest_weight(int layer) const { return lowest_of(layer) - lowest_of(layer - 1); }
  int weight_digits(int layer) const {
    const int bits = highest_bit(net_.ranges[layer].row_norm) - lowest_weight(layer) + 1;
    return greater<int>(ceil_div(bits, bits_), 1);
  }

  double* inputs_of(int layer) const {
    return reinterpret_cast<double*>(scratch_) + layer % 2 * second_buffer_;
  }

  // Sizes the digits and the buffers. False for weights that span too many bits.
  bool fits(int top) {
    i64 deepest = 0, buffers[2] = {};
    for (int layer = 0; layer <= top; ++layer) deepest = greater<i64>(deepest, net_.widths[layer]);
    bits_ = (54 - highest_bit(kMostWeightDigits * (deepest + 1.0))) / 2;
    for (int layer = 0; layer <= top; ++layer) {
      if (!(net_.ranges[layer].row_norm < 1e100) || length_of(layer) > kMostDigits ||
          weight_digits(layer) > kMostWeightDigits) {
        return false;
      }
      i64& buffer = buffers[layer % 2];
      buffer = greater(buffer, i64{net_.widths[layer]} * length_of(layer - 1) * kMost);
    }
    second_buffer_ = buffers[0];
    return 2 * (buffers[0] + buffers[1]) <= exact_scratch_limbs<W>(net_);
  }

  // z[r] = the pre-activation of unit rows[r], before its carries.
  __attribute__((noinline)) void multiply(int layer, const i64 (&rows)[kProductRows],
                                          Number (&z)[kProductRows]) const {
    constexpr i64 kRun = 64;
    const i64 depth = net_.widths[layer];
    const int bits = bits_, length = length_of(layer), inputs = length_of(layer - 1);
    const int digits = weight_digits(layer);
    for (int r = 0; r < kProductRows; ++r) {
      double rest = static_cast<const W*>(net_.biases[layer])[rows[r]];
      rest *= power_of_two(-lowest_of(layer));
      for (int k = length; k < digits + inputs; ++k) z[r][k] = V{};
      for (int k = length - 1; k >= 0; --k) {
        const double part = rounded_at(rest, k * bits);
        z[r][k] = splat(part * power_of_two(-k * bits));
        rest -= part;
      }
    }
    const double scale = power_of_two(-lowest_weight(layer));
    for (i64 start = 0; start < depth; start += kRun) {
      const i64 count = lesser(kRun, depth - start);
      alignas(64) double rests[kProductRows][kRun], parts[kProductRows][kRun];
      const double* starts[kProductRows];
      for (int r = 0; r < kProductRows; ++r) {
        const W* weights = static_cast<const W*>(net_.weights[layer]) + rows[r] * depth + start;
        store(rests[r] + (count - 1) / kMost * kMost, V{});
        for (i64 i = 0; i < count; ++i) rests[r][i] = scale * weights[i];
        starts[r] = parts[r];
      }
      for (int digit = digits - 1; digit >= 0; --digit) {
        for (i64 i = 0; i < count; i += kMost) {
          GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) {
            const V rest = load(rests[r] + i), part = rounded_at(rest, digit * bits);
            store(parts[r] + i, part * power_of_two(-digit * bits));
            store(rests[r] + i, rest - part);
          }
        }
        // Digits past the number's length are left out, as an integer's overflow would be.
        add_products<kProductVectors>(z, digit, starts, inputs_of(layer) + start * inputs * kMost,
                                      inputs, lesser(inputs, length - digit), count);
      }
    }
  }

  // From digit `place` on, z gains the weights times the first `wanted` digits of the inputs.
  template <int Digits>
  static void add_products(Number (&z)[kProductRows], int place,
                           const double* const (&weights)[kProductRows], const double* inputs,
                           i64 length, int wanted, i64 depth) {
    for (; wanted >= Digits; wanted -= Digits, place += Digits, inputs += Digits * kMost) {
      V sums[kProductRows][Digits] = {};
      multiply_tile<double>(sums, weights, [](i64 i) { return i; }, inputs, length * kMost, depth);
      for_tile<Digits>([&](int r, int k) { z[r][place + k] += sums[r][k]; });
    }
    if constexpr (Digits > 1)
      add_products<Digits - 1>(z, place, weights, inputs, length, wanted, depth);
  }

  // Brings each digit within half of the base. Returns a value with the number's sign.
  V carry(Number& z, i64 length) const {
    const double per_base = power_of_two(-bits_);
    V carried{}, value{};
    for (i64 k = 0; k < length; ++k) {
      const V total = z[k] + carried, high = rounded_at(total, bits_);
      z[k] = total - high;
      carried = high * per_base;
      value = value * per_base + z[k];
    }
    return value;
  }

  void place_outputs(int count, double* outputs) const {
    const int last = net_.layers - 1, one = -lowest_of(last), length = length_of(last);
    Number z[kProductRows];  // all the same
    multiply(last, {}, z);
    z[0][one / bits_] -= power_of_two(one % bits_);
    z[1][one / bits_] += power_of_two(one % bits_);
    const V less_one = carry(z[0], length), plus_one = carry(z[1], length);
    for (int lane = 0; lane < count; ++lane) {
      outputs[lane] = on_side(net_, outputs[lane], (less_one[lane] >= 0) - (plus_one[lane] <= 0));
    }
  }

  const Network& net_;
  Limb* const scratch_;
  int bits_ = 0;  // of a digit
  i64 second_buffer_ = 0;
};

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
