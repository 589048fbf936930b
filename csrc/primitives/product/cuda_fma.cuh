// The engine that multiplies a tile with ordinary multiply-adds, from factors of any dtype.
#pragma once

#include "primitives/product/cuda_general.cuh"
#include "primitives/product/cuda_strided.cuh"

namespace gradvar::product {

// Its lines always run along the features. The general loop puts the weights into the left one.
template <class T, int Side>
struct FmaSlab : FmaShape<T, Side> {
  using Element = T;
  static constexpr bool kPrefetches = false;

  GRADVAR_DEVICE int offset(bool, int k, int feature) {
    return k * FmaShape<T, Side>::kLineBytes + feature * static_cast<int>(sizeof(T));
  }

  template <class Body>
  GRADVAR_DEVICE void with_element(Dtype dtype, Body body) {
    with_storage(dtype, body);
  }

  template <class In, int Size>
  GRADVAR_DEVICE void store(char* slab, bool, int line, int along, bool along_depth,
                            const Run<In, Size>& run, const T* weights) {
    Run<T, Size> values;
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      const int k = along_depth ? along + i : line;
      values.values[i] = static_cast<T>(run[i]) * (weights ? weights[k] : 1);
      if (along_depth) *reinterpret_cast<T*>(slab + offset(false, k, line)) = values.values[i];
    }
    if (!along_depth) *reinterpret_cast<Run<T, Size>*>(slab + offset(false, line, along)) = values;
  }
};

// A thread's entries are runs of 16 bytes in each direction, which lie 16 runs apart.
template <class T, int Side = kSide<T>>
struct FmaEngine : FmaShape<T, Side> {
  using Shared = EngineShared<FmaShape<T, Side>>;
  using Sums = Entries<FmaShape<T, Side>>;
  using Slab = FmaSlab<T, Side>;
  static constexpr int kRun = Packet<T>::kSize, kLine = Side / 16, kStoredAtOnce = kRun;

  GRADVAR_DEVICE int spread(int index, int thread) {
    return (index / kRun * 16 + thread) * kRun + index % kRun;
  }
  GRADVAR_DEVICE int row(unsigned thread, int i) { return spread(i / kLine, thread / 16); }
  GRADVAR_DEVICE int column(unsigned thread, int i) { return spread(i % kLine, thread % 16); }

  GRADVAR_DEVICE void add_summand(Sums& sums, const char* lefts, const char* rights, int k) {
    T left[kLine / kRun][kRun], right[kLine / kRun][kRun];
    const auto at = [&](const char* slab, int thread, int run) {
      return reinterpret_cast<const T*>(slab + 16 * thread +
                                        Slab::offset(false, k, spread(run * kRun, 0)));
    };
    GRADVAR_UNROLL_HOT
    for (int run = 0; run < kLine / kRun; ++run) {
      load_packets(left[run], at(lefts, threadIdx.x / 16, run));
      load_packets(right[run], at(rights, threadIdx.x % 16, run));
    }
    GRADVAR_UNROLL_HOT
    for (int i = 0; i < kLine * kLine; ++i) {
      const int r = i / kLine, c = i % kLine;
      sums.at[i] += left[r / kRun][r % kRun] * right[c / kRun][c % kRun];
    }
  }

  GRADVAR_DEVICE Sums multiply(Shared& shared, const Product& job, const Reading& reading,
                               const Stretch& stretch, double factor) {
    Sums sums = {};
    if (reading.is_strided) {  // so there are no weights
      strided_loop<Slab, false>(shared, job, reading, stretch, 1, [&](auto lefts, auto rights, T) {
#pragma unroll
        for (int k = 0; k < Slab::kDepth; ++k) add_summand(sums, lefts, rights, k);
      });
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) sums.at[i] *= static_cast<T>(factor);
      return sums;
    }
    general_loop<Slab, false>(shared, job, reading, stretch, factor,
                              [&](auto lefts, auto rights, int depth, T) {
#pragma unroll 4
                                for (int k = 0; k < depth; ++k) add_summand(sums, lefts, rights, k);
                              });
    return sums;
  }
};

}  // namespace gradvar::product
