// What a network's weights say of its values: a LayerRange for each layer.
#pragma once

#include "ops/parity/kinks.h"

namespace gradvar::parity {

constexpr int kNoBit = 1 << 20;  // beyond any exponent

// The lowest and highest bits among some numbers.
struct BitSpan {
  int lowest = kNoBit, highest = -kNoBit;
};

GRADVAR_INLINE BitSpan joined(BitSpan a, BitSpan b) {
  return {lesser(a.lowest, b.lowest), greater(a.highest, b.highest)};
}

GRADVAR_INLINE BitSpan span_of(double number) {
  return binary(number).mantissa ? BitSpan{lowest_bit(number), highest_bit(number)} : BitSpan{};
}

template <class T>
GRADVAR_INLINE BitSpan span_of(const Unit<T>& unit) {
  BitSpan bits = span_of(unit.bias);
  for (int i = 0; i < unit.d; ++i) bits = joined(bits, span_of(unit.weights[i]));
  return bits;
}

struct RowSize {
  BitSpan bits;
  double norm;
};

// An item is a unit.
template <class T>
struct MeasureRows {
  static constexpr const char* kSource = "ops/parity/cuda.cuh";
  static constexpr const char* kKernel =
      sizeof(T) == 4 ? "parity_measure_rows_f32" : "parity_measure_rows_f64";
  const T* weights;
  int depth;
  RowSize* rows;
};

template <class T>
GRADVAR_INLINE void apply(const MeasureRows<T>& job, i64 unit) {
  // Of the sizes' bits, less 1 for `least` so that zeros drop out.
  u64 least = ~0ULL, most = 0;
  double squares = 0;
  for (i64 i = unit * job.depth; i < (unit + 1) * job.depth; ++i) {
    const double size = GRADVAR_ABS(1.0 * job.weights[i]);
    const u64 own = bit_cast<u64>(size), without_lowest = own << 12 ? own & (own - 1) : 0;
    least = lesser(least, bit_cast<u64>(size - bit_cast<double>(without_lowest)) - 1);
    most = greater(most, own);
    squares += size * size;
  }
  BitSpan bits = joined(span_of(bit_cast<double>(least + 1)), span_of(bit_cast<double>(most)));
  if (!(bit_cast<double>(most) < infinity()))
    bits = {sizeof(T) == 4 ? -149 : -1074, sizeof(T) == 4 ? 128 : 1024};
  job.rows[unit] = {bits, GRADVAR_SQRT(squares) + (bits.lowest < -500 ? 1e-150 : 0)};
}

// One item. `range` follows that of the layer before, unless this is the first.
template <class T>
struct MeasureLayer {
  static constexpr const char* kSource = "ops/parity/cuda.cuh";
  static constexpr const char* kKernel =
      sizeof(T) == 4 ? "parity_measure_layer_f32" : "parity_measure_layer_f64";
  const RowSize* rows;
  const T* biases;
  int units, depth;
  bool is_first;
  LayerRange* range;
};

template <class T>
GRADVAR_INLINE void apply(const MeasureLayer<T>& job, i64) {
  BitSpan weights, values{0, 1};  // which leaves room for the hinge's 1
  double row_norm = 0, bias = 0;
  for (int unit = 0; unit < job.units; ++unit) {
    weights = joined(weights, job.rows[unit].bits);
    values = joined(values, span_of(job.biases[unit]));
    row_norm = greater(row_norm, job.rows[unit].norm);
    bias = greater(bias, magnitude<double>(job.biases[unit]));
  }
  const BitSpan inputs =
      job.is_first ? BitSpan{0, 1} : BitSpan{job.range[-1].lowest, job.range[-1].highest};
  if (weights.lowest != kNoBit) {
    values = joined(values, {inputs.lowest + weights.lowest, inputs.highest + weights.highest});
  }
  const int field = values.lowest + 1023;
  const double spacing = field > 0 ? bit_cast<double>(static_cast<u64>(field) << 52) : 0;
  *job.range = {values.lowest, values.highest + highest_bit(job.depth + 2.0), spacing, row_norm,
                bias};
}

}  // namespace gradvar::parity
