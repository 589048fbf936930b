// The parity problem as the kernels see it, and the formulas that host and device share.
#pragma once

#include "core/portable.h"

namespace gradvar::parity {

constexpr int kMaxLayers = 128;  // so that a Network fits in a kernel's 4 KiB of arguments

// In the order of gradvar.h, which NVRTC cannot include.
enum class Activation { kRelu, kTanh, kSigmoid, kGelu };
enum class Loss { kHinge, kSquare, kLogistic };
enum class Encoding { kBinary, kSign };

// Of a layer's pre-activations, at any point: they are multiples of spacing = 2^lowest, and under
// 2^highest. `row_norm` and `bias` are the largest of any unit.
struct LayerRange {
  int lowest, highest;
  double spacing, row_norm, bias;
};

struct Network {
  Activation activation;
  Loss loss;
  Encoding encoding;
  int layers;
  int widths[kMaxLayers + 1];
  const void* weights[kMaxLayers];
  const void* biases[kMaxLayers];
  const LayerRange* ranges;  // [layer], on the device, if it has kinks
};

// Whether it is piecewise linear, so that exact arithmetic can say on which piece a point lies.
GRADVAR_INLINE bool has_kinks(const Network& net) {
  return net.layers == 1 ? net.loss == Loss::kHinge : net.activation == Activation::kRelu;
}

// The 2^bits points from index `corner` on: a shard of the cube.
struct Subcube {
  u64 corner;
  int bits;
};

constexpr int kMaxFreeBits = 8;

// `count` points. If `listed` is null, they are those from index `first` on. Otherwise each listed
// one stands for 2^free_bits in turn, whose numbers' bits replace its coordinates `free`.
struct Points {
  const u64* listed;
  u64 first;
  i64 count;
  int free_bits = 0;
  int free[kMaxFreeBits] = {};
};

// Of b^2 |g|^2 over the points other than the origin, and of |g|^2 over all of them.
struct Sums {
  double signal, norm;
};

GRADVAR_INLINE int input_value(Encoding encoding, bool bit) {
  return encoding == Encoding::kSign ? 1 - 2 * bit : bit;
}

// |x|^2 + 1, the first layer's factor in |g|^2, for a point with `ones` bits set.
GRADVAR_INLINE int input_factor(Encoding encoding, int d, int ones) {
  return 1 + (encoding == Encoding::kSign ? d : ones);
}

GRADVAR_INLINE bool coordinate(const Points& points, int d, i64 point, int i) {
  if (!points.listed) return (points.first + point) >> i & 1;
  for (int k = 0; k < points.free_bits; ++k) {
    if (points.free[k] == i) return point >> k & 1;
  }
  return points.listed[(point >> points.free_bits) * ceil_div(d, 64) + i / 64] >> (i % 64) & 1;
}

// b^2, where b = (l'(p, 1) - l'(p, -1)) / 2. Only the hinge's depends on the output p. An output
// that overflowed gives NaN, so that it cannot pass unseen.
GRADVAR_INLINE double slope_squared(Loss loss, double p) {
  if (loss == Loss::kSquare) return 1;
  if (loss == Loss::kLogistic) return 0.25;
  return (p > -1 && p < 1 ? 1 : 0.25) + 0 * p;
}

// l'(p, label). An output that overflowed gives NaN, as above.
GRADVAR_INLINE double loss_slope(Loss loss, double p, double label) {
  if (loss == Loss::kSquare) return p - label;
  if (loss == Loss::kLogistic) return -label / (1 + GRADVAR_EXP(label * p)) + 0 * p;
  return (label * p < 1 ? -label : 0) + 0 * p;
}

// Rows first..first + count - 1 of a table with one column per point.
struct Rows {
  i64 first, count;
  void* data;
};

// Asks the blocked path for the two factors of the gradient instead of its norm. The table of
// inputs has each layer's inputs and then a row of ones, for its biases. The table of deltas has
// each layer's units, times the point's weight: scale * l'(p, label) if `labelled`, and otherwise
// scale * b * coefficient.
struct Tap {
  i64 stride;  // of both tables; 0 if no tap is asked for
  Rows inputs, deltas;
  const double* coefficients;  // [point], the labels if `labelled`; null stands for ones
  double scale;
  bool labelled, skip_origin;
};

GRADVAR_INLINE double weight_of(const Tap& tap, Loss loss, const Points& points, i64 point,
                                double p) {
  if (tap.skip_origin && points.first + point == 0) return 0 * p;
  const double given = tap.coefficients ? tap.coefficients[point] : 1;
  if (tap.labelled) return tap.scale * loss_slope(loss, p, given);
  return tap.scale * (0 * p - GRADVAR_SQRT(slope_squared(loss, p))) * given;
}

// Where a layer starts in the table of inputs, and in the table of deltas.
GRADVAR_INLINE i64 first_input_row(const Network& net, int layer) {
  i64 row = 0;
  for (int below = 0; below < layer; ++below) row += net.widths[below] + 1;
  return row;
}

GRADVAR_INLINE i64 first_delta_row(const Network& net, int layer) {
  return first_input_row(net, layer + 1) - net.widths[0] - 1 - layer;
}

// What coordinates from..to - 1 of the point `index` add to a unit with these weights.
template <class T>
GRADVAR_INLINE double partial_input(const T* weights, Encoding encoding, u64 index, int from,
                                    int to) {
  double sum = 0;
  for (int i = from; i < to; ++i) {
    sum += input_value(encoding, index >> i & 1) * static_cast<double>(weights[i]);
  }
  return sum;
}

// ---- CUDA: one hidden ReLU layer

constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;

// A thread keeps three sums for each of its points in registers, and float64 takes two apiece.
template <class T>
constexpr int kRegisterBits = sizeof(T) == 4 ? 4 : 3;

struct SweepParameters {
  Network network;
  Subcube cube;
  void* low;        // [unit][thread]: what the thread's bits add to the pre-activation
  double* columns;  // [coordinate][unit]: the first layer, transposed for coalesced reads
  Sums* partial;    // [block]
  double* doubts;   // [3][unit]: each Doubt's lowering and window, and the rests of the unit's cuts
  double* cuts;     // [the bias, then each coordinate][unit][high, low]
  unsigned* limbs;  // [block][thread][shallow_limbs]
};

template <class T>
struct SweepShared {
  // A row holds a unit's pre-activation without the thread's bits, for each point of a thread,
  // negated, and then its output weight, that squared and its window of doubt. The odd count of
  // 16-byte words per row keeps the stores free of bank conflicts.
  static constexpr int kRow = sizeof(T) == 4 ? 20 : 14;
  alignas(16) T rows[kThreads][kRow];
  double scratch[kThreads / 32];
};

// ---- CUDA: any network

constexpr int kTilePoints = 128, kTileUnits = 64, kTileDepth = 16;

struct LayersParameters {
  Network network;
  Points points;
  int widest;
  i64 scratch_rows;
  void* scratch;    // [block][scratch_rows][kTilePoints]
  double* factors;  // [block][layer][kTilePoints]: |input of the layer|^2 + 1
  Sums* summands;   // [point], for listed points
  Sums* partial;    // [block], otherwise
  Tap tap;
  unsigned* limbs;  // [block][exact_limbs]
};

template <class T>
struct LayersShared {
  alignas(16) T weights[kTileDepth][kTileUnits + 4];
  alignas(16) T inputs[kTileDepth][kTilePoints];
  double column_parts[kThreads];
  bool doubted[kThreads];
  double scratch[kThreads / 32];
};

struct FinishParameters {
  const Sums* partial;
  int count;
  double scale;
  double* result;
};

struct FinishShared {
  double scratch[kThreads / 32];
};

}  // namespace gradvar::parity
