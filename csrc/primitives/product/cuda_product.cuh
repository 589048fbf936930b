// Gradients that are matrix products of their factors.
#pragma once

#include "cuda/loads.cuh"
#include "primitives/product/params.h"

namespace gradvar::product {

template <class T>
GRADVAR_DEVICE void put(T* to, T value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

// Writes the first `count` values, as one 16-byte store where it can.
template <class T>
GRADVAR_DEVICE void put_packet(T* to, Packet<T> values, i64 count, bool accumulate) {
  constexpr int kSize = Packet<T>::kSize;
  if (count >= kSize && reinterpret_cast<u64>(to) % 16 == 0) {
    if (accumulate) {
      T earlier[kSize];
      load_packets(earlier, to);
#pragma unroll
      for (int i = 0; i < kSize; ++i) values.at[i] += earlier[i];
    }
    return store_packet(to, values);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < count) put(to + i, values.at[i], accumulate);
  }
}

// The next kLocated summands of a tile's sum. Finding one takes divisions, so all threads join in.
template <class T, int Side>
GRADVAR_DEVICE void locate_positions(ProductShared<T, Side>& shared, const Product& job,
                                     const Target& target, double factor) {
  static_assert(kThreads == 2 * kLocated);
  const int side = threadIdx.x / kLocated, k = threadIdx.x % kLocated;
  const View& view = side ? job.right : job.left;
  const i64 length = job.left.positions.length;
  Cursor at = shared.cursors[threadIdx.x];
  if (!settle(at, job.pieces, target, length)) return;
  shared.cursors[threadIdx.x] = {at.sample, at.position + kLocated};
  const Spot spot = spot_of(at, job.pieces, target, length);
  Place place = place_of(view, view.positions, spot.position);
  place.offset += spot.piece * view.sample_stride;
  shared.positions[side][k] = place;
  if (side == 0) shared.weights[k] = static_cast<T>(factor * spot.weight);
}

// A thread loads runs of `Size` elements, all before it stores one. Runs and adjacent threads take
// the direction that is adjacent in memory. A convolution's patches are read in place, so no im2col
// buffer exists.
template <class In, int Size, bool AlongFeatures, bool Windowed, class T, int Side>
GRADVAR_DEVICE void load_runs(ProductShared<T, Side>& shared, const View& view, int side, int first,
                              int depth, int features) {
  constexpr int kRunsPerLine = (AlongFeatures ? Side : kSlab) / Size;
  constexpr int kLines = kThreads / kRunsPerLine, kRuns = kSlab * Side / (kThreads * Size);
  const int along = threadIdx.x % kRunsPerLine * Size, line = threadIdx.x / kRunsPerLine;
  const Place *positions = shared.positions[side] + first, *columns = shared.features[side];
  const Place own = (AlongFeatures ? columns : positions)[along];
  const int lines = along >= (AlongFeatures ? features : depth) ? 0
                    : AlongFeatures                             ? depth
                                                                : features;
  const char* base = view.data + (own.offset - view.origin);
  Run<In, Size> loaded[kRuns];
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    const Place& other = (AlongFeatures ? positions : columns)[line + j * kLines];
    bool inside = line + j * kLines < lines;
    if (Windowed && inside) {
#pragma unroll
      for (int axis = 0; axis < 3; ++axis)
        inside &= within(view, axis, own.at[axis] + other.at[axis]);
    }
    loaded[j] = run_at<In, Size>(base + other.offset, inside);
  }
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    Run<T, Size> values;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const int k = AlongFeatures ? line + j * kLines : along + i;
      values.values[i] = static_cast<T>(loaded[j][i]) * (side ? 1 : shared.weights[first + k]);
      if (!AlongFeatures) shared.slabs[side][k][line + j * kLines] = values.values[i];
    }
    if (AlongFeatures) {
      *reinterpret_cast<Run<T, Size>*>(&shared.slabs[side][line + j * kLines][along]) = values;
    }
  }
}

template <class T, int Side>
GRADVAR_DEVICE void load_slab(ProductShared<T, Side>& shared, const Product& job, Loading loading,
                              int side, int first, int depth) {
  constexpr int kRun = Packet<T>::kSize;
  const View& view = side ? job.right : job.left;
  const int features = static_cast<int>(side ? shared.tile.columns : shared.tile.rows);
  with_storage(view.dtype, [&](auto type) {
    using In = decltype(type);
    if (loading == Loading::kRunsOfFeatures) {
      load_runs<In, kRun, true, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kRunsOfPositions) {
      load_runs<In, kRun, false, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kFeatures) {
      load_runs<In, 1, true, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kPositions) {
      load_runs<In, 1, false, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kWindowFeatures) {
      load_runs<In, 1, true, true>(shared, view, side, first, depth, features);
    } else {
      load_runs<In, 1, false, true>(shared, view, side, first, depth, features);
    }
  });
}

// A thread's entries of a tile: runs of 16 bytes in each direction, which lie 16 runs apart.
template <class T, int Side>
struct Entries {
  static constexpr int kRun = Packet<T>::kSize, kCount = Side / 16;
  T at[kCount][kCount];

  GRADVAR_DEVICE int row(int r) { return (r / kRun * 16 + threadIdx.x / 16) * kRun + r % kRun; }
  GRADVAR_DEVICE int column(int c) { return (c / kRun * 16 + threadIdx.x % 16) * kRun + c % kRun; }
};

template <class T, int Side>
GRADVAR_DEVICE void start_tile(ProductShared<T, Side>& shared, const Product& job,
                               const Tile& tile) {
  const int thread = threadIdx.x;
  if (thread == 0) shared.tile = tile;
  if (thread < Side) {
    shared.features[0][thread] = place_of(job.left, job.left.features, tile.first_row + thread);
    shared.features[1][thread] =
        place_of(job.right, job.right.features, tile.first_feature + thread);
  }
}

// The tile of one output of `target`, times `factor`. It is zero past the tile's edges, unless a
// factor is not finite. The block must have met at a barrier since the last call.
template <class T, int Side>
GRADVAR_DEVICE Entries<T, Side> multiply(ProductShared<T, Side>& shared, const Product& job,
                                         const Loading (&loadings)[2], const Target& target,
                                         i64 output, double factor) {
  using Own = Entries<T, Side>;
  constexpr int kRun = Own::kRun, kCount = Own::kCount;
  if (threadIdx.x == 0) {
    shared.depth = pieces_of(job.pieces, target, output) * job.left.positions.length;
  }
  shared.cursors[threadIdx.x] = {output, threadIdx.x % kLocated};
  __syncthreads();  // the tile and the depth are written

  Own sums = {};
  for (i64 start = 0; start < shared.depth; start += kSlab) {
    const int first = static_cast<int>(start) & (kLocated - 1);
    if (first == 0) locate_positions(shared, job, target, factor);
    __syncthreads();  // the places are written, and the previous slabs are used up
    const int slab = static_cast<int>(lesser<i64>(kSlab, shared.depth - start));
#pragma unroll 1
    for (int side = 0; side < 2; ++side) load_slab(shared, job, loadings[side], side, first, slab);
    __syncthreads();  // the slabs are loaded
#pragma unroll 4
    for (int k = 0; k < slab; ++k) {
      T left[kCount / kRun][kRun], right[kCount / kRun][kRun];
#pragma unroll
      for (int run = 0; run < kCount / kRun; ++run) {
        load_packets(left[run], &shared.slabs[0][k][Own::row(run * kRun)]);
        load_packets(right[run], &shared.slabs[1][k][Own::column(run * kRun)]);
      }
#pragma unroll
      for (int i = 0; i < kCount * kCount; ++i) {
        const int r = i / kCount, c = i % kCount;
        sums.at[r][c] += left[r / kRun][r % kRun] * right[c / kRun][c % kRun];
      }
    }
  }
  return sums;
}

template <class T>
GRADVAR_DEVICE void product(const ProductParameters& parameters) {
  using Own = Entries<T, kSide<T>>;
  constexpr int kRun = Own::kRun;
  auto& shared = GRADVAR_SHARED(ProductShared<T>);
  const Product& job = parameters.job;
  const Target& target = job.target;
  const Tile tile = tile_at(job, parameters.tiling, blockIdx.x);
  if (!holds(target.condition) || tile.rows <= 0) return;
  start_tile(shared, job, tile);
  const Own sums = multiply(shared, job, parameters.loadings, target, tile.output, job.factor);

  T* corner = corner_of<T>(target, shared.tile);
#pragma unroll
  for (int i = 0; i < 4 * kRun; ++i) {
    const int r = i / 2, half = i % 2;
    const int row = Own::row(r), column = Own::column(half * kRun);
    Packet<T> values;
#pragma unroll
    for (int c = 0; c < kRun; ++c) values.at[c] = sums.at[r][half * kRun + c];
    if (row < shared.tile.rows && column < shared.tile.columns) {
      put_packet(corner + row * target.band.columns + column, values, shared.tile.columns - column,
                 target.accumulate);
    }
  }
}

// A product of depth 1 is all stores. A warp writes 512 adjacent bytes of a row, and keeps its part
// of the right factor in registers as it goes down the tile.
template <class T>
GRADVAR_DEVICE void outer(const ProductParameters& parameters) {
  constexpr int kRun = Packet<T>::kSize, kWarps = kThreads / kWarp;
  auto& shared = GRADVAR_SHARED(OuterShared<T>);
  const Product& job = parameters.job;
  const Target& target = job.target;
  const Tile tile = tile_at(job, parameters.tiling, blockIdx.x);
  if (!holds(target.condition)) return;
  const int side = threadIdx.x / kSide<T>, feature = threadIdx.x % kSide<T>;
  if (side < 2 && feature < (side ? tile.columns : tile.rows)) {
    const View& view = side ? job.right : job.left;
    const Place place =
        place_of(view, view.features, (side ? tile.first_feature : tile.first_row) + feature);
    const T weight = side ? 1 : static_cast<T>(job.factor * weight_of(target, tile.output));
    shared.factors[side][feature] =
        weight * element<T>(view, {tile.output * view.sample_stride, {}}, place);
  }
  __syncthreads();  // the factors are loaded
  const int column = threadIdx.x % kWarp * kRun, rows = static_cast<int>(tile.rows);
  if (column >= tile.columns) return;
  T right[kRun];
  load_packets(right, &shared.factors[1][column]);
  const auto for_own_rows = [&](auto store) {
    T* to = corner_of<T>(target, tile) + threadIdx.x / kWarp * target.band.columns + column;
#pragma unroll 4
    for (int row = threadIdx.x / kWarp; row < rows;
         row += kWarps, to += kWarps * target.band.columns) {
      Packet<T> values;
#pragma unroll
      for (int c = 0; c < kRun; ++c) values.at[c] = shared.factors[0][row] * right[c];
      store(to, values);
    }
  };
  if (!target.accumulate && target.band.columns % kRun == 0 &&
      reinterpret_cast<u64>(target.data) % 16 == 0) {
    for_own_rows([](T* to, const Packet<T>& values) { store_packet(to, values); });
  } else {
    for_own_rows([&](T* to, const Packet<T>& values) {
      put_packet(to, values, tile.columns - column, target.accumulate);
    });
  }
}

}  // namespace gradvar::product
