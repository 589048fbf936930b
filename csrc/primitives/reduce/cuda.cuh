// The reduction kernels. They read each element once, and widen it before they square it.
#pragma once

#include "cuda/each.cuh"
#include "cuda/loads.cuh"
#include "primitives/reduce/cuda_fold.cuh"
#include "primitives/reduce/snr_jobs.h"

namespace gradvar::reduce {

// The sum of the squares, or of the entries, of `count` runs that lie `stride` bytes apart.
template <class In, int Size, bool IsLinear>
GRADVAR_DEVICE double total_of_runs(const char* address, i64 stride, int count) {
  constexpr int kInFlight = Size == 1 ? 8 : 4;
  double sum = 0;
  const auto add_batch = [&](int runs) {
    Run<In, Size> loaded[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k, address += stride) {
      loaded[k] = run_at<In, Size>(address, k < runs);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * Size; ++i) {
      const double value = loaded[i / Size][i % Size];
      sum += IsLinear ? value : value * value;
    }
  };
#pragma unroll 1
  for (; count >= kInFlight; count -= kInFlight) add_batch(kInFlight);
  if (count > 0) add_batch(count);
  return sum;
}

// The share of one of `lanes` lanes.
template <class In, bool IsLinear>
GRADVAR_DEVICE double total_of_line(const char* start, i64 stride, int length, int lane,
                                    int lanes) {
  constexpr int kSize = Packet<In>::kSize;
  const int lane_bits = __popc(lanes - 1);
  const auto share_of = [&](int count) { return (count - lane + lanes - 1) >> lane_bits; };
  // Elements go singly up to a 16-byte boundary, and past the last whole packet.
  int head = length;
  if (stride == sizeof(In))
    head = lesser<int>(head, (0 - reinterpret_cast<u64>(start)) % 16 / sizeof(In));
  const int packets = (length - head) / kSize, tail = head + packets * kSize;
  return total_of_runs<In, 1, IsLinear>(start + lane * stride, lanes * stride, share_of(head)) +
         total_of_runs<In, kSize, IsLinear>(start + head * stride + 16 * lane, 16 * lanes,
                                            share_of(packets)) +
         total_of_runs<In, 1, IsLinear>(start + (tail + lane) * stride, lanes * stride,
                                        share_of(length - tail));
}

template <class In>
GRADVAR_DEVICE double segment_squares(const RowNorms& job, i64 row, i64 begin, int length,
                                      int lane) {
  const Axes& features = job.rows.features;
  double sum = 0;
  if (features.count > 1 || job.scale.data || job.is_linear) {
    const Scale scale = scale_of(job, row, begin);
    for (int i = lane; i < length; i += job.lanes) {
      const double value =
          scale_at(scale, i) * value_of(raw_at<In>(address_of(job.rows, row, 0, begin + i)));
      sum += job.is_linear ? value : value * value;
    }
    return sum;
  }
  const i64 stride = features.stride[0];
  const char* start = job.rows.data + row * job.rows.sample_stride + begin * stride;
  return total_of_line<In, false>(start, stride, length, lane, job.lanes);
}

// A group of adjacent lanes takes a segment of a row. Where rows are adjacent in memory, as in a
// transposed array, the group is one lane and adjacent groups take adjacent rows.
template <class In>
GRADVAR_DEVICE void row_norms(const RowNorms& job) {
  if (!holds(job.condition)) return;
  const i64 item = grid_thread() / job.lanes, row = item % job.samples,
            segment = item / job.samples;
  const i64 begin = segment * job.segment_length;
  const auto length =
      static_cast<int>(lesser(job.rows.features.length - begin, job.segment_length));
  const int lane = threadIdx.x % job.lanes;
  double sum = segment < job.segments ? segment_squares<In>(job, row, begin, length, lane) : 0;
  for (int distance = job.lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  }
  if (lane == 0 && segment < job.segments) put_segment(job, row, segment, sum);
}

// The array that has this segment (stage 0) or row (stage 1).
GRADVAR_DEVICE const ListedArray& array_with(const ArrayList& list, int stage, int item) {
  int index = 0;
  while (index + 1 < list.count && list.arrays[index + 1].firsts[stage] <= item) ++index;
  return list.arrays[index];
}

// A lane's share of a warp's part of a dense row.
template <bool IsLinear>
GRADVAR_DEVICE double total_of_part(const char* row, Dtype dtype, i64 begin, int length, int lane) {
  return with_storage(dtype, [&](auto type) {
    constexpr i64 kBytes = sizeof(type);
    return total_of_line<decltype(type), IsLinear>(row + begin * kBytes, kBytes, length, lane,
                                                   kWarp);
  });
}

GRADVAR_DEVICE void listed_segments(const ArrayList& list) {
  const int item = static_cast<int>(grid_thread() / kWarp), lane = threadIdx.x % kWarp;
  if (item >= list.ends[0]) return;
  const ListedArray& array = array_with(list, 0, item);
  const auto segments = static_cast<int>(ceil_div(array.width, kListedSegment));
  const int row = (item - array.firsts[0]) / segments;
  const i64 begin = i64{kListedSegment} * ((item - array.firsts[0]) % segments);
  const auto length = static_cast<int>(lesser<i64>(array.width - begin, kListedSegment));
  const char* start = array.data + row * array.row_stride;
  const double total =
      warp_sum(array.is_linear ? total_of_part<true>(start, array.dtype, begin, length, lane)
                               : total_of_part<false>(start, array.dtype, begin, length, lane));
  if (lane == 0) *(segments > 1 ? list.partial + item : array.totals + row) = total;
}

GRADVAR_DEVICE void listed_rows(const ArrayList& list) {
  const int item = static_cast<int>(grid_thread() / kWarp), lane = threadIdx.x % kWarp;
  if (item >= list.ends[1]) return;
  const ListedArray& array = array_with(list, 1, item);
  const auto segments = static_cast<int>(ceil_div(array.width, kListedSegment));
  if (segments == 1) return;
  const int row = item - array.firsts[1];
  double total = 0;
  for (int i = lane; i < segments; i += kWarp)
    total += list.partial[array.firsts[0] + row * segments + i];
  total = warp_sum(total);
  if (lane == 0) array.totals[row] = total;
}

GRADVAR_KERNEL(reduce_fold_f16, Fold, kThreads, 3, fold<Float16, 1>)
GRADVAR_KERNEL(reduce_fold_bf16, Fold, kThreads, 3, fold<Bfloat16, 1>)
GRADVAR_KERNEL(reduce_fold_f32, Fold, kThreads, 3, fold<float, 1>)
GRADVAR_KERNEL(reduce_fold_f64, Fold, kThreads, 3, fold<double, 1>)
GRADVAR_KERNEL(reduce_fold_packets_f16, Fold, kThreads, 3, fold<Float16, 8>)
GRADVAR_KERNEL(reduce_fold_packets_bf16, Fold, kThreads, 3, fold<Bfloat16, 8>)
GRADVAR_KERNEL(reduce_fold_packets_f32, Fold, kThreads, 3, fold<float, 4>)
GRADVAR_KERNEL(reduce_fold_packets_f64, Fold, kThreads, 3, fold<double, 2>)
GRADVAR_KERNEL(reduce_norms_f16, RowNorms, kThreads, 8, row_norms<Float16>)
GRADVAR_KERNEL(reduce_norms_bf16, RowNorms, kThreads, 8, row_norms<Bfloat16>)
GRADVAR_KERNEL(reduce_norms_f32, RowNorms, kThreads, 8, row_norms<float>)
GRADVAR_KERNEL(reduce_norms_f64, RowNorms, kThreads, 8, row_norms<double>)
GRADVAR_KERNEL(reduce_listed_segments, ArrayList, kThreads, 6, listed_segments)
GRADVAR_KERNEL(reduce_listed_rows, ArrayList, kThreads, 8, listed_rows)
GRADVAR_REDUCE_EACH(reduce_join_slabs, JoinSlabs)
GRADVAR_REDUCE_EACH(reduce_join_copies, JoinCopies)
GRADVAR_REDUCE_EACH(reduce_add_energies, AddEnergies)
GRADVAR_REDUCE_EACH(reduce_join_segments, JoinSegments)
GRADVAR_FOR_EACH(reduce_merge_batch, MergeBatch)
GRADVAR_FOR_EACH(reduce_merge_groups, MergeGroups)
GRADVAR_FOR_EACH(reduce_centre_groups, CentreGroups)
GRADVAR_REDUCE_EACH(reduce_group_gram, GroupGram)
GRADVAR_REDUCE_EACH(reduce_sum_state, SumState)
GRADVAR_REDUCE_EACH(reduce_finish_snr, FinishSnr)

}  // namespace gradvar::reduce
