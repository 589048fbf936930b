// Gradients of dense layers and convolutions: sums of outer products.
#include "cpu/product.h"
#include "cpu/read.h"
#include "primitives/product/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace product;

template <class T>
GRADVAR_INLINE void put(T* to, Vector<T> values, i64 count, bool accumulate) {
  if (count >= kLanes<T>) return store(to, accumulate ? values + load(to) : values);
  T lanes[kLanes<T>];
  store(lanes, values);
  for (i64 i = 0; i < count; ++i) to[i] = accumulate ? to[i] + lanes[i] : lanes[i];
}

template <class T>
struct Panel {
  const T* right;
  i64 right_stride, depth;
  T* out;
  i64 out_stride, columns;
  bool accumulate;
  bool upper = false;  // vectors wholly below the diagonal are left out
};

template <int Rows, int Vectors, class T, class Offset>
GRADVAR_INLINE void multiply_columns(const T* const (&left)[Rows], Offset offset, i64 rows,
                                     const Panel<T>& panel, i64 column) {
  if constexpr (Vectors > 1) {
    if (panel.columns - column <= (Vectors - 1) * kLanes<T>) {
      return multiply_columns<Rows, Vectors - 1>(left, offset, rows, panel, column);
    }
  }
  Vector<T> sums[Rows][Vectors] = {};
  multiply_tile<T>(sums, left, offset, panel.right + column, panel.right_stride, panel.depth);
  T* out = panel.out + column;
  if (rows == Rows && panel.columns - column >= Vectors * kLanes<T>) {
    GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
      GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
        put(out + r * panel.out_stride + v * kLanes<T>, sums[r][v], kLanes<T>, panel.accumulate);
      }
    }
    return;
  }
  Vector<T> edge[Rows][Vectors];  // indexing `sums` at run time would keep it out of registers
  GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) edge[r][v] = sums[r][v];
  }
  for (i64 r = 0; r < rows; ++r) {
    for (int v = 0; v < Vectors; ++v) {
      put(out + r * panel.out_stride + v * kLanes<T>, edge[r][v],
          panel.columns - column - v * kLanes<T>, panel.accumulate);
    }
  }
}

// out[r][c] (+)= the sum over k of row(r)[offset(k)] * right[k][c].
template <class T, class Row, class Offset>
void multiply_block(i64 rows, Row row, Offset offset, Panel<T> panel) {
  for (i64 first = 0; first < rows; first += kProductRows) {
    const T* left[kProductRows];
    GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) left[r] =
        row(lesser(first + r, rows - 1));
    const i64 start = panel.upper ? first / kLanes<T> * kLanes<T> : 0;
    for (i64 column = start; column < panel.columns; column += kProductColumns<T>) {
      multiply_columns<kProductRows, kProductVectors>(
          left, offset, lesser<i64>(kProductRows, rows - first), panel, column);
    }
    if (first + kProductRows < rows) panel.out += kProductRows * panel.out_stride;
  }
}

// A product of depth 1 is all stores, which are quickest in the order of their addresses.
template <class T>
void outer_block(i64 rows, const T* left, const Panel<T> panel) {
  for (i64 r = 0; r < rows; ++r) {
    const T factor = left[r];
    T* out = panel.out + r * panel.out_stride;
    for (i64 c = 0; c < panel.columns; ++c) out[c] = factor * panel.right[c];
  }
}

template <class T>
GRADVAR_INLINE void scale_rows(T* rows, i64 count, i64 stride, i64 width, double weight) {
  if (weight == 1) return;
  for (i64 r = 0; r < count; ++r) {
    for (i64 i = 0; i < width; i += kLanes<T>) {
      store(rows + r * stride + i, load(rows + r * stride + i) * static_cast<T>(weight));
    }
  }
}

// An odd number of cache lines, so that a column of a block spreads over all cache sets.
template <class T>
GRADVAR_INLINE i64 padded_stride(i64 width) {
  constexpr i64 kLine = 64 / sizeof(T);
  return (ceil_div(width, kLine) | 1) * kLine;
}

// One short run per sample ends before the hardware's prefetcher has caught on.
GRADVAR_INLINE void prefetch_run(const View& view, i64 sample, Range features) {
  if (view.windowed || !is_contiguous(view, view.features)) return;
  const char* run = address_of(view, sample, 0, features.first);
  const i64 bytes = features.count * item_bytes(view.dtype);
  for (i64 at = 0; at < bytes; at += 64) __builtin_prefetch(run + at, 0, 2);
}

// Copies the part of the input that a box of outputs reads, with zeros for the padding.
template <class T>
void stage_box(const View& view, i64 sample, Range channels, const i64 (&corner)[3],
               const Boxes& boxes, T* to) {
  const i64* size = boxes.input;
  i64 start[3], begin[3], end[3], stride[3];
  for (int axis = 0; axis < 3; ++axis) {
    start[axis] = corner[axis] * view.positions.step[axis] - view.padding[axis];
    begin[axis] = greater(0LL, -start[axis]);
    end[axis] = lesser(size[axis], view.extent[axis] - start[axis]);
    stride[axis] = view.features.stride[axis] / view.features.step[axis];
  }
  clear(to, channels.count * input_volume(boxes));
  if (begin[0] >= end[0]) return;
  with_storage(view.dtype, [&](auto storage) {
    for (i64 c = 0; c < channels.count; ++c) {
      const i64 image =
          sample * view.sample_stride + (channels.first + c) * view.features.stride[3];
      for (i64 z = begin[2]; z < end[2]; ++z) {
        for (i64 y = begin[1]; y < end[1]; ++y) {
          const i64 from = image + (start[2] + z) * stride[2] + (start[1] + y) * stride[1] +
                           (start[0] + begin[0]) * stride[0];
          convert<decltype(storage)>(view.data + from, stride[0], end[0] - begin[0],
                                     to + ((c * size[2] + z) * size[1] + y) * size[0] + begin[0]);
        }
      }
    }
  });
}

// Where cell (x, y, z) lies in a staged box, when cells are `step` apart.
GRADVAR_INLINE i64 staged_offset(const Boxes& boxes, const int (&step)[3], i64 x, i64 y, i64 z) {
  return (z * step[2] * boxes.input[1] + y * step[1]) * boxes.input[0] + x * step[0];
}

}  // namespace

template <class T>
void product_tile(const Product& job, const Tile& tile, T* scratch) {
  const Target& target = job.target;
  const i64 left_stride = padded_stride<T>(tile.rows),
            right_stride = padded_stride<T>(tile.columns);
  const bool mirrored = job.symmetric && tile.rows == target.band.rows && tile.columns == tile.rows;
  T* const right = scratch + (kBlockDepth + kSlack) * (kBlockRows + kSlack);
  T* const left = mirrored ? right : scratch;
  Panel<T> panel{
      right,        right_stride,      0,       corner_of<T>(target, tile), target.band.columns,
      tile.columns, target.accumulate, mirrored};
  const auto flush = [&] {
    multiply_block(
        tile.rows, [=](i64 r) { return left + r; }, [=](i64 k) { return k * left_stride; }, panel);
    panel.depth = 0;
    panel.accumulate = true;
  };

  // Short samples share a block, and long ones take several.
  const i64 length = job.left.positions.length;
  for_pieces(job.pieces, target, tile.output, [&](i64 piece, double weight) {
    if (const i64 ahead = piece + 3 * target.outputs;
        length == 1 && !is_ragged(job.pieces) && ahead < target.samples) {
      prefetch_run(job.left, ahead, {tile.first_row, tile.rows});
      prefetch_run(job.right, ahead, {tile.first_feature, tile.columns});
    }
    for (i64 first = 0, count; first < length; first += count) {
      if (panel.depth == kBlockDepth) flush();
      count = lesser(length - first, kBlockDepth - panel.depth);
      T* rows = left + panel.depth * left_stride;
      read_block(job.left, piece, {first, count}, {tile.first_row, tile.rows}, rows, left_stride);
      scale_rows(rows, count, left_stride, tile.rows, job.factor * weight);
      if (!mirrored) {
        read_block(job.right, piece, {first, count}, {tile.first_feature, tile.columns},
                   right + panel.depth * right_stride, right_stride);
      }
      panel.depth += count;
    }
  });
  if (panel.depth == 1 && !panel.accumulate) return outer_block(tile.rows, left, panel);
  flush();
  for (i64 r = kLanes<T>; mirrored && r < tile.rows; ++r) {
    for (i64 c = 0; c < r / kLanes<T> * kLanes<T>; ++c)
      panel.out[r * tile.rows + c] = panel.out[c * tile.rows + r];
  }
}

// Here lanes run across output channels, and the input's elements are broadcast straight from the
// image, so patches are never gathered. The tile comes out transposed and is turned at the end.
template <class T>
void convolution_tile(const Product& job, const Tile& tile, const Boxes& boxes, T* scratch) {
  const Target& target = job.target;
  const Axes &kernel = job.right.features, &outputs = job.right.positions;
  const i64 stride = round_up(tile.rows, kLanes<T>);
  T* const deltas = scratch;
  T* const sums = scratch + (kConvDepth + kSlack) * kConvRows;
  T* const image = scratch + kConvFixedScratch;

  const i64 first_channel = tile.first_feature / boxes.taps;
  const Range channels{first_channel,
                       ceil_div(tile.first_feature + tile.columns, boxes.taps) - first_channel};
  int taps[kConvColumns], positions[kConvDepth];
  for (i64 c = 0; c < tile.columns; ++c) {
    const Place place = place_of(job.right, kernel, tile.first_feature + c);
    const i64 channel = (tile.first_feature + c) / boxes.taps - first_channel;
    taps[c] =
        static_cast<int>(channel * input_volume(boxes) +
                         staged_offset(boxes, {1, 1, 1}, place.at[0], place.at[1], place.at[2]));
  }
  // A box that is cut short is a prefix of a whole one, because only its outermost axis is cut.
  for (i64 z = 0, k = 0; z < boxes.output[2]; ++z) {
    for (i64 y = 0; y < boxes.output[1]; ++y) {
      for (i64 x = 0; x < boxes.output[0]; ++x) {
        positions[k++] = static_cast<int>(staged_offset(boxes, outputs.step, x, y, z));
      }
    }
  }

  Panel<T> panel{deltas, stride, 0, sums, stride, stride, false};
  for_pieces(job.pieces, target, tile.output, [&](i64 piece, double weight) {
    for (i64 first = 0; first < outputs.length; first += panel.depth) {
      const i64 corner[3] = {first % outputs.size[0], first / outputs.size[0] % outputs.size[1],
                             first / outputs.size[0] / outputs.size[1]};
      panel.depth = 1;
      for (int axis = 0; axis < 3; ++axis) {
        panel.depth *= lesser(boxes.output[axis], outputs.size[axis] - corner[axis]);
      }
      stage_box(job.right, piece, channels, corner, boxes, image);
      read_block(job.left, piece, {first, panel.depth}, {tile.first_row, tile.rows}, deltas,
                 stride);
      scale_rows(deltas, panel.depth, stride, tile.rows, job.factor * weight);
      multiply_block(
          tile.columns, [&](i64 c) { return image + taps[c]; }, [&](i64 k) { return positions[k]; },
          panel);
      panel.accumulate = true;
    }
  });
  if (!panel.accumulate) clear(sums, tile.columns * stride);  // no piece belongs to this output

  constexpr int kSquare = kLanes<T>;
  clear(sums + tile.columns * stride, (round_up(tile.columns, kSquare) - tile.columns) * stride);
  T* corner = corner_of<T>(target, tile);
  for (i64 row = 0; row < tile.rows; row += kSquare) {
    for (i64 column = 0; column < tile.columns; column += kSquare) {
      alignas(64) T square[kSquare][kSquare];
      transpose_square(sums + column * stride + row, stride, square[0], kSquare);
      for (i64 r = 0; r < lesser<i64>(kSquare, tile.rows - row); ++r) {
        put(corner + (row + r) * target.band.columns + column, load(square[r]),
            tile.columns - column, target.accumulate);
      }
    }
  }
}

template void product_tile(const Product&, const Tile&, float*);
template void product_tile(const Product&, const Tile&, double*);
template void convolution_tile(const Product&, const Tile&, const Boxes&, float*);
template void convolution_tile(const Product&, const Tile&, const Boxes&, double*);

}  // namespace gradvar::GRADVAR_ISA
