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

// The squares of a tile's entries, summed over the block, of a parameter with so many columns.
// Loads of the scale overlap only where no branch parts them, which takes registers.
template <class Engine, bool Overlaps>
GRADVAR_DEVICE double tile_square(typename Engine::Shared& shared,
                                  const typename Engine::Sums& gradient, Scale scale, i64 columns) {
  if (!scale.data) return block_sum(sum_of_squares(gradient.at), shared.scratch);
  const product::Tile& tile = shared.tile;
  scale = from_parameter(scale, tile.first_row * columns + tile.first_column);
  double squares = 0;
  if constexpr (Overlaps) {
    const unsigned thread = own_thread();
    const int last_row = static_cast<int>(tile.rows) - 1,
              last_column = static_cast<int>(tile.columns) - 1;
    const Dtype dtype = sizeof(gradient.at[0]) == 4 ? Dtype::kFloat32 : scale.dtype;
#pragma unroll
    for (int i = 0; i < gradient.kCount; ++i) {
      // Entries past the edges are zero, so a neighbour's scale does for them.
      const i64 entry = lesser(Engine::row(thread, i), last_row) * columns +
                        lesser(Engine::column(thread, i), last_column);
      const double scaled = read_at(scale.data, entry, dtype) * gradient.at[i];
      squares += scaled * scaled;
    }
  } else {
    product::for_own_entries<Engine>(tile, [&](int i, int row, int column) {
      const double scaled = scale_at(scale, row * columns + column) * gradient.at[i];
      squares += scaled * scaled;
    });
  }
  return block_sum(squares, shared.scratch);
}

// A block takes one tile through one slab of the samples, whose gradients also go to the slab's
// sum. A lean kernel has no registers to spare, and takes no lookups.
template <class Engine, bool IsLean = false>
GRADVAR_DEVICE void product_norms(const NormsParameters& job) {
  auto& shared = GRADVAR_SHARED(typename Engine::Shared);
  const product::Target& sums = job.product.target;
  product::Tile own = tile_at(job.product, job.tiling, blockIdx.x % job.tiles);
  own.output = blockIdx.x / job.tiles;
  start_tile(shared, own);
  const int first = blockIdx.x / job.tiles * job.slab_samples;
  for (int sample = first; sample < lesser(first + job.slab_samples, job.samples); ++sample) {
    auto gradient = product::multiply_sample<Engine>(shared, job.product, job.reading, sample, 1);
    const double factor = job.product.factor;
    if constexpr (!IsLean) add_lookups<Engine>(gradient, shared, job.lookups, sample, 1 / factor);
    if (sums.data) {
      product::store_tile<Engine>(shared.tile, gradient,
                                  product::corner_of<typename Engine::Value>(sums, shared.tile),
                                  sums.band.columns, sums.accumulate || sample > first);
    }
    const double square =
        tile_square<Engine, !IsLean>(shared, gradient, job.scale, sums.band.columns);
    if (threadIdx.x == 0) {
      job.tile_norms[static_cast<i64>(sample) * job.tiles + blockIdx.x % job.tiles] =
          factor * factor * square;
    }
  }
}

// A block takes one part of a sample's tiles. Most samples are not in doubt, so there are few
// parts.
GRADVAR_DEVICE void redo_norms(const RedoParameters& job) {
  using Engine = product::FmaEngine<double>;
  auto& shared = GRADVAR_SHARED(Engine::Shared);
  const int sample = blockIdx.x / job.parts;
  if (!is_wanted(job.doubts, sample)) return;
  const product::Product& shape = job.products.first[0].product;
  double norm = 0;
  for (int index = blockIdx.x % job.parts; index < job.tiles; index += job.parts) {
    start_tile(shared, tile_at(shape, job.tiling, index));
    Engine::Sums gradient = {};
    for (int i = 0; i < job.products.count; ++i) {
      const PlannedProduct& term = entry_of(job.products, i);
      const auto own = product::multiply_sample<Engine>(shared, term.product, term.reading, sample,
                                                        term.product.factor);
#pragma unroll
      for (int k = 0; k < own.kCount; ++k) gradient.at[k] += own.at[k];
    }
    add_lookups<Engine>(gradient, shared, job.lookups, sample, 1);
    norm += tile_square<Engine, false>(shared, gradient, job.scale, shape.target.band.columns);
  }
  if (threadIdx.x == 0) job.part_norms[blockIdx.x] = norm;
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
