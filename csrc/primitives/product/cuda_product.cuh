// Gradients that are matrix products of their factors.
#pragma once

#include "primitives/product/cuda_fma.cuh"
#include "primitives/product/cuda_tensor.cuh"

namespace gradvar::product {

// A block takes a tile of a plane. Of a symmetric product, those below the diagonal are made, and
// stored twice.
template <class Engine>
GRADVAR_DEVICE void product(const ProductParameters& parameters) {
  using T = typename Engine::Value;
  auto& shared = GRADVAR_SHARED(typename Engine::Shared);
  const Product& job = parameters.job;
  const Target& target = job.target;
  const i64 stride = target.band.columns;
  Tile tile = tile_at(job, parameters.tiling, blockIdx.x / job.planes);
  const bool is_mirrored = job.symmetric && tile.first_column > tile.first_row;
  if (uniform(!holds(target.condition) || tile.rows <= 0 || is_mirrored)) return;
  const i64 plane = blockIdx.x % job.planes;
  const Stretch stretch{target, tile.output, plane * parameters.plane_depth,
                        parameters.plane_depth};
  tile.output += plane * target.outputs;
  start_tile(shared, tile);
  const auto sums = Engine::multiply(shared, job, parameters.reading, stretch, job.factor);

  T* corner = corner_of<T>(target, shared.tile);
  store_tile<Engine>(shared.tile, sums, corner, stride, target.accumulate);
  const i64 below = shared.tile.first_row - shared.tile.first_column;
  if (!job.symmetric || below == 0) return;
  T* mirror = corner - below * (stride - 1);
  for_own_entries<Engine>(shared.tile, [&](int i, int row, int column) {
    put(mirror + column * stride + row, sums.at[i], target.accumulate);
  });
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
