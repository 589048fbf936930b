// One tile of a product, block by block. Each register tile of sums goes to a sink, which has:
//
//   kBySample                               whether each sample's sum comes apart
//   first_column(row)                       where a strip of rows starts
//   approach<Vectors>(row, column)          before that register tile's sums in a block
//   take(sums, row, column, segment, index) one segment's sums
//   end_block(block)                        false to stop
//
// Rows and columns past the tile's edge, up to whole register tiles, are zero.
#pragma once

#include "cpu/product.h"
#include "primitives/product/cpu_walk.h"

namespace gradvar::GRADVAR_ISA {
namespace {

// An odd number of cache lines, so that a column of a block spreads over all cache sets.
template <class T>
GRADVAR_INLINE i64 padded_stride(i64 width) {
  constexpr i64 kLine = 64 / sizeof(T);
  return (ceil_div(width, kLine) | 1) * kLine;
}

// to[position][feature] = weight * the view's element, with each row filled up to whole vectors.
template <class T>
void pack(const View& view, const Stretch& stretch, Range features, T weight, T* to, i64 stride) {
  const Range positions = stretch.positions;
  if (view.windowed || !is_contiguous(view, view.features) || features.count < kLanes<T>) {
    read_block(view, stretch.piece, positions, features, to, stride);
    for (i64 p = 0; weight != 1 && p < positions.count; ++p, to += stride) {
      for (i64 i = 0; i < features.count; i += kLanes<T>) store(to + i, load(to + i) * weight);
    }
    return;
  }
  with_storage(view.dtype, [&](auto storage) {
    using In = decltype(storage);
    const i64 last = features.count - kLanes<T>;
    const char* start = address_of(view, stretch.piece, 0, features.first);
    for (i64 p = 0; p < positions.count; ++p, to += stride) {
      const char* from = start + offset_of(view.positions, positions.first + p);
      const auto copy = [&](i64 i) {
        store(to + i, load_converted<T, In>(from + i * sizeof(In)) * weight);
      };
      if (last % kLanes<T>) store(to + round_up(last, kLanes<T>), Vector<T>{});
      _Pragma("GCC unroll 4") for (i64 i = 0; i < last; i += kLanes<T>) copy(i);
      copy(last);
    }
  });
}

// Of a left factor that is packed with its positions side by side.
constexpr i64 kTurnedStride = kBlockDepth + kSlack;

// A block's factors: sums[r][c] is the sum over k of left[k][r] * right[k][c]. The left one's
// entries are broadcast one by one, so it may as well be turned.
template <class T, bool Turned>
struct PackedFactors {
  const T *left, *right;
  i64 left_stride, right_stride;
  Ahead& ahead;

  // Inlined beside a sink, this loop would get too few registers.
  template <int Vectors>
  __attribute__((noinline)) void multiply(Vector<T> (&out)[kProductRows][Vectors], i64 row,
                                          i64 column, i64 first, i64 depth) const {
    Vector<T> sums[kProductRows][Vectors] = {};
    constexpr i64 kRowStep = Turned ? kTurnedStride : 1;
    const i64 a_step = Turned ? 1 : left_stride, b_step = right_stride;
    const T *a = left + first * a_step + row * kRowStep, *b = right + first * right_stride + column;
    const auto step = [&]() __attribute__((always_inline)) {
      multiply_step<T>(sums, [&](int r) { return a[r * kRowStep]; }, b);
      a += a_step, b += b_step;
    };
    constexpr int kStepsPerLine = 4;
    const u64* line = ahead.take(depth / kStepsPerLine);
    for (; depth >= kStepsPerLine; depth -= kStepsPerLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(*line++), 0, 2);
      GRADVAR_UNROLL for (int k = 0; k < kStepsPerLine; ++k) step();
    }
    for (; depth > 0; --depth) step();
    for_tile<Vectors>([&](int r, int v) { out[r][v] = sums[r][v]; });
  }
};

// Here lanes run across output channels, and the input's elements are broadcast straight from the
// image, so patches are never gathered. The sums come out transposed.
template <class T>
struct WindowFactors {
  const T *image, *right;
  const int *taps, *positions;
  i64 right_stride;

  template <int Vectors>
  __attribute__((noinline)) void multiply(Vector<T> (&out)[kProductRows][Vectors], i64 row,
                                          i64 column, i64, i64 depth) const {
    Vector<T> sums[kProductRows][Vectors] = {};
    const T* left[kProductRows];
    GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) left[r] = image + taps[row + r];
    const int* offsets = positions;
    multiply_tile<T>(
        sums, left, [=](i64 k) { return offsets[k]; }, right + column, right_stride, depth);
    for_tile<Vectors>([&](int r, int v) { out[r][v] = sums[r][v]; });
  }
};

template <int Vectors, class T, class Factors, class Sink>
void multiply_strip(const Factors& factors, const Block& block, i64 row, i64 column, i64 columns,
                    Sink& sink) {
  // A last single vector would keep too few sums in flight, so it shares out with those before it.
  const auto is_wanted = [&] {
    const i64 left = ceil_div(columns - column, kLanes<T>);
    return left >= Vectors && (Vectors < 4 || left != Vectors + 1);
  };
  for (; is_wanted(); column += Vectors * kLanes<T>) {
    sink.template approach<Vectors>(row, column);
    for (int index = 0, first = 0; index < block.segment_count; ++index) {
      const Segment& segment = block.segments[index];
      Vector<T> sums[kProductRows][Vectors];
      factors.multiply(sums, row, column, first, segment.depth);
      sink.take(sums, row, column, segment, index);
      first += segment.depth;
    }
  }
  if constexpr (Vectors > 1) {
    if (column < columns)
      multiply_strip<Vectors - 1, T>(factors, block, row, column, columns, sink);
  }
}

template <class T, class Factors, class Sink>
bool multiply_block(const Factors& factors, const Block& block, i64 rows, i64 columns, Sink& sink) {
  for (i64 row = 0; row < rows; row += kProductRows) {
    multiply_strip<kProductVectors, T>(factors, block, row, sink.first_column(row), columns, sink);
  }
  return sink.end_block(block);
}

GRADVAR_INLINE bool is_mirrored(const Product& job, const Tile& tile) {
  return job.symmetric && tile.rows == job.target.band.rows && tile.columns == tile.rows;
}

// The left factor is multiplied by `factor`. The scratch has packed_scratch() elements.
template <bool Turned, class T, class Sink>
void packed_blocks(const Product& job, const Tile& tile, Walk walk, double factor, T* scratch,
                   Sink& sink) {
  const bool mirrored = is_mirrored(job, tile);
  const Range rows{tile.first_row, tile.rows}, columns{tile.first_feature, tile.columns};
  const i64 left_stride = padded_stride<T>(round_up(tile.rows, kProductRows));
  const i64 right_stride = mirrored ? left_stride : padded_stride<T>(tile.columns);
  Ahead ahead(reinterpret_cast<u64*>(scratch));
  T* const left = scratch + kAheadScratch;
  T* const right = mirrored ? left : left + (kBlockDepth + kSlack) * left_stride;
  if (Turned)
    clear(left + tile.rows * kTurnedStride,
          (round_up(tile.rows, kProductRows) - tile.rows) * kTurnedStride);
  for (i64 k = 0; !Turned && k < kBlockDepth && tile.rows % kProductRows; ++k) {
    clear(left + k * left_stride + tile.rows / kProductRows * kProductRows, kProductRows);
  }

  Block blocks[2];
  for (bool more = walk.next(blocks[0], kBlockDepth, Sink::kBySample), at = 0; more; at = !at) {
    const Block &block = blocks[at], &later = blocks[!at];
    for (int i = 0, depth = 0; i < block.stretch_count; ++i) {
      const Stretch& stretch = block.stretches[i];
      if (!stretch.positions.count) continue;
      const auto weight = static_cast<T>(factor * stretch.weight);
      if constexpr (Turned) {
        pack(transposed(job.left), {stretch.piece, rows, 1}, stretch.positions, weight,
             left + depth, kTurnedStride);
      } else {
        pack(job.left, stretch, rows, weight, left + depth * left_stride, left_stride);
      }
      if (!mirrored)
        pack(job.right, stretch, columns, T{1}, right + depth * right_stride, right_stride);
      depth += stretch.positions.count;
    }
    more = walk.next(blocks[!at], kBlockDepth, Sink::kBySample);
    ahead.restart();
    for (int i = 0; more && i < later.stretch_count; ++i) {
      ahead.add(job.left, later.stretches[i], rows);
      if (!mirrored) ahead.add(job.right, later.stretches[i], columns);
    }
    ahead.close();
    const PackedFactors<T, Turned> factors{left, right, left_stride, right_stride, ahead};
    more &= multiply_block<T>(factors, block, tile.rows, tile.columns, sink);
  }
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

// The same for a convolution, a box at a time. The sink's rows are the tile's columns. The scratch
// has window_scratch() elements.
template <class T, class Sink>
void window_blocks(const Product& job, const Tile& tile, const Boxes& boxes, Walk walk,
                   double factor, T* scratch, Sink& sink) {
  const Axes &kernel = job.right.features, &outputs = job.right.positions;
  const i64 stride = round_up(tile.rows, kLanes<T>), volume = input_volume(boxes);
  T* const deltas = scratch;
  T* const image = scratch + (kConvDepth + kSlack) * kConvRows;

  const i64 first_channel = tile.first_feature / boxes.taps;
  const Range channels{first_channel,
                       ceil_div(tile.first_feature + tile.columns, boxes.taps) - first_channel};
  int taps[kConvColumns + kProductRows], positions[kConvDepth];
  for (i64 c = 0; c < tile.columns; ++c) {
    const Place place = place_of(job.right, kernel, tile.first_feature + c);
    const i64 channel = (tile.first_feature + c) / boxes.taps - first_channel;
    taps[c] = static_cast<int>(
        channel * volume + staged_offset(boxes, {1, 1, 1}, place.at[0], place.at[1], place.at[2]));
  }
  clear(image + channels.count * volume, volume);  // a channel of zeros, for taps past the edge
  for (int r = 0; r < kProductRows; ++r)
    taps[tile.columns + r] = static_cast<int>(channels.count * volume);
  // A box that is cut short is a prefix of a whole one, because only its outermost axis is cut.
  for (i64 z = 0, k = 0; z < boxes.output[2]; ++z) {
    for (i64 y = 0; y < boxes.output[1]; ++y) {
      for (i64 x = 0; x < boxes.output[0]; ++x) {
        positions[k++] = static_cast<int>(staged_offset(boxes, outputs.step, x, y, z));
      }
    }
  }

  const WindowFactors<T> factors{image, deltas, taps, positions, stride};
  Block block;
  do {
    const i64 first = walk.position();
    const i64 corner[3] = {first % outputs.size[0], first / outputs.size[0] % outputs.size[1],
                           first / outputs.size[0] / outputs.size[1]};
    i64 depth = 1;
    for (int axis = 0; axis < 3; ++axis) {
      depth *= lesser(boxes.output[axis], outputs.size[axis] - corner[axis]);
    }
    if (!walk.next(block, depth, Sink::kBySample, true)) return;
    if (const Stretch& stretch = block.stretches[0]; block.depth) {
      stage_box(job.right, stretch.piece, channels, corner, boxes, image);
      pack(job.left, stretch, {tile.first_row, tile.rows}, static_cast<T>(factor * stretch.weight),
           deltas, stride);
    }
  } while (multiply_block<T>(factors, block, tile.columns, tile.rows, sink));
}

// to[r][c] = from[c][r] for a convolution's tile, in whole squares of vectors.
template <class T>
void turn_tile(const Tile& tile, const T* from, i64 from_stride, T* to, i64 to_stride) {
  for (i64 row = 0; row < tile.rows; row += kLanes<T>) {
    for (i64 column = 0; column < tile.columns; column += kLanes<T>) {
      transpose_square(from + column * from_stride + row, from_stride,
                       to + row * to_stride + column, to_stride);
    }
  }
}

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
