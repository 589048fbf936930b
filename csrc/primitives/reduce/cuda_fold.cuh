// Moments of columns, and the sums of groups of rows, in one pass.
//
// A thread has registers for 16 sums of groups: those of one column, or 16 / Columns of each of the
// `Columns` columns in a 16-byte load. In that case `Columns` lanes share those columns, and deal
// out the rows. Either way a thread has up to 128 bytes in flight before it uses the first.
#pragma once

#include "cuda/loads.cuh"
#include "primitives/reduce/params.h"

namespace gradvar::reduce {

template <int Columns>
struct FoldSums {
  static constexpr int kOwnGroups = kGroups / Columns;
  double shifts[Columns], weights[Columns], sums[Columns], squares[Columns];  // of these columns
  double of_groups[kOwnGroups][Columns], energies[kOwnGroups];                // of all so far
};

// Without a scale the weights are signs, which squares do not need: one instruction in eight.
template <bool IsScaled, int Columns>
GRADVAR_DEVICE void add_value(FoldSums<Columns>& to, int group, int column, double value) {
  const double difference = value - to.shifts[column];
  to.sums[column] += difference;
  to.squares[column] += difference * difference;
  const double weighted = to.weights[column] * value;
  to.of_groups[group][column] += weighted;
  to.energies[group] += IsScaled ? weighted * weighted : value * value;
}

// Adds as many of `rows` rows as make up whole batches. A load spans `Down` rows.
template <class In, bool IsScaled, int Columns, int Down>
GRADVAR_DEVICE void add_batches(FoldSums<Columns>& to, const char*& address, i64 stride,
                                i64& rows) {
  constexpr int kRun = Columns * Down, kLoads = kRun * sizeof(In) == 16 ? 8 : 16;
#pragma unroll 1
  for (; rows >= kLoads * Down; rows -= kLoads * Down) {
    Run<In, kRun> loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, address += Down * stride)
      loaded[i] = run_at<In, kRun>(address);
#pragma unroll
    for (int i = 0; i < kLoads * kRun; ++i) {
      add_value<IsScaled>(to, i / Columns % to.kOwnGroups, i % Columns, loaded[i / kRun][i % kRun]);
    }
  }
}

template <class In, bool IsScaled, int Columns>
GRADVAR_DEVICE void add_rows(FoldSums<Columns>& to, const Fold& job, const char* address,
                             i64 rows) {
  constexpr int kOwnGroups = FoldSums<Columns>::kOwnGroups;
  const i64 stride = Columns * job.rows.sample_stride;
  if constexpr (Columns == 1) {
    if (job.packed_columns)
      add_batches<In, IsScaled, 1, Packet<In>::kSize>(to, address, sizeof(In), rows);
  }
  add_batches<In, IsScaled, Columns, 1>(to, address, stride, rows);
#pragma unroll 1
  for (int left = static_cast<int>(rows); left > 0; left -= kOwnGroups) {
    Run<In, Columns> loaded[kOwnGroups];
#pragma unroll
    for (int k = 0; k < kOwnGroups; ++k, address += stride) {
      loaded[k] = run_at<In, Columns>(address, k < left);
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      if (i / Columns < left)
        add_value<IsScaled>(to, i / Columns, i % Columns, loaded[i / Columns][i % Columns]);
    }
  }
}

// The lanes that share columns lie `spread` apart. The one that is `part` among them gets their
// total for column `part`.
template <int Columns>
GRADVAR_DEVICE double total_of_own_column(double (&values)[Columns], int part, int spread) {
#pragma unroll
  for (int half = Columns / 2; half > 0; half /= 2) {
#pragma unroll
    for (int c = 0; c < Columns / 2; ++c) {
      if (c >= half) continue;
      const double lower = values[c], upper = values[c + half];
      values[c] = (part & half ? upper : lower) +
                  __shfl_xor_sync(0xffffffffu, part & half ? lower : upper, half * spread);
    }
  }
  return values[0];
}

template <int Columns>
GRADVAR_DEVICE void put_groups(const FoldSums<Columns>& from, const Fold& job, i64 copy, int bucket,
                               int part) {
  auto& shared = GRADVAR_SHARED(FoldShared);
  const Groups& groups = job.groups;
  const bool active = copy < job.slabs * job.strands;
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const int k = i / Columns, c = i % Columns;
    const int group = (groups.sample + k * Columns + part) % kGroups;
    if (active && job.copy_sums) {
      job.copy_sums[(copy * kGroups + group) * copy_width(job) + bucket + c] = from.of_groups[k][c];
    } else if (active) {
      groups.sums[group * groups.buckets + (groups.parameter + bucket + c) % kBuckets] +=
          from.of_groups[k][c];
    }
    const double energy = warp_sum(c == part ? from.energies[k] : 0);
    if (threadIdx.x % kWarp == 0) {
      shared.energies[threadIdx.x / kWarp][(groups.sample + i) % kGroups] = energy;
    }
  }
  __syncthreads();  // every warp's energies are there
  if (threadIdx.x < kGroups) {
    double energy = 0;
    for (const auto& of_warp : shared.energies) energy += of_warp[threadIdx.x];
    job.task_energies[static_cast<i64>(blockIdx.x) * kGroups + threadIdx.x] = energy;
  }
}

// There is a thread for each bucket of each slab and strand.
template <class In, int Columns>
GRADVAR_DEVICE void fold(const Fold& job) {
  if (!holds(job.condition)) return;
  const i64 width = job.rows.features.length, copy = grid_thread() / copy_width(job);
  const i64 slab = copy / job.strands, begin = slab * job.slab_rows;
  const int slot = static_cast<int>(grid_thread() % copy_width(job));
  const int part = slot / job.spread % Columns;
  const int bucket = slot - slot % (job.spread * Columns) + slot % job.spread * Columns;
  const i64 rows = ceil_div(lesser(job.samples - begin, job.slab_rows) - part, Columns);

  FoldSums<Columns> sums = {};
  // Lanes without a column go round too, for the shuffles.
  for (i64 round = 0; round < width; round += job.strands * kBuckets) {
    const i64 column = round + copy % job.strands * kBuckets + bucket;
    const bool active = slab < job.slabs && column < width;
    const char* top = job.rows.data + (Columns > 1 ? column * i64{sizeof(In)}
                                                   : offset_of(job.rows.features, column));
    const auto first_row = run_at<In, Columns>(top, active && !job.state.count);
    double shift = 0;
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
      sums.shifts[c] = active && job.state.count ? job.state.mean[column + c] : first_row[c];
      sums.weights[c] = sign_of(job.groups.parameter + column + c) *
                        (active ? scale_at(job.scale, column + c) : 1);
      sums.sums[c] = sums.squares[c] = 0;
    }
    if (active) {
      const char* first = top + (begin + part) * job.rows.sample_stride;
      job.scale.data ? add_rows<In, true>(sums, job, first, rows)
                     : add_rows<In, false>(sums, job, first, rows);
    }
#pragma unroll
    for (int c = 0; c < Columns; ++c) shift = c == part ? sums.shifts[c] : shift;
    const double sum = total_of_own_column(sums.sums, part, job.spread);
    const double squares = total_of_own_column(sums.squares, part, job.spread);
    if (active && job.slabs == 1) {
      absorb(job.state, column + part, job.samples, shift, sum, squares);
    } else if (active) {
      job.slab_sums[2 * slab * width + column + part] = sum;
      job.slab_sums[(2 * slab + 1) * width + column + part] = squares;
    }
  }
  if (job.groups.sums) put_groups(sums, job, copy, bucket, part);
}

}  // namespace gradvar::reduce
