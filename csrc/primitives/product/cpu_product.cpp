// Gradients of dense layers and convolutions: sums of outer products.
#include "primitives/product/cpu_blocks.h"

namespace gradvar::GRADVAR_ISA {
namespace {

template <class T>
GRADVAR_INLINE void put(T* to, Vector<T> values, i64 count, bool accumulate) {
  if (count >= kLanes<T>) return store(to, accumulate ? values + load(to) : values);
  T lanes[kLanes<T>];
  store(lanes, values);
  for (i64 i = 0; i < count; ++i) to[i] = accumulate ? to[i] + lanes[i] : lanes[i];
}

// The sink that writes a matrix.
template <class T>
struct Writer {
  static constexpr bool kBySample = false;
  T* corner;
  i64 stride, rows, columns;
  bool accumulate;
  bool upper;  // vectors wholly below the diagonal are left out

  i64 first_column(i64 row) const { return upper ? row / kLanes<T> * kLanes<T> : 0; }

  template <int Vectors>
  GRADVAR_MEMBER void approach(i64 row, i64 column) const {
    prefetch_tile<Vectors>(corner + row * stride + column, stride);
  }

  template <int Vectors>
  GRADVAR_MEMBER void take(const Vector<T> (&sums)[kProductRows][Vectors], i64 row, i64 column,
                           const Segment& segment, int) const {
    T* const out = corner + row * stride + column;
    const i64 step = stride;
    const bool adds = accumulate || !segment.starts;
    if (rows - row >= kProductRows && columns - column >= Vectors * kLanes<T>) {
      return for_tile<Vectors>(
          [&](int r, int v) { put(out + r * step + v * kLanes<T>, sums[r][v], kLanes<T>, adds); });
    }
    for (i64 r = 0; r < lesser<i64>(kProductRows, rows - row); ++r) {
      for (int v = 0; v < Vectors; ++v) {
        put(out + r * step + v * kLanes<T>, sums[r][v], columns - column - v * kLanes<T>, adds);
      }
    }
  }

  bool end_block(const Block&) const { return true; }
};

Walk walk_of(const Product& job, const Tile& tile) {
  return {job, tile.output, job.target.samples, job.target.outputs, 1};
}

// An output's samples of one position each, as the positions of one. Those are copied in one go.
Product as_one_sample(Product job, i64 output) {
  const auto join = [&](View& view) {
    view = from_sample(view, output);
    view.positions =
        one_axis(samples_of(job.target, output), job.target.outputs * view.sample_stride);
  };
  join(job.left), join(job.right);
  return job;
}

// A product of depth 1 is all stores, which are quickest in the order of their addresses.
template <class T>
void outer_tile(const Product& job, const Tile& tile, T* scratch) {
  T *const left = scratch, *const right = scratch + round_up(tile.rows, kSlack);
  const Stretch stretch{tile.output, {0, 1}, 1};
  const auto weight = static_cast<T>(job.factor * weight_of(job.target, tile.output));
  pack(job.left, stretch, {tile.first_row, tile.rows}, weight, left, 0);
  pack(job.right, stretch, {tile.first_feature, tile.columns}, T{1}, right, 0);
  const i64 columns = tile.columns;
  for (i64 r = 0; r < tile.rows; ++r) {
    const T factor = left[r];
    T* out = corner_of<T>(job.target, tile) + r * job.target.band.columns;
    for (i64 c = 0; c < columns; ++c) out[c] = factor * right[c];
  }
}

}  // namespace

template <class T>
void product_tile(const Product& job, const Tile& tile, T* scratch) {
  const Target& target = job.target;
  if (is_outer(job) && !target.accumulate) return outer_tile(job, tile, scratch);
  T* const out = corner_of<T>(target, tile);
  const bool mirrored = is_mirrored(job, tile);
  Writer<T> writer{out, target.band.columns, tile.rows, tile.columns, target.accumulate, mirrored};
  const bool is_flat = job.left.positions.length == 1 && !is_ragged(job.pieces) &&
                       !target.weights && !job.right.windowed && !job.left.windowed;
  const Product own = is_flat ? as_one_sample(job, tile.output) : job;
  const Walk walk = is_flat ? Walk(own, 0, 1, 1, 1) : walk_of(own, tile);
  if (!mirrored && !own.left.windowed && !runs_along_features(own.left) &&
      is_contiguous(own.left, own.left.positions)) {
    packed_blocks<true>(own, tile, walk, job.factor, scratch, writer);
  } else {
    packed_blocks<false>(own, tile, walk, job.factor, scratch, writer);
  }
  for (i64 r = kLanes<T>; mirrored && r < tile.rows; ++r) {
    for (i64 c = 0; c < r / kLanes<T> * kLanes<T>; ++c)
      out[r * tile.rows + c] = out[c * tile.rows + r];
  }
}

template <class T>
void convolution_tile(const Product& job, const Tile& tile, const Boxes& boxes, T* scratch) {
  const Target& target = job.target;
  const i64 stride = round_up(tile.rows, kLanes<T>), width = round_up(tile.columns, kLanes<T>);
  T *const sums = scratch, *const turned = scratch + kConvTile;
  Writer<T> writer{sums, stride, round_up(tile.columns, kProductRows), stride, false, false};
  window_blocks(job, tile, boxes, walk_of(job, tile), job.factor, turned + kConvTile, writer);
  turn_tile(tile, sums, stride, turned, width);
  T* corner = corner_of<T>(target, tile);
  for (i64 r = 0; r < tile.rows; ++r) {
    for (i64 c = 0; c < tile.columns; c += kLanes<T>) {
      put(corner + r * target.band.columns + c, load(turned + r * width + c), tile.columns - c,
          target.accumulate);
    }
  }
}

template void product_tile(const Product&, const Tile&, float*);
template void product_tile(const Product&, const Tile&, double*);
template void convolution_tile(const Product&, const Tile&, const Boxes&, float*);
template void convolution_tile(const Product&, const Tile&, const Boxes&, double*);

}  // namespace gradvar::GRADVAR_ISA
