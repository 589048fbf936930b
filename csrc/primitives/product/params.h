// Forming gradients from their factors: the parameters of the three kernels that do it.
#pragma once

#include "core/view.h"

namespace gradvar::product {

// A part of a parameter, seen as a matrix.
struct Band {
  i64 first_row, rows, columns;
};

// Output b is the weighted sum of the samples b, b + outputs, b + 2 outputs, ... So there are N
// outputs for per-sample gradients, one for their sum, and a few for sums of groups.
struct Target {
  i64 samples, outputs;
  const double* weights;  // [sample], or null
  Band band;
  void* data;  // [output][row][column], float32 or float64 as the kernel is
  bool accumulate;
  Condition condition;
};

GRADVAR_INLINE i64 width_of(const Target& target) { return target.band.rows * target.band.columns; }

GRADVAR_INLINE i64 samples_of(const Target& target, i64 output) {
  return ceil_div(target.samples - output, target.outputs);
}

GRADVAR_INLINE double weight_of(const Target& target, i64 sample) {
  return target.weights ? target.weights[sample] : 1;
}

// Which indices of a view's first axis, its pieces, belong to each sample. For ragged samples they
// are sorted into slots by their owners. Otherwise both pointers are null, and sample n is piece n.
struct Pieces {
  const u64* keys = nullptr;    // [slot]: sample << 32 | piece
  const i64* starts = nullptr;  // [sample + 1]: its first slot
  i64 ragged_count = -1;        // for the host, whose sizing pass has no pointers
  double per_sample = 1;        // on average
};

// Marks a key whose owner is out of range. A GPU cannot refuse it, so it spoils sample 0.
constexpr u64 kStray = 1ULL << 31;

GRADVAR_INLINE bool is_ragged(const Pieces& pieces) { return pieces.ragged_count >= 0; }

GRADVAR_INLINE i64 first_slot(const Pieces& pieces, i64 sample) {
  return pieces.starts ? pieces.starts[sample] : sample;
}

GRADVAR_INLINE i64 piece_at(const Pieces& pieces, i64 slot) {
  return pieces.keys ? static_cast<i64>(pieces.keys[slot] % kStray) : slot;
}

GRADVAR_INLINE double weight_at(const Pieces& pieces, i64 slot) {
  return pieces.keys && pieces.keys[slot] & kStray ? not_a_number() : 1;
}

// A sample's positions, over all its pieces of `length` each.
GRADVAR_INLINE i64 depth_of(const Pieces& pieces, i64 sample, i64 length) {
  return (first_slot(pieces, sample + 1) - first_slot(pieces, sample)) * length;
}

GRADVAR_INLINE i64 pieces_of(const Pieces& pieces, const Target& target, i64 output) {
  if (!pieces.starts) return samples_of(target, output);
  i64 count = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (i64 sample = output; sample < target.samples; sample += target.outputs) {
    count += depth_of(pieces, sample, 1);
  }
  return count;
}

// body(piece, weight), for all that adds to one output.
template <class Body>
GRADVAR_INLINE void for_pieces(const Pieces& pieces, const Target& target, i64 output, Body body) {
  for (i64 sample = output; sample < target.samples; sample += target.outputs) {
    for (i64 slot = first_slot(pieces, sample); slot < first_slot(pieces, sample + 1); ++slot) {
      body(piece_at(pieces, slot), weight_of(target, sample) * weight_at(pieces, slot));
    }
  }
}

// A place in one output's sum: `position` counts on from the start of `sample`, over its pieces and
// past its end into the output's later samples.
struct Cursor {
  i64 sample, position;
};

// Moves to the sample that holds the position. False past the output's last.
GRADVAR_INLINE bool settle(Cursor& at, const Pieces& pieces, const Target& target, i64 length) {
  if (!pieces.starts && at.position >= length) {
    at = {at.sample + at.position / length * target.outputs, at.position % length};
  }
  for (; pieces.starts && at.sample < target.samples; at.sample += target.outputs) {
    const i64 depth = depth_of(pieces, at.sample, length);
    if (at.position < depth) break;
    at.position -= depth;
  }
  return at.sample < target.samples;
}

// Where a settled cursor lies in the views, and what that piece is multiplied by.
struct Spot {
  i64 piece, position;
  double weight;
};

GRADVAR_INLINE Spot spot_of(Cursor at, const Pieces& pieces, const Target& target, i64 length) {
  const double weight = weight_of(target, at.sample);
  if (!pieces.starts) return {at.sample, at.position, weight};
  const i64 slot = pieces.starts[at.sample] + at.position / length;
  return {piece_at(pieces, slot), at.position % length, weight * weight_at(pieces, slot)};
}

// gradient[r][c] = factor * the sum over positions of left[r] * right[r / group_rows * columns +
// c].
struct Product {
  View left, right;
  double factor;
  i64 group_rows;
  Target target;
  bool symmetric = false;  // left is right, with no factor or weights, so half is enough
  Pieces pieces = {};
  bool allows_tf32 = false;
  // CUDA, without weights: the depth is cut into this many stretches, and the target gets the
  // outputs of each in turn.
  int planes = 1;
};

// Whether each output is a single outer product.
GRADVAR_INLINE bool is_outer(const Product& job) {
  return job.left.positions.length == 1 && job.target.outputs == job.target.samples &&
         !job.left.windowed && !is_ragged(job.pieces);
}

// gradient[c] = factor * the sum over positions of left[c] * right[c]; a null right is all ones.
struct Elementwise {
  View left, right;
  double factor;
  Target target;
  int parts;  // CUDA: the threads that share one sum
  Pieces pieces = {};
};

// A sum of one summand along one axis, which is how a `Moments` hands out its arrays.
GRADVAR_INLINE bool is_scaled_copy(const Elementwise& job) {
  return job.target.samples == 1 && job.left.positions.length == 1 &&
         job.left.features.count == 1 && !job.right.data && !job.target.weights &&
         !job.target.accumulate && !is_ragged(job.pieces);
}

// gradient[r] = factor * the sum of `rows` over the positions whose index is r.
struct Lookup {
  View indices, rows;
  double factor;
  i64 row_count, skipped_row;
  Pieces pieces;
};

GRADVAR_INLINE bool in_range(const Lookup& lookup, i64 index) {
  return index >= 0 && index < lookup.row_count;
}

struct Scatter {
  Lookup lookup;
  Target target;
  int parts;  // the rows are dealt out to this many workers, so that none needs an atomic
};

// A product's outputs, cut into tiles that stay within one group of rows.
struct Tiling {
  i64 rows, columns;  // of a tile
  i64 first_group, groups, row_tiles, column_tiles;
};

struct Tile {
  i64 output, first_row, rows, first_column, columns;
  i64 first_feature;  // of the right factor
};

GRADVAR_INLINE Tiling tiling_of(const Product& job, i64 rows, i64 columns) {
  const Band& band = job.target.band;
  const i64 first = band.first_row / job.group_rows;
  return {rows,
          columns,
          first,
          ceil_div(band.first_row + band.rows, job.group_rows) - first,
          ceil_div(lesser(band.rows, job.group_rows), rows),
          ceil_div(band.columns, columns)};
}

GRADVAR_INLINE i64 tile_count(const Product& job, const Tiling& tiling) {
  return job.target.outputs * tiling.groups * tiling.row_tiles * tiling.column_tiles;
}

// A tile of a group that the band cuts short may have no rows.
GRADVAR_INLINE Tile tile_at(const Product& job, const Tiling& tiling, i64 index) {
  const Band& band = job.target.band;
  const i64 column = index % tiling.column_tiles * tiling.columns;
  index /= tiling.column_tiles;
  const i64 row_tile = index % tiling.row_tiles;
  index /= tiling.row_tiles;
  const i64 group = tiling.first_group + index % tiling.groups;
  const i64 row = greater(band.first_row, group * job.group_rows) + row_tile * tiling.rows;
  const i64 end = lesser(band.first_row + band.rows, (group + 1) * job.group_rows);
  return {index / tiling.groups,
          row,
          lesser(tiling.rows, end - row),
          column,
          lesser(tiling.columns, band.columns - column),
          group * band.columns + column};
}

template <class T>
GRADVAR_INLINE T* corner_of(const Target& target, const Tile& tile) {
  const Band& band = target.band;
  return static_cast<T*>(target.data) + tile.first_column +
         (tile.output * band.rows + tile.first_row - band.first_row) * band.columns;
}

}  // namespace gradvar::product
