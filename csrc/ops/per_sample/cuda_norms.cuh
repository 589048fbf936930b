// Squared norms of a product's gradients, which are squared as they are finished.
#pragma once

#include "ops/per_sample/cuda_lookups.cuh"
#include "primitives/product/cuda_product.cuh"

namespace gradvar::per_sample {

// A power of two brings the largest value to 1, so no square that counts leaves float32's range.
template <int Count>
GRADVAR_DEVICE double sum_of_squares(const float (&values)[Count]) {
  float largest = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) largest = fmaxf(largest, fabsf(values[i]));
  const unsigned exponent = greater(1u, lesser(bit_cast<unsigned>(largest) >> 23, 253u));
  const float shrink = bit_cast<float>((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < Count; ++i) squares += (shrink * values[i]) * (shrink * values[i]);
  const double unit = bit_cast<float>(exponent << 23);
  return unit * unit * squares;
}

template <int Count>
GRADVAR_DEVICE double sum_of_squares(const double (&values)[Count]) {
  double squares = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) squares += values[i] * values[i];
  return squares;
}

// Of this thread's entries. Loads overlap only where no branch parts them, which takes registers.
template <class Engine, bool Overlaps>
GRADVAR_DEVICE double scaled_squares(const typename Engine::Shared& shared,
                                     const product::EntriesOf<Engine>& gradient, Scale scale,
                                     i64 stride) {
  double squares = 0;
  if constexpr (Overlaps) {
    const int last_row = static_cast<int>(shared.tile.rows) - 1,
              last_column = static_cast<int>(shared.tile.columns) - 1;
    const Dtype dtype = sizeof(gradient.at[0]) == 4 ? Dtype::kFloat32 : scale.dtype;
#pragma unroll
    for (int i = 0; i < gradient.kCount; ++i) {
      // Entries past the edges are zero, so a neighbour's scale does for them.
      const i64 entry = lesser(Engine::row(shared, i), last_row) * stride +
                        lesser(Engine::column(shared, i), last_column);
      const double scaled = read_at(scale.data, entry, dtype) * gradient.at[i];
      squares += scaled * scaled;
    }
  } else {
    product::for_own_entries<Engine>(shared, [&](int i, int row, int column) {
      const double scaled = scale_at(scale, row * stride + column) * gradient.at[i];
      squares += scaled * scaled;
    });
  }
  return squares;
}

// Of the tile that has been started. A sample's gradient also goes to its slab's sum.
template <class Engine, bool IsLean, class Shared>
GRADVAR_DEVICE double tile_square(Shared& shared, const NormsParameters& job, i64 sample) {
  using T = typename Engine::Value;
  const product::Target alone{sample + 1, 1, nullptr, {}, nullptr, false, nullptr};
  auto gradient = Engine::multiply(shared.product, job.product, job.reading, {alone, sample}, 1);
  const product::Tile& tile = shared.product.tile;
  const product::Target& sums = job.product.target;
  if constexpr (!IsLean) {
    add_lookups<Engine>(gradient, shared, job.lookups, sample, 1 / job.product.factor);
  }
  if (sums.data) {
    Engine::store(shared.product, gradient, product::corner_of<T>(sums, tile), sums.band.columns,
                  sums.accumulate || sample > tile.output * job.slab_samples);
  }
  if (!job.scale.data) return block_sum(sum_of_squares(gradient.at), shared.scratch);
  const Scale scale =
      from_parameter(job.scale, tile.first_row * sums.band.columns + tile.first_column);
  return block_sum(
      scaled_squares<Engine, !IsLean>(shared.product, gradient, scale, sums.band.columns),
      shared.scratch);
}

// A block takes one part of the tiles through one slab of the samples. Only float64 has doubts, and
// so parts of several tiles. A lean kernel has no registers to spare, and takes no lookups.
template <class Engine, bool IsLean = false>
GRADVAR_DEVICE void product_norms(const NormsParameters& job) {
  using Shared = FusedShared<typename Engine::Shared, typename Engine::Value, Engine::kSide>;
  auto& shared = GRADVAR_SHARED(Shared);
  const int part = blockIdx.x % job.parts, slab = blockIdx.x / job.parts;
  const int first = slab * job.slab_samples;
  if (!is_wanted(job.doubts, first)) return;
  Engine::prepare(shared.product);
  for (int index = part; index < job.tiles; index += job.parts) {
    product::Tile tile = tile_at(job.product, job.tiling, index);
    tile.output = slab;
    start_tile(shared.product, job.product, tile);
    double* const norms = job.part_norms + static_cast<i64>(part) * job.samples;
    for (int sample = first; sample < lesser(first + job.slab_samples, job.samples); ++sample) {
      const double square = tile_square<Engine, IsLean>(shared, job, sample);
      if (threadIdx.x == 0) product::put(norms + sample, square, index > part);
    }
    if (sizeof(typename Engine::Value) == 4) break;
  }
}

// Adjacent lanes read adjacent features, and every lane gets the sum.
GRADVAR_DEVICE double inner_product(const View& view, const product::Pieces& pieces, i64 first,
                                    int i, int j) {
  const int length = static_cast<int>(view.positions.length);
  const char* a = address_of(view, piece_at(pieces, first + i / length), i % length, 0);
  const char* b = address_of(view, piece_at(pieces, first + j / length), j % length, 0);
  double sum = 0;
  for (i64 feature = threadIdx.x % kWarp; feature < view.features.length; feature += kWarp) {
    const i64 offset = offset_of(view.features, feature);
    sum += read_as<double>(a + offset, view.dtype) * read_as<double>(b + offset, view.dtype);
  }
  return warp_sum(sum) * weight_at(pieces, first + i / length);
}

// A sample's pairs of positions, each counted once, are dealt out to the warps of all its parts.
GRADVAR_DEVICE void pair_norms(const PairNorms& job) {
  constexpr int kWarps = kPairThreads / kWarp;
  auto& shared = GRADVAR_SHARED(PairShared);
  for (i64 item = blockIdx.x; item < job.samples * job.parts; item += gridDim.x) {
    const i64 first = first_slot(job.pieces, item / job.parts);
    const i64 depth = depth_of(job.pieces, item / job.parts, job.left.positions.length);
    double norm = 0, scale = depth <= kMostPaired ? 0 : infinity();
    int j = static_cast<int>(item % job.parts) * kWarps + threadIdx.x / kWarp;
    for (int i = 0; i < depth && depth <= kMostPaired; j -= ++i) {
      for (; j <= i; j += job.parts * kWarps) {
        const double left = inner_product(job.left, job.pieces, first, i, j);
        const double pair =
            (i == j ? 1 : 2) * left * inner_product(job.right, job.pieces, first, i, j);
        if (threadIdx.x % kWarp == 0) norm += pair, scale += magnitude(pair);
      }
    }
    norm = block_sum(norm, shared.scratch);
    scale = block_sum(scale, shared.scratch);
    if (threadIdx.x == 0) job.totals[item] = {{norm, scale}};
  }
}

}  // namespace gradvar::per_sample
