// The reduction kernels. They read each element once, and widen it before they square it.
#pragma once

#include "cuda/each.cuh"
#include "ops/reduce/jobs.h"

namespace gradvar::reduce {

// A thread owns one bucket of one slab and strand: adjacent threads read adjacent columns, and the
// 16 rows of a step, one per group, are all in flight before the first is used.
template <class In>
GRADVAR_DEVICE void fold(const Fold& job) {
  auto& shared = GRADVAR_SHARED(FoldShared);
  if (!holds(job.condition)) return;
  const Groups& groups = job.groups;
  const i64 width = job.rows.features.length, owned = copy_width(job),
            stride = job.rows.sample_stride;
  const i64 bucket = grid_thread() % owned, copy = grid_thread() / owned;
  const i64 slab = copy / job.strands, strand = copy % job.strands;
  const i64 begin = slab * job.slab_rows, end = lesser(job.samples, begin + job.slab_rows);
  const bool active = slab < job.slabs;

  double sums[kGroups] = {}, energies[kGroups] = {};
  for (i64 column = strand * kBuckets + bucket; active && column < width;
       column += job.strands * kBuckets) {
    const char* address = address_of(job.rows, begin, 0, column);
    const double shift = shift_of(job, column), sign = sign_of(groups.parameter + column);
    double sum = 0, squares = 0;
    const auto step = [&](int rows) {
      In values[kGroups] = {};
#pragma unroll
      for (int k = 0; k < kGroups; ++k) {
        if (k < rows) values[k] = raw_at<In>(address + k * stride);
      }
#pragma unroll
      for (int k = 0; k < kGroups; ++k) {
        const double value = value_of(values[k]), difference = k < rows ? value - shift : 0;
        sum += difference;
        squares += difference * difference;
        sums[k] += sign * value;
        energies[k] += value * value;
      }
    };
    i64 row = begin;
#pragma unroll 1
    for (; row + kGroups <= end; row += kGroups, address += kGroups * stride) step(kGroups);
    if (row < end) step(static_cast<int>(end - row));
    if (job.slabs == 1) {
      absorb(job.state, column, job.samples, shift, sum, squares);
    } else {
      job.slab_sums[2 * slab * width + column] = sum;
      job.slab_sums[(2 * slab + 1) * width + column] = squares;
    }
  }

  if (!groups.sums) return;
#pragma unroll
  for (int k = 0; k < kGroups; ++k) {
    const int group = (groups.sample + k) % kGroups;
    if (active && job.copy_sums) {
      job.copy_sums[(copy * kGroups + group) * owned + bucket] = sums[k];
    } else if (active) {
      groups.sums[group * groups.buckets + (groups.parameter + bucket) % kBuckets] += sums[k];
    }
    const double energy = warp_sum(energies[k]);
    if (threadIdx.x % kWarp == 0) shared.energies[threadIdx.x / kWarp][group] = energy;
  }
  __syncthreads();  // every warp's energies are there
  if (threadIdx.x < kGroups) {
    double energy = 0;
    for (const auto& of_warp : shared.energies) energy += of_warp[threadIdx.x];
    job.task_energies[static_cast<i64>(blockIdx.x) * kGroups + threadIdx.x] = energy;
  }
}

template <class In>
GRADVAR_DEVICE double segment_squares(const RowNorms& job, i64 row, i64 begin, i64 end, int lane) {
  constexpr int kSize = Packet<In>::kSize, kInFlight = 4;
  double sum = 0;
  const auto add = [&](In raw) {
    const double value = value_of(raw);
    sum += value * value;
  };
  const auto add_singly = [&](i64 from, i64 to) {
    for (i64 i = from + lane; i < to; i += job.lanes)
      add(raw_at<In>(address_of(job.rows, row, 0, i)));
  };
  if (is_contiguous(job.rows, job.rows.features)) {
    const In* data = reinterpret_cast<const In*>(address_of(job.rows, row, 0, 0));
    const i64 aligned =
        lesser<i64>(end, begin + (0 - reinterpret_cast<u64>(data + begin)) % 16 / sizeof(In));
    add_singly(begin, aligned);
    const int packets = static_cast<int>((end - aligned) / kSize);
    const auto* from = reinterpret_cast<const Packet<In>*>(data + aligned);
    for (int first = lane; first < packets; first += kInFlight * job.lanes) {
      Packet<In> loaded[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k * job.lanes < packets) loaded[k] = from[first + k * job.lanes];
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kSize; ++i) add(loaded[i / kSize].at[i % kSize]);
    }
    begin = aligned + static_cast<i64>(packets) * kSize;
  }
  add_singly(begin, end);
  return sum;
}

// A group of adjacent lanes takes a segment of a row. Where rows are adjacent in memory, as in a
// transposed array, the group is one lane and adjacent groups take adjacent rows.
template <class In>
GRADVAR_DEVICE void row_norms(const RowNorms& job) {
  if (!holds(job.condition)) return;
  const i64 item = grid_thread() / job.lanes, row = item % job.samples,
            segment = item / job.samples;
  const i64 begin = segment * job.segment_length;
  const i64 end = lesser(job.rows.features.length, begin + job.segment_length);
  const int lane = threadIdx.x % job.lanes;
  double sum = segment < job.segments ? segment_squares<In>(job, row, begin, end, lane) : 0;
  for (int distance = job.lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  }
  if (lane == 0 && segment < job.segments) put_segment(job, row, segment, sum);
}

GRADVAR_KERNEL(reduce_fold_f16, Fold, kThreads, 3, fold<Float16>)
GRADVAR_KERNEL(reduce_fold_bf16, Fold, kThreads, 3, fold<Bfloat16>)
GRADVAR_KERNEL(reduce_fold_f32, Fold, kThreads, 3, fold<float>)
GRADVAR_KERNEL(reduce_fold_f64, Fold, kThreads, 2, fold<double>)
GRADVAR_KERNEL(reduce_norms_f16, RowNorms, kThreads, 8, row_norms<Float16>)
GRADVAR_KERNEL(reduce_norms_bf16, RowNorms, kThreads, 8, row_norms<Bfloat16>)
GRADVAR_KERNEL(reduce_norms_f32, RowNorms, kThreads, 8, row_norms<float>)
GRADVAR_KERNEL(reduce_norms_f64, RowNorms, kThreads, 8, row_norms<double>)
GRADVAR_REDUCE_EACH(reduce_join_slabs, JoinSlabs)
GRADVAR_REDUCE_EACH(reduce_join_copies, JoinCopies)
GRADVAR_REDUCE_EACH(reduce_add_energies, AddEnergies)
GRADVAR_REDUCE_EACH(reduce_join_segments, JoinSegments)
GRADVAR_FOR_EACH(reduce_centre_groups, CentreGroups)
GRADVAR_REDUCE_EACH(reduce_group_gram, GroupGram)
GRADVAR_REDUCE_EACH(reduce_sum_state, SumState)
GRADVAR_REDUCE_EACH(reduce_finish_snr, FinishSnr)

}  // namespace gradvar::reduce
