// The parity kernels that are compiled once per instruction set, and the data they are handed.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/parity/spectrum_jobs.h"

namespace gradvar {
namespace parity {

// ---- One hidden ReLU layer

// A point's index is, from the low bits up: column, row, group.
constexpr int kColumnBits = 8, kColumns = 1 << kColumnBits;
constexpr int kRowBits = 4, kRows = 1 << kRowBits;
constexpr int kTileRows = 4, kLeastSweepBits = kColumnBits + 2;
constexpr int kUnitAlignment = 16;  // the widest vector

// Units with output weights of one sign, whose fixed-point sum fits in 16 bits.
struct Chunk {
  int first, count;
  double sign, step;  // one fixed-point count is `step` of output
};

// Units are reordered into chunks, and padded with ones that are never active.
template <class T>
struct SweepTables {
  int d, units, chunk_count, rows;
  Encoding encoding;
  Chunk* chunks;
  double* weights;     // [coordinate][unit]
  double* biases;      // [unit]
  double* middle;      // [row][unit]: what the row's bits add to the pre-activation
  T* low;              // [column][unit]: what the column's bits add
  T* head;             // [unit]: the output weight u
  T* head_squared;     // [unit]
  double* magnitudes;  // [unit]: |u|
  double* floors;      // [unit]: the least of |u| low
  double* spans;       // [unit]: the greatest of |u| low, less the floor
  // [column / 32 % 4][unit][column % 32][column / 128]: (|u| low - floor) / step, rounded. Two
  // columns share a 32-bit word, so sums are widened by a mask and a shift.
  short* levels;
  T output_bias;
  float margin;  // a bound on the error of the fixed-point output
};

constexpr int kPanelWords = 32;

template <class T>
struct SweepScratch {
  double* top;      // [unit]
  T* high;          // [row][unit]
  int* thresholds;  // [row][unit]: -high in the scale of `levels`, in both halves of the word
};

// ---- Any network

constexpr int kLargestTile = 64;  // points, over all instruction sets

template <class T>
struct LayersJob {
  const Network* network;
  Points points;
  int widest;
  const T* transposed[kMaxLayers];  // of the weights between hidden layers
  Sums* summands;                   // [point], for listed points
  Tap tap;
};

template <class T>
struct LayersScratch {
  T* matrices;  // [2 widest + all hidden units][tile]
  T* biases;    // [first layer's unit]
};

}  // namespace parity

// The sum of |g|^2 over the group of points from index `corner` on that lie on one side of the
// hinge's margin: |p| < 1 if `inside`, the rest if not. The point `skipped` is left out.
GRADVAR_PER_ISA(template <class T> double sweep_group(const parity::SweepTables<T>& tables,
                                                      const parity::SweepScratch<T>& scratch,
                                                      u64 corner, u64 skipped, bool inside))

// The sums over points begin..end - 1 of the job; begin is a multiple of kLargestTile.
GRADVAR_PER_ISA(template <class T>
                parity::Sums evaluate_layers(const parity::LayersJob<T>& job,
                                             const parity::LayersScratch<T>& scratch, i64 begin,
                                             i64 end, const Worker& worker))

// The jobs of spectrum_jobs.h, on runs first..last - 1 of run_length(d) points each.
GRADVAR_PER_ISA(template <class T>
                void mask_runs(const parity::MaskRows<T>& job, i64 first, i64 last))
GRADVAR_PER_ISA(template <class T>
                void product_runs(const parity::ProductRows<T>& job, i64 first, i64 last))
GRADVAR_PER_ISA(template <class T>
                void square_runs(const parity::AddSquares<T>& job, i64 first, i64 last))

}  // namespace gradvar
