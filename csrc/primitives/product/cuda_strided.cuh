// The main loop for aligned, strided factors. Addresses only advance, and the next slabs are on
// their way to shared memory while one is multiplied.
#pragma once

#include "cuda/async_copy.cuh"
#include "primitives/product/cuda_tile.cuh"

namespace gradvar::product {

// A thread's part of one factor: the same 16 bytes of every kStep-th line.
template <class Slab, bool AlongDepth>
class Copier {
 public:
  // `start` is the first summand's first feature in the view, and `first` that of the tile.
  __device__ __forceinline__ Copier(const char* start, i64 line_stride, i64 first, i64 features)
      : step_(kStep * line_stride), features_(static_cast<int>(features)) {
    const unsigned thread = own_thread();
    line_ = thread / (kLength / kRun), along_ = thread % (kLength / kRun) * kRun;
    from_ = start + (line_ + (AlongDepth ? first : 0)) * line_stride +
            (along_ + (AlongDepth ? 0 : first)) * i64{sizeof(Element)};
  }

  // Past the `depth` that is left, and past the tile's features, the slab gets zeros.
  __device__ __forceinline__ void fetch(char* slab, int depth) {
    const bool is_wanted = along_ < (AlongDepth ? depth : features_);
    const int lines = is_wanted ? (AlongDepth ? features_ : depth) - line_ : 0;
    const char* from = from_;
#pragma unroll
    for (int later = 0; later < kLines; later += kStep, from = opaque(from + step_)) {
      start_copy(slab + Slab::offset(AlongDepth, line_ + later, along_), from, later < lines);
    }
    from_ = AlongDepth ? from_ + kLength * sizeof(Element) : from;
  }

 private:
  using Element = typename Slab::Element;
  static constexpr int kLength = AlongDepth ? Slab::kDepth : Slab::kSide;
  static constexpr int kLines = AlongDepth ? Slab::kSide : Slab::kDepth;
  static constexpr int kRun = Packet<Element>::kSize, kStep = Slab::kThreads / (kLength / kRun);
  static_assert(kLines % kStep == 0);

  int line_, along_;
  const char* from_;
  i64 step_;
  int features_;
};

// add(left slab, right slab, the sample's weight), for all of the stretch.
template <class Slab, bool AlongDepth, class Shared, class Add>
GRADVAR_DEVICE void strided_loop(Shared& shared, const Product& job, const Reading& reading,
                                 const Stretch& stretch, double factor, Add add) {
  constexpr int kStages = Slab::kStages;
  const Target& target = stretch.target;
  const i64 samples = samples_of(target, stretch.output);
  const i64 whole = (reading.joins_samples ? samples : 1) * job.left.positions.length;
  const int depth = uniform(static_cast<int>(lesser(whole - stretch.first, stretch.count)));
  const int turns = uniform(static_cast<int>(reading.joins_samples ? 1 : samples));
  __syncthreads();  // the stages are free
  for (int turn = 0; turn < turns; ++turn) {
    const i64 sample = stretch.output + turn * target.outputs;
    const auto copier = [&](const View& view, i64 line_stride, i64 first, i64 features) {
      const i64 skipped = stretch.first * (AlongDepth ? view.positions.stride[0] : line_stride);
      return Copier<Slab, AlongDepth>(view.data + sample * view.sample_stride + skipped,
                                      line_stride, first, features);
    };
    const Tile& tile = shared.tile;
    auto left = copier(job.left, reading.line_strides[0], tile.first_row, tile.rows);
    auto right = copier(job.right, reading.line_strides[1], tile.first_feature, tile.columns);
    const auto weight = static_cast<typename Slab::Value>(factor * weight_of(target, sample));
    const auto fetch = [&](int stage, int remaining) {
      left.fetch(shared.stages[stage][0], remaining);
      right.fetch(shared.stages[stage][1], remaining);
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, depth - stage * Slab::kDepth);
#pragma unroll 1
    for (int remaining = depth, stage = 0, used = kStages - 1; remaining > 0;
         remaining -= Slab::kDepth) {
      wait_for_copies<kStages - 2>();  // this thread's part of the stage
      __syncthreads();                 // the stage is whole, and the one before it is used up
      fetch(used, remaining - (kStages - 1) * Slab::kDepth);
      add(shared.stages[stage][0], shared.stages[stage][1], weight);
      used = stage;
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    wait_for_copies<0>();  // zeros are still on their way
    __syncthreads();       // the last stage is used up
  }
}

}  // namespace gradvar::product
