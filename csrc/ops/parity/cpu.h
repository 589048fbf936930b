// The parity kernels that are compiled once per instruction set, and the data they are handed.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/parity/exact.h"
#include "ops/parity/range_jobs.h"
#include "ops/parity/spectrum_jobs.h"

namespace gradvar {
namespace parity {

// sums[x] = what `bits` coordinates with these weights add to a unit when they spell x.
template <class T, class Sum>
GRADVAR_INLINE void tabulate(const T* weights, Encoding encoding, int bits, Sum* sums) {
  sums[0] = 0;
  for (int i = 0; i < bits; ++i) {
    const Sum weight = weights[i];
    for (int x = 0; x < 1 << i; ++x) {
      sums[x + (1 << i)] = sums[x] + input_value(encoding, true) * weight;
      sums[x] += input_value(encoding, false) * weight;
    }
  }
}

// ---- Ties

// A first layer's z is a whole multiple of its unit's lowest bit. Where it is in doubt that
// multiple is small, so the same sum in integers that wrap around has its sign.
struct Residues {
  u64 bias, weights[64];
  int bits_needed;  // of such an integer
};

template <class T>
GRADVAR_INLINE Residues residues_of(const Unit<T>& unit, const Doubt& doubt) {
  const int lowest = span_of(unit).lowest;
  const auto residue_of = [=](double value) {
    const u64 size = bits_from(binary(value), lowest);
    return value < 0 ? 0 - size : size;
  };
  const int bits = doubt.window < infinity() ? highest_bit(doubt.window) + 2 - lowest : kNoBit;
  Residues residues{residue_of(unit.bias), {}, bits};
  for (int i = 0; i < unit.d; ++i) residues.weights[i] = residue_of(unit.weights[i]);
  return residues;
}

constexpr int kMostDigits = 32;  // of a value in cpu_exact.h

// Room for vectors of the digits that typed or quantised weights have, within a limit.
template <class T>
GRADVAR_INLINE i64 exact_scratch_limbs(const Network& net) {
  constexpr i64 kVectorLimbs = 16, kLimit = 1 << 21;
  i64 buffers[2] = {};
  for (int layer = 0; layer < net.layers && has_kinks(net); ++layer) {
    const i64 digits = lesser<i64>(1 + layer * (sizeof(T) == 4 ? 2 : 4), kMostDigits);
    buffers[layer % 2] = greater(buffers[layer % 2], net.widths[layer] * digits * kVectorLimbs);
  }
  return greater(exact_limbs<T>(net), lesser(buffers[0] + buffers[1], kLimit));
}

// ---- One hidden ReLU layer

// A point's index is, from the low bits up: column, row, group.
constexpr int kColumnBits = 9, kColumns = 1 << kColumnBits;
constexpr int kRowBits = 4, kRows = 1 << kRowBits;
constexpr int kTileRows = 4, kLeastSweepBits = kColumnBits + 2;
constexpr int kUnitAlignment = 16;  // the widest vector

// Units with output weights of one sign, whose fixed-point sum fits in 16 bits.
struct Chunk {
  int first, count, live;  // the units past `live` are padding
  double sign, step;       // one fixed-point count is `step` of output
};

// The residues' table has a row for each value of each of these three fields of a point's index,
// then one for each later coordinate, and then the biases.
constexpr int kStripBits = 5, kStrip = 1 << kStripBits, kStrips = kColumns / kStrip;
constexpr int kFieldRows = kStrip + kStrips + kRows;

// Units are reordered into chunks, and padded with ones that are never active.
template <class T>
struct SweepTables {
  const Network* network;
  int d, units, chunk_count, rows;
  Encoding encoding;
  Chunk* chunks;
  double* weights;     // [coordinate][unit]
  double* biases;      // [unit]
  double* middle;      // [row][unit]: what the row's bits add to the pre-activation
  T* low;              // [column][unit]: what the column's bits add, less the lowering
  int* numbers;        // [unit]: its place in the network, or -1 for padding
  T* windows;          // [unit]: of doubt
  Word<T>* residues;   // [kFieldRows and on][unit]
  T* residue_windows;  // [unit]: the window if the residues settle it, and otherwise -1
  T* head;             // [unit]: the output weight u
  T* head_squared;     // [unit]
  double* magnitudes;  // [unit]: |u|
  double* floors;      // [unit]: the least of |u| low
  double* spans;       // [unit]: the greatest of |u| low, less the floor
  // [column / 32 % 8][unit][column % 32][column / 256]: (|u| low - floor) / step, rounded. Two
  // columns share a 32-bit word, so sums are widened by a mask and a shift.
  short* levels;
  T output_bias;
  float margin;         // a bound on the error of the fixed-point output
  double output_error;  // and of the one in T
};

constexpr int kPanelWords = 32;

template <class T>
struct SweepScratch {
  double* top;      // [unit]
  T* cuts;          // [row][unit]: -high
  int* thresholds;  // [row][unit]: -high in the scale of `levels`, in both halves of the word
  Limb* limbs;
};

// The points of the rows in `whole_rows` are still to be added to `sum`.
struct GroupNorms {
  double sum;
  unsigned whole_rows;
};

constexpr int kPassRowBits = 16;

// Some of the 2^kPassRowBits rows from the point `corner` on.
struct RowList {
  u64 corner;
  const unsigned short* rows;
  const unsigned char* ones;  // of each row's number
  i64 count;
};

// ---- Any network

constexpr int kLargestTile = 64, kTileBytes = 256;  // points and a row, over all instruction sets
constexpr int kRowSlack = 5;                        // a product writes whole register tiles

template <class T>
struct LayersJob {
  const Network* network;
  Points points;
  int widest;    // of the hidden layers' inputs, and the slack
  bool narrows;  // with kinks: whether the last hidden layer and the way back may be in T
  const T* transposed[kMaxLayers];  // of the weights between hidden layers
  Sums* summands;                   // [point], for listed points
  Tap tap;
};

struct LayersScratch {
  void* matrices;  // [2 or 3 widest + all hidden units][tile]
  double* column;  // [widest, or the first layer's unit]
  u64* live;       // a bit for each hidden unit, and a spare word for each layer
  Limb* limbs;
};

// ---- The gradient of one hidden ReLU layer

constexpr int kCubeBatch = 48;        // subcubes that go through the two products together
constexpr int kCubeUnits = 64;        // the units are padded to a multiple of this
constexpr int kLeastCorners = 4;      // and a subcube's corners to this many
constexpr int kCubeRun = 32;          // vectors of units whose outputs are added in T
constexpr int kMostCubeInputs = 256;  // past this, float32 leaves too many points in doubt

template <class T>
struct CubeTables {
  const Network* network;
  i64 units;
  T* weights;  // [coordinate][unit], with the biases last
  T *head, *lowerings, *windows;
  double* reaches;
  double output_error;
};

template <class T>
struct CubeScratch {
  T* inputs;       // [subcube][coordinate], with 0 for the free ones and a 1 last
  T* values;       // [subcube][unit]: the shared part of z, and then the sum of active weights
  T* corners;      // [vector of units][corner][lane]: what the free coordinates add to z
  T* corner_sums;  // the same: the sum of active weights
  double* sums;    // [coordinate][unit]: of each active point's weight times its input
  Limb* limbs;
};

}  // namespace parity

// The sum of |g|^2 over the group of points from index `corner` on that lie on one side of the
// hinge's margin: |p| < 1 if `inside`, the rest if not. The point `skipped` is left out.
GRADVAR_PER_ISA(template <class T>
                parity::GroupNorms sweep_group(const parity::SweepTables<T>& tables,
                                               const parity::SweepScratch<T>& scratch, u64 corner,
                                               u64 skipped, bool inside))

// One unit's part of |g|^2, summed over all the points of some rows.
GRADVAR_PER_ISA(template <class T> double row_totals(const parity::Network& net, i64 unit,
                                                     const parity::RowList& list))

// The sums over points begin..end - 1 of the job; begin is a multiple of kLargestTile.
GRADVAR_PER_ISA(template <class T>
                parity::Sums evaluate_layers(const parity::LayersJob<T>& job,
                                             const parity::LayersScratch& scratch, i64 begin,
                                             i64 end, const Worker& worker))

// Sets scratch.sums from subcubes begin..end - 1, and returns the sum of their points' weights.
GRADVAR_PER_ISA(template <class T> double sum_subcubes(
    const parity::CubeTables<T>& tables, const parity::CubeScratch<T>& scratch,
    const parity::Points& points, const parity::Tap& weighing, i64 begin, i64 end))

// Adds the gradient that those sums stand for to `sum`, all but the output's bias.
GRADVAR_PER_ISA(template <class T> void add_cube_sums(const parity::CubeTables<T>& tables,
                                                      const double* sums, double* sum))

// The jobs of spectrum_jobs.h, on runs first..last - 1 of run_length(d) points each.
GRADVAR_PER_ISA(template <class T>
                void mask_runs(const parity::MaskRows<T>& job, i64 first, i64 last))
GRADVAR_PER_ISA(template <class T>
                void product_runs(const parity::ProductRows<T>& job, i64 first, i64 last))
GRADVAR_PER_ISA(template <class T>
                void square_runs(const parity::AddSquares<T>& job, i64 first, i64 last))

}  // namespace gradvar
