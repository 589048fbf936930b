// The forming kernels that are compiled once per instruction set.
#pragma once

#include "cpu/isa.h"
#include "primitives/product/params.h"

namespace gradvar {
namespace product {

// The blocks of a product's two factors stay in L2 together, beside the next ones.
constexpr i64 kBlockRows = 192, kTileRowBytes = 1024, kBlockDepth = 128;
constexpr i64 kLargestMirrored = 512;  // a symmetric product up to this size is one tile
constexpr i64 kSlack = 16;             // read_block writes whole vectors, in both directions

// A list of the next block's cache lines.
constexpr i64 kMostAhead = 8192, kAheadScratch = 2 * (kMostAhead + kBlockDepth);

GRADVAR_INLINE i64 packed_scratch(const Tiling& tiling) {
  return kAheadScratch + (kBlockDepth + kSlack) * (tiling.rows + tiling.columns + 5 * kSlack);
}

// A convolution goes through its output in boxes of adjacent positions.
constexpr i64 kConvRows = 64, kConvColumns = 768, kConvDepth = 256;

struct Boxes {
  i64 output[3], input[3];  // a box's size, and that of the input which it reads
  i64 taps, channels;       // of the kernel; and the most that a tile touches
};

GRADVAR_INLINE i64 input_volume(const Boxes& boxes) {
  return boxes.input[0] * boxes.input[1] * boxes.input[2];
}

GRADVAR_INLINE i64 window_scratch(const Boxes& boxes) {
  return (kConvDepth + kSlack) * kConvRows + (boxes.channels + 1) * input_volume(boxes);
}

constexpr i64 kConvTile = (kConvColumns + kSlack) * kConvRows;

constexpr i64 kRunWidth = 1024;  // columns per task of the elementwise and scatter kernels

}  // namespace product

GRADVAR_PER_ISA(template <class T> void product_tile(const product::Product& job,
                                                     const product::Tile& tile, T* scratch))
GRADVAR_PER_ISA(template <class T> void convolution_tile(const product::Product& job,
                                                         const product::Tile& tile,
                                                         const product::Boxes& boxes, T* scratch))
// Columns first..first + count - 1 of the flattened band, at most kRunWidth.
GRADVAR_PER_ISA(template <class T> void elementwise_run(const product::Elementwise& job, i64 output,
                                                        i64 first, i64 count))
GRADVAR_PER_ISA(template <class T>
                void scatter_part(const product::Scatter& job, i64 output, i64 part))

}  // namespace gradvar
