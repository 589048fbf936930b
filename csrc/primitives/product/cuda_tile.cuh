// What the two engines that multiply a tile have in common. An engine has its Shape's members, and:
//
//   multiply(...)     this thread's Entries of the tile times a factor. They are zero past its
//                     edges, unless a factor is not finite. It starts and ends with a barrier, and
//                     in between the stages are its own
//   row, column       where a thread's entry i lies in the tile. Each kRun of them lie side by side
//   kStoredAtOnce     how many further entries it has registers for
//
// It multiplies slabs, which one of two loops brings to shared memory: cuda_strided.cuh or
// cuda_general.cuh. To those it describes a slab by a struct with its Shape's members, and:
//
//   Element, kDepth                  what a slab holds, and how many summands
//   offset(along_depth, line, i)     of element i of a line, in bytes
#pragma once

#include "cuda/loads.cuh"
#include "primitives/product/gpu_params.h"

namespace gradvar::product {

template <class Shape>
struct Entries {
  static constexpr int kCount = Shape::kSide * Shape::kSide / Shape::kThreads;
  typename Shape::Value at[kCount];
};

// The summands of one output of `target`: at most `count`, from a multiple of kLocated on.
struct Stretch {
  const Target& target;
  i64 output;
  i64 first = 0, count = 1LL << 62;
};

// The block must have met at a barrier since it last read the tile.
template <class Shared>
GRADVAR_DEVICE void start_tile(Shared& shared, const Tile& tile) {
  if (threadIdx.x == 0) shared.tile = tile;
  __syncthreads();  // the tile is written
}

template <class Engine>
GRADVAR_DEVICE typename Engine::Sums multiply_sample(typename Engine::Shared& shared,
                                                     const Product& job, const Reading& reading,
                                                     i64 sample, double factor) {
  const Target alone{sample + 1, 1, nullptr, {}, nullptr, false, nullptr};
  return Engine::multiply(shared, job, reading, {alone, sample}, factor);
}

// body(i, row, column), for this thread's entries within the tile.
template <class Engine, class Body>
GRADVAR_DEVICE void for_own_entries(const Tile& tile, Body body) {
  const unsigned thread = own_thread();
  const int rows = static_cast<int>(tile.rows), columns = static_cast<int>(tile.columns);
#pragma unroll
  for (int i = 0; i < Engine::Sums::kCount; ++i) {
    const int row = Engine::row(thread, i), column = Engine::column(thread, i);
    if (row < rows && column < columns) body(i, row, column);
  }
}

template <class T>
GRADVAR_DEVICE void put(T* to, T value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

// Some loads come first, or each would wait for the store before it.
template <class Engine, int Size, class T>
GRADVAR_DEVICE void store_runs(const Tile& tile, const typename Engine::Sums& sums, T* corner,
                               i64 stride, bool accumulate) {
  constexpr int kRuns = Engine::kStoredAtOnce / Size;
  const unsigned thread = own_thread();
  const int rows = static_cast<int>(tile.rows), columns = static_cast<int>(tile.columns);
  const auto is_inside = [&](int i) {
    return Engine::row(thread, i) < rows && Engine::column(thread, i) < columns;
  };
  const auto address = [&](int i) {
    return corner + Engine::row(thread, i) * stride + Engine::column(thread, i);
  };
#pragma unroll
  for (int first = 0; first < sums.kCount; first += kRuns * Size) {
    Run<T, Size> runs[kRuns];
#pragma unroll
    for (int j = 0, i = first; j < kRuns; ++j, i += Size) {
      runs[j] = run_at<T, Size>(reinterpret_cast<char*>(address(i)), accumulate && is_inside(i));
    }
#pragma unroll
    for (int j = 0, i = first; j < kRuns; ++j, i += Size) {
#pragma unroll
      for (int k = 0; k < Size; ++k) runs[j].values[k] += sums.at[i + k];
      if (!is_inside(i)) continue;
      if constexpr (Size == 1) {
        *address(i) = runs[j].values[0];
      } else {
        store_packet(address(i), runs[j]);
      }
    }
  }
}

// To a matrix whose rows lie `stride` apart.
template <class Engine, class T>
GRADVAR_DEVICE void store_tile(const Tile& tile, const typename Engine::Sums& sums, T* corner,
                               i64 stride, bool accumulate) {
  constexpr int kRun = Engine::kRun;
  const bool has_runs =
      (reinterpret_cast<u64>(corner) / sizeof(T) | stride | tile.columns) % kRun == 0;
  has_runs ? store_runs<Engine, kRun>(tile, sums, corner, stride, accumulate)
           : store_runs<Engine, 1>(tile, sums, corner, stride, accumulate);
}

}  // namespace gradvar::product
