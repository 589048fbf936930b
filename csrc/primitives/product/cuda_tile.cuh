// What the two engines that multiply a tile have in common. An engine has:
//
//   Value, Shared, kSide       the type of its sums, its shared memory, and the tile's size
//   prepare(shared)            once for a block
//   multiply(...)              this thread's Entries of the tile; see FmaEngine
//   row, column(shared, i)     where entry i lies in the tile
#pragma once

#include "cuda/loads.cuh"
#include "primitives/product/params.h"

namespace gradvar::product {

template <class T, int Side>
struct Entries {
  static constexpr int kCount = Side * Side / kThreads;
  T at[kCount];
};

template <class Engine>
using EntriesOf = Entries<typename Engine::Value, Engine::kSide>;

// The summands of one output of `target`: at most `count`, from a multiple of kLocated on.
struct Stretch {
  const Target& target;
  i64 output;
  i64 first = 0, count = 1LL << 62;
};

constexpr i64 kAbsent = -(1LL << 62);  // the offset of a position that only fills a slab up

template <class T, int Side>
GRADVAR_DEVICE void start_tile(Located<T, Side>& shared, const Product& job, const Tile& tile) {
  const int thread = threadIdx.x;
  if (thread == 0) shared.tile = tile;
  if (thread < Side) {
    shared.features[0][thread] = place_of(job.left, job.left.features, tile.first_row + thread);
    shared.features[1][thread] =
        place_of(job.right, job.right.features, tile.first_feature + thread);
  }
}

// Each piece counts as `length` positions, which is at least what it has.
template <class T, int Side>
GRADVAR_DEVICE void start_stretch(Located<T, Side>& shared, const Product& job,
                                  const Stretch& stretch, i64 length) {
  if (threadIdx.x == 0) {
    const i64 whole = pieces_of(job.pieces, stretch.target, stretch.output) * length;
    shared.depth = lesser(whole - stretch.first, stretch.count);
  }
  shared.cursors[threadIdx.x] = {stretch.output, stretch.first};
  __syncthreads();  // the tile and the depth are written
}

// The next kLocated summands of a tile's sum. Finding one takes divisions, so all threads join in.
// Returns the weight of this thread's piece.
template <class T, int Side>
GRADVAR_DEVICE double locate_positions(Located<T, Side>& shared, const Product& job,
                                       const Target& target, i64 length, double factor) {
  static_assert(kThreads == 2 * kLocated);
  const int side = threadIdx.x / kLocated, k = threadIdx.x % kLocated;
  const View& view = side ? job.right : job.left;
  Cursor at = shared.cursors[threadIdx.x];
  at.position += k;
  shared.positions[side][k].offset = kAbsent;
  if (!settle(at, job.pieces, target, length)) return 1;
  shared.cursors[threadIdx.x] = {at.sample, at.position + (kLocated - k)};
  const Spot spot = spot_of(at, job.pieces, target, length);
  if (spot.position >= view.positions.length) return 1;
  Place place = place_of(view, view.positions, spot.position);
  place.offset += spot.piece * view.sample_stride;
  shared.positions[side][k] = place;
  if (side == 0) shared.weights[k] = static_cast<T>(factor * spot.weight);
  return spot.weight;
}

GRADVAR_DEVICE bool is_within_input(const View& view, const Place& a, const Place& b) {
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) inside &= within(view, axis, a.at[axis] + b.at[axis]);
  return inside;
}

// body(i, row, column), for this thread's entries within the tile.
template <class Engine, class Body>
GRADVAR_DEVICE void for_own_entries(const typename Engine::Shared& shared, Body body) {
  const int rows = static_cast<int>(shared.tile.rows),
            columns = static_cast<int>(shared.tile.columns);
#pragma unroll
  for (int i = 0; i < EntriesOf<Engine>::kCount; ++i) {
    const int row = Engine::row(shared, i), column = Engine::column(shared, i);
    if (row < rows && column < columns) body(i, row, column);
  }
}

template <class T>
GRADVAR_DEVICE void put(T* to, T value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

}  // namespace gradvar::product
