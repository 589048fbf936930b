// Adding the lookups of a tied table to a tile of its product, so that the sum is never in memory.
#pragma once

#include "ops/per_sample/gpu_params.h"
#include "primitives/product/cuda_tile.cuh"

namespace gradvar::per_sample {

// Where the tokens of one row of one sample start among the sorted ones, or -1.
GRADVAR_DEVICE int start_of_run(const Tokens& tokens, i64 row, i64 sample) {
  const i64 length = tokens.lookup.indices.positions.length;
  const u64 wanted =
      static_cast<u64>(row) << 32 | first_slot(tokens.lookup.pieces, sample) * length;
  const u64 end = wanted + depth_of(tokens.lookup.pieces, sample, length);
  const i64 at = first_key_from(tokens.keys, tokens.count, wanted);
  return at < tokens.count && tokens.keys[at] < end ? static_cast<int>(at) : -1;
}

constexpr int kStripRows = 16;

template <class Engine>
struct Strip {
  int starts[kStripRows];
  typename Engine::Value sums[kStripRows * Engine::kSide];
};

// Most rows have no token, so the tile goes in strips, and only those with one are summed.
template <class Engine>
GRADVAR_DEVICE void add_lookups(typename Engine::Sums& gradient, typename Engine::Shared& shared,
                                const Lookups& lookups, i64 sample, double factor) {
  using T = typename Engine::Value;
  constexpr int kSide = Engine::kSide;
  static_assert(sizeof(Strip<Engine>) <= sizeof shared.stages);
  auto& own = *reinterpret_cast<Strip<Engine>*>(shared.stages);
  const product::Tile& tile = shared.tile;
  const int thread = own_thread();
#pragma unroll 1
  for (int i = 0; i < lookups.count; ++i) {
    const Tokens& tokens = entry_of(lookups, i);
    const int start =
        thread < tile.rows ? start_of_run(tokens, tile.first_row + thread, sample) : -1;
#pragma unroll 1
    for (int strip = 0; strip < kSide / kStripRows; ++strip) {
      const bool is_own = thread / kStripRows == strip;
      if (is_own) own.starts[thread % kStripRows] = start;
      if (!__syncthreads_or(is_own && start >= 0)) continue;
#pragma unroll 1
      for (int entry = thread; entry < kStripRows * kSide; entry += Engine::kThreads) {
        i64 at = own.starts[entry / kSide];
        const bool has_tokens = at >= 0 && entry % kSide < tile.columns;
        own.sums[entry] = static_cast<T>(
            has_tokens ? factor * run_sum(tokens, at, tile.first_column + entry % kSide) : 0);
      }
      __syncthreads();  // the strip is summed
      product::for_own_entries<Engine>(tile, [&](int k, int row, int column) {
        if (row / kStripRows == strip)
          gradient.at[k] += own.sums[row % kStripRows * kSide + column];
      });
    }
  }
}

}  // namespace gradvar::per_sample
