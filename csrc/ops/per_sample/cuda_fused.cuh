// The fused product on a GPU. A block takes a tile through all the samples, and each thread keeps
// the statistics of its entries in registers.
#pragma once

#include "ops/per_sample/cuda_lookups.cuh"
#include "primitives/product/cuda_product.cuh"

namespace gradvar::per_sample {

template <class Engine>
GRADVAR_DEVICE void fused(const FusedParameters& parameters) {
  using T = typename Engine::Value;
  using Own = typename Engine::Sums;
  constexpr bool kIsChecked = sizeof(T) == 4;
  auto& shared = GRADVAR_SHARED(typename Engine::Shared);
  const Fused& job = parameters.job;
  const product::Band& band = job.product.target.band;
  const int samples = static_cast<int>(job.product.target.samples);
  if (!kIsChecked && parameters.redo && !parameters.redo[blockIdx.x]) return;
  const auto put_norm = [&](i64 sample, double norm) {
    job.tile_norms[sample * gridDim.x + blockIdx.x] = norm;
  };
  if (const product::Tile first = tile_at(job.product, job.tiling, blockIdx.x); first.rows > 0) {
    start_tile(shared, first);
  } else {
    for (int sample = threadIdx.x; sample < samples; sample += Engine::kThreads)
      put_norm(sample, 0);
    if (kIsChecked && threadIdx.x == 0) parameters.redo[blockIdx.x] = 0;
    return;
  }
  // body(i, the entry's index in the band)
  const auto for_entries = [&](auto body) {
    const product::Tile& tile = shared.tile;
    const i64 corner = (tile.first_row - band.first_row) * band.columns + tile.first_column;
    product::for_own_entries<Engine>(
        tile, [&](int i, int row, int column) { body(i, corner + row * band.columns + column); });
  };
  const double factor = job.product.factor / kLift<T>;
  const int step = parameters.group_sums ? reduce::kGroups : 1;

  // The sums and moments lack the scale until they are written. No registers are left to keep it.
  const auto scale = [&](i64 entry) { return static_cast<T>(scale_at(job.scale, entry)); };
  Own means = {}, deviations = {};
  int seen = 0;
  bool is_sound = true;
  for (int group = 0; group < step && group < samples; ++group) {
    Own sums = {};
    for (int sample = group; sample < samples; sample += step) {
      Own gradient = product::multiply_sample<Engine>(shared, job.product, parameters.reading,
                                                      sample, kLift<T>);
      add_lookups<Engine>(gradient, shared, parameters.lookups, sample, 1 / factor);
      const T share = 1 / static_cast<T>(++seen);
      T squares = 0;
#pragma unroll
      for (int i = 0; i < Own::kCount; ++i) {
        squares += gradient.at[i] * gradient.at[i];
        sums.at[i] += gradient.at[i];
        add_sample(gradient.at[i], share, means.at[i], deviations.at[i]);
      }
      if (job.scale.data) {
        squares = 0;
        for_entries([&](int i, i64 entry) {
          const T scaled = scale(entry) * gradient.at[i];
          squares += scaled * scaled;
        });
      }
      const double norm = block_sum(squares, shared.scratch);
      is_sound &= is_sound_square(norm);
      if (threadIdx.x == 0) put_norm(sample, factor * (factor * norm));
    }
    if (!parameters.group_sums) continue;
    for_entries([&](int i, i64 entry) {
      write_as(parameters.group_sums, group * band.rows * band.columns + entry, job.sum_dtype,
               factor * scale(entry) * sums.at[i]);
    });
  }

  const reduce::State& state = job.state;
  if constexpr (kIsChecked) {
    for_entries([&](int i, i64 entry) {
      if (!state.deviations) return;
      const double own = factor * scale(entry);
      const double earlier = state.count && own != 0 ? state.deviations[entry] / (own * own) : 0;
      is_sound &= are_sound_moments(samples, means.at[i], deviations.at[i], earlier);
    });
    const bool redo = block_sum(!is_sound, shared.scratch) > 0;
    if (threadIdx.x == 0) parameters.redo[blockIdx.x] = redo;
    if (redo) return;
  }
  for_entries([&](int i, i64 entry) {
    if (job.sum) {
      const double earlier = job.adds_to_sum ? read_at(job.sum, entry, job.sum_dtype) : 0;
      write_as(job.sum, entry, job.sum_dtype, earlier + samples / kLift<T> * means.at[i]);
    }
    if (state.mean) {
      const double own = factor * scale(entry);
      merge(state, entry, samples, rounded(own * means.at[i]), own * own * deviations.at[i]);
    }
  });
}

}  // namespace gradvar::per_sample
