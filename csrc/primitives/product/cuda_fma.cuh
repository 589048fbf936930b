// The engine that multiplies a tile with ordinary multiply-adds, from factors of any dtype.
#pragma once

#include "primitives/product/cuda_tile.cuh"

namespace gradvar::product {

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

// A thread loads runs of `Size` elements, all before it stores one. Runs and adjacent threads take
// the direction that is adjacent in memory. A convolution's patches are read in place, so no im2col
// buffer exists.
template <class In, int Size, bool AlongFeatures, bool Windowed, class T, int Side>
GRADVAR_DEVICE void load_runs(FmaShared<T, Side>& shared, const View& view, int side, int first,
                              int depth, int features) {
  constexpr int kRunsPerLine = (AlongFeatures ? Side : kSlab) / Size;
  constexpr int kLines = kThreads / kRunsPerLine, kRuns = kSlab * Side / (kThreads * Size);
  const int along = threadIdx.x % kRunsPerLine * Size, line = threadIdx.x / kRunsPerLine;
  const Place *positions = shared.positions[side] + first, *columns = shared.features[side];
  const Place own = (AlongFeatures ? columns : positions)[along];
  const int lines = along >= (AlongFeatures ? features : depth) ? 0
                    : AlongFeatures                             ? depth
                                                                : features;
  const char* base = view.data + (own.offset - view.origin);
  Run<In, Size> loaded[kRuns];
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    const Place& other = (AlongFeatures ? positions : columns)[line + j * kLines];
    bool inside = line + j * kLines < lines;
    if (Windowed && inside) inside = is_within_input(view, own, other);
    loaded[j] = run_at<In, Size>(base + other.offset, inside);
  }
#pragma unroll
  for (int j = 0; j < kRuns; ++j) {
    Run<T, Size> values;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const int k = AlongFeatures ? line + j * kLines : along + i;
      values.values[i] = static_cast<T>(loaded[j][i]) * (side ? 1 : shared.weights[first + k]);
      if (!AlongFeatures) shared.slabs[side][k][line + j * kLines] = values.values[i];
    }
    if (AlongFeatures) {
      *reinterpret_cast<Run<T, Size>*>(&shared.slabs[side][line + j * kLines][along]) = values;
    }
  }
}

template <class T, int Side>
GRADVAR_DEVICE void load_slab(FmaShared<T, Side>& shared, const Product& job, Loading loading,
                              int side, int first, int depth) {
  constexpr int kRun = Packet<T>::kSize;
  const View& view = side ? job.right : job.left;
  const int features = static_cast<int>(side ? shared.tile.columns : shared.tile.rows);
  with_storage(view.dtype, [&](auto type) {
    using In = decltype(type);
    if (loading == Loading::kRunsOfFeatures) {
      load_runs<In, kRun, true, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kRunsOfPositions) {
      load_runs<In, kRun, false, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kFeatures) {
      load_runs<In, 1, true, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kPositions) {
      load_runs<In, 1, false, false>(shared, view, side, first, depth, features);
    } else if (loading == Loading::kWindowFeatures) {
      load_runs<In, 1, true, true>(shared, view, side, first, depth, features);
    } else {
      load_runs<In, 1, false, true>(shared, view, side, first, depth, features);
    }
  });
}

// A thread's entries are runs of 16 bytes in each direction, which lie 16 runs apart.
template <class T, int Side = kSide<T>>
struct FmaEngine {
  using Value = T;
  using Shared = FmaShared<T, Side>;
  static constexpr int kSide = Side, kRun = Packet<T>::kSize, kLine = Side / 16;

  GRADVAR_DEVICE void prepare(Shared&) {}

  GRADVAR_DEVICE int spread(int index, int thread) {
    return (index / kRun * 16 + thread) * kRun + index % kRun;
  }
  GRADVAR_DEVICE int row(const Shared&, int i) { return spread(i / kLine, threadIdx.x / 16); }
  GRADVAR_DEVICE int column(const Shared&, int i) { return spread(i % kLine, threadIdx.x % 16); }

  // The tile times `factor`. It is zero past its edges, unless a factor is not finite. The block
  // must have met at a barrier since the last call.
  GRADVAR_DEVICE Entries<T, Side> multiply(Shared& shared, const Product& job,
                                           const Reading& reading, const Stretch& stretch,
                                           double factor) {
    start_stretch(shared, job, stretch, job.left.positions.length);
    Entries<T, Side> sums = {};
    for (i64 start = 0; start < shared.depth; start += kSlab) {
      const int first = static_cast<int>(start) & (kLocated - 1);
      if (first == 0) {
        locate_positions(shared, job, stretch.target, job.left.positions.length, factor);
      }
      __syncthreads();  // the places are written, and the previous slabs are used up
      const int slab = static_cast<int>(lesser<i64>(kSlab, shared.depth - start));
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        load_slab(shared, job, reading.loadings[side], side, first, slab);
      }
      __syncthreads();  // the slabs are loaded
#pragma unroll 4
      for (int k = 0; k < slab; ++k) {
        T left[kLine / kRun][kRun], right[kLine / kRun][kRun];
        GRADVAR_UNROLL_HOT
        for (int run = 0; run < kLine / kRun; ++run) {
          load_packets(left[run], &shared.slabs[0][k][row(shared, run * kRun * kLine)]);
          load_packets(right[run], &shared.slabs[1][k][column(shared, run * kRun)]);
        }
        GRADVAR_UNROLL_HOT
        for (int i = 0; i < kLine * kLine; ++i) {
          const int r = i / kLine, c = i % kLine;
          sums.at[i] += left[r / kRun][r % kRun] * right[c / kRun][c % kRun];
        }
      }
    }
    return sums;
  }

  // To a matrix whose rows lie `stride` apart.
  GRADVAR_DEVICE void store(const Shared& shared, const Entries<T, Side>& sums, T* corner,
                            i64 stride, bool accumulate) {
#pragma unroll
    for (int i = 0; i < kLine * kLine; i += kRun) {
      const int r = row(shared, i), c = column(shared, i);
      Packet<T> values;
#pragma unroll
      for (int k = 0; k < kRun; ++k) values.at[k] = sums.at[i + k];
      if (r < shared.tile.rows && c < shared.tile.columns) {
        put_packet(corner + r * stride + c, values, shared.tile.columns - c, accumulate);
      }
    }
  }
};

}  // namespace gradvar::product
