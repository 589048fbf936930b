// Sums along rows: of squares or of entries, with or without a scale.
#pragma once

#include "cuda/loads.cuh"
#include "primitives/reduce/params.h"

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
  if (features.count > 1 || job.is_linear) {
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

// As total_of_runs, with each entry multiplied by its own of the dense `scales`.
template <class In, class S, int Size, bool IsLinear>
GRADVAR_DEVICE double weighted_runs(const char* address, i64 stride, const S* scales, int first,
                                    int end, int lanes) {
  constexpr int kInFlight = 4;
  const int step = lanes * Size;
  address += first * stride, scales += first;
  double sum = 0;
  const auto add_batch = [&](int left) {
    Run<In, Size> values[kInFlight];
    Run<S, Size> factors[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k, address += step * stride, scales += step) {
      values[k] = run_at<In, Size>(address, k * step < left);
      factors[k] = run_at<S, Size>(reinterpret_cast<const char*>(scales), k * step < left);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * Size; ++i) {
      const double value = double{values[i / Size][i % Size]} * factors[i / Size][i % Size];
      sum += IsLinear ? value : value * value;
    }
  };
#pragma unroll 1
  for (; first < end; first += kInFlight * step) add_batch(end - first);
  return sum;
}

// Runs need the row and its scales to start on their boundaries.
template <class In, class S, bool IsLinear>
GRADVAR_DEVICE double weighted_line(const char* start, i64 stride, const S* scales, int length,
                                    int lane, int lanes) {
  constexpr int kSize = 16 / greater(sizeof(In), sizeof(S));
  const bool has_runs = stride == sizeof(In) && (reinterpret_cast<u64>(start) / sizeof(In) |
                                                 reinterpret_cast<u64>(scales) / sizeof(S)) %
                                                        kSize ==
                                                    0;
  const int rest = has_runs ? length / kSize * kSize : 0;
  return weighted_runs<In, S, kSize, IsLinear>(start, sizeof(In), scales, lane * kSize, rest,
                                               lanes) +
         weighted_runs<In, S, 1, IsLinear>(start, stride, scales, rest + lane, length, lanes);
}

// Of a row of one axis that has a scale.
template <bool IsLinear>
GRADVAR_DEVICE double weighted_segment(const RowNorms& job, i64 row, i64 begin, int length,
                                       int lane) {
  const i64 stride = job.rows.features.stride[0];
  const char* start = job.rows.data + row * job.rows.sample_stride + begin * stride;
  const Scale scale = scale_of(job, row, begin);
  return with_storage(job.rows.dtype, [&](auto type) {
    const auto total = [&](auto scale_type) {
      using In = decltype(type);
      using S = decltype(scale_type);
      const auto scales = static_cast<const S*>(scale.data);
      return weighted_line<In, S, IsLinear>(start, stride, scales, length, lane, job.lanes);
    };
    return scale.dtype == Dtype::kFloat64 ? total(double{}) : total(float{});
  });
}

// A group of adjacent lanes takes a segment of a row. Where rows are adjacent in memory, as in a
// transposed array, the group is one lane and adjacent groups take adjacent rows.
template <double (*TotalOf)(const RowNorms&, i64, i64, int, int)>
GRADVAR_DEVICE void by_segments(const RowNorms& job) {
  const i64 item = grid_thread() / job.lanes, row = item % job.samples,
            segment = item / job.samples;
  const i64 begin = segment * job.segment_length;
  const auto length =
      static_cast<int>(lesser(job.rows.features.length - begin, job.segment_length));
  const int lane = threadIdx.x % job.lanes;
  double sum = segment < job.segments ? TotalOf(job, row, begin, length, lane) : 0;
  for (int distance = job.lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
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

}  // namespace gradvar::reduce
