// The engine that multiplies a tile on tensor cores. The warps stand in 2 rows of 4, and each keeps
// some fragments of the tile. The next slab is on its way into registers while one is multiplied.
#pragma once

#include "cuda/fragments.cuh"
#include "primitives/product/cuda_tile.cuh"

namespace gradvar::product {

// One factor's part of a slab, between its load and its store: 2 runs of 16 bytes, or single
// elements. Those are not packed, because that would wait for them.
struct Staged {
  unsigned words[kTensorSlabBytes / kThreads / 2];
};

template <int Power>
constexpr int kBitsOf = 1 + kBitsOf<Power / 2>;
template <>
constexpr int kBitsOf<1> = 0;

// `Bits` stands for an element of its size.
template <class Bits, int Side>
struct TensorSlab {
  static constexpr int kDepth = kTensorSlabBytes / Side / sizeof(Bits), kRun = 16 / sizeof(Bits);
  static_assert(kLocated % kDepth == 0);

  // The padding sends the lines of a fragment to different banks.
  GRADVAR_DEVICE constexpr int stride(bool along_depth) {
    return along_depth ? kDepth + kRun : Side + 8;
  }
  GRADVAR_DEVICE constexpr int index(bool along_depth, int k, int feature) {
    return along_depth ? feature * stride(true) + k : k * stride(false) + feature;
  }

  // Adjacent threads take runs of `Size` that are adjacent in memory, on lines that lie `step`
  // apart.
  template <int Size>
  struct Share {
    static constexpr int kRuns = kDepth * Side / Size / kThreads, kWords = Size == 1 ? 1 : 4;
    bool is_of_features;
    int along, line, step;

    __device__ __forceinline__ explicit Share(Loading loading)
        : is_of_features(is_along_features(loading)) {
      // As a division, this choice of two constants would be a real one, in the main loop.
      const int bits = is_of_features ? kBitsOf<Side> : kBitsOf<kDepth>;
      const int element = threadIdx.x * Size;
      along = element & ((1 << bits) - 1);
      line = element >> bits;
      step = kThreads * Size >> bits;
    }
  };

  template <int Size, bool Windowed>
  GRADVAR_DEVICE void load_runs(Staged& to, const TensorShared<Side>& shared, const View& view,
                                Loading loading, int side, int first) {
    const Share<Size> share(loading);
    const int features = static_cast<int>(side ? shared.tile.columns : shared.tile.rows);
    const Place *positions = shared.positions[side] + first, *columns = shared.features[side];
    const Place own = (share.is_of_features ? columns : positions)[share.along];
    const Place* others = share.is_of_features ? positions : columns;
    const int lines = share.is_of_features    ? (share.along < features ? kDepth : 0)
                      : own.offset != kAbsent ? features
                                              : 0;
#pragma unroll
    for (int j = 0; j < share.kRuns; ++j) {
      const Place& other = others[share.line + j * share.step];
      bool inside = (share.line + j * share.step < lines) & (other.offset != kAbsent);
      if (Windowed && inside) inside = is_within_input(view, own, other);
      const char* address = view.data + (own.offset - view.origin + other.offset);
      if constexpr (Size == 1) {
        to.words[j] = inside ? widened<Bits>(address) : 0;
      } else {
        const auto run = run_at<unsigned, 4>(address, inside);
#pragma unroll
        for (int i = 0; i < 4; ++i) to.words[4 * j + i] = run.values[i];
      }
    }
  }

  GRADVAR_DEVICE void load(Staged& to, const TensorShared<Side>& shared, const View& view,
                           Loading loading, int side, int first) {
    if (is_in_runs(loading)) {
      load_runs<kRun, false>(to, shared, view, loading, side, first);
    } else if (view.windowed) {
      load_runs<1, true>(to, shared, view, loading, side, first);
    } else {
      load_runs<1, false>(to, shared, view, loading, side, first);
    }
  }

  // Runs lie in the slab's own direction.
  template <int Size>
  GRADVAR_DEVICE void store_runs(const Staged& from, Bits* slab, Loading loading,
                                 bool along_depth) {
    const Share<Size> share(loading);
    const bool is_across = share.is_of_features == along_depth;
    const int line_stride = is_across ? 1 : stride(along_depth);
    slab += share.line * line_stride + share.along * (is_across ? stride(along_depth) : 1);
#pragma unroll
    for (int j = 0; j < share.kRuns; ++j, slab += share.step * line_stride) {
      Run<unsigned, share.kWords> run;
#pragma unroll
      for (int i = 0; i < share.kWords; ++i) {
        const unsigned word = from.words[share.kWords * j + i];
        run.values[i] = sizeof(Bits) == 4 ? rounded_to_tf32(word) : word;
      }
      if constexpr (Size == 1) {
        *slab = static_cast<Bits>(run.values[0]);
      } else {
        *reinterpret_cast<decltype(run)*>(slab) = run;
      }
    }
  }

  GRADVAR_DEVICE void store(const Staged& from, char* slab, Loading loading, bool along_depth) {
    Bits* to = reinterpret_cast<Bits*>(slab);
    is_in_runs(loading) ? store_runs<kRun>(from, to, loading, along_depth)
                        : store_runs<1>(from, to, loading, along_depth);
  }
};

template <int Side = kSide<float>>
struct TensorEngine {
  using Value = float;
  using Shared = TensorShared<Side>;
  using Sums = Entries<float, Side>;
  static constexpr int kSide = Side;
  static constexpr int kDown = Side / 2 / kFragmentSide, kAcross = Side / 4 / kFragmentSide;

  // Finds which entries of a fragment each lane has, by loading one that holds their numbers.
  GRADVAR_DEVICE void prepare(Shared& shared) {
    static_assert(kThreads == kFragmentSide * kFragmentSide);
    float* numbers = reinterpret_cast<float*>(shared.slabs[0]);
    numbers[threadIdx.x] = static_cast<float>(threadIdx.x);
    __syncthreads();  // the numbers are written
    if (threadIdx.x >= kWarp) return;
    SumFragment cells;
    load_fragment(cells, numbers);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      shared.cells[threadIdx.x][i] = static_cast<unsigned char>(cells.at[i]);
    }
  }

  GRADVAR_DEVICE int first_row(int down) {
    return (threadIdx.x / kWarp / 4 * kDown + down) * kFragmentSide;
  }
  GRADVAR_DEVICE int first_column(int across) {
    return (threadIdx.x / kWarp % 4 * kAcross + across) * kFragmentSide;
  }
  GRADVAR_DEVICE int row(const Shared& shared, int i) {
    return first_row(i / 8 / kAcross) + shared.cells[threadIdx.x % kWarp][i % 8] / kFragmentSide;
  }
  GRADVAR_DEVICE int column(const Shared& shared, int i) {
    return first_column(i / 8 % kAcross) + shared.cells[threadIdx.x % kWarp][i % 8] % kFragmentSide;
  }

  // Tensor cores round toward zero, which would shrink a long sum. So each slab starts from zero,
  // and an ordinary multiply-add, which also applies its weight, takes it from there.
  template <class In, bool AlongDepth, class Slab>
  GRADVAR_DEVICE void add_slab(Sums& sums, const Shared& shared, float weight) {
    constexpr int kStep = kFragmentDepth<In>, kSteps = Slab::kDepth / kStep;
    const auto load = [&](auto& fragments, int side, int feature) {
      const In* slab = reinterpret_cast<const In*>(shared.slabs[side]);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load_fragment(fragments[step], slab + Slab::index(AlongDepth, step * kStep, feature),
                      Slab::stride(AlongDepth));
      }
    };
    OperandFragment<In, false, AlongDepth> right[kAcross][kSteps];
#pragma unroll
    for (int across = 0; across < kAcross; ++across) load(right[across], 1, first_column(across));
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      OperandFragment<In, true, AlongDepth> left[kSteps];
      load(left, 0, first_row(down));
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        SumFragment part = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          multiply_add(part, left[step], right[across][step]);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums.at[(down * kAcross + across) * 8 + i] += weight * part.at[i];
      }
    }
  }

  template <class Bits>
  GRADVAR_DEVICE void add_slabs(Sums& sums, Shared& shared, const Product& job,
                                const Reading& reading, const Stretch& stretch, double factor) {
    using Slab = TensorSlab<Bits, Side>;
    const auto add_as = [&](auto type, float weight) {
      reading.along_depth ? add_slab<decltype(type), true, Slab>(sums, shared, weight)
                          : add_slab<decltype(type), false, Slab>(sums, shared, weight);
    };
    // A slab has one weight, so with weights no two pieces share one.
    const i64 length =
        round_up(job.left.positions.length, stretch.target.weights ? Slab::kDepth : 1);
    if (threadIdx.x == 0) shared.is_spoiled = false;
    start_stretch(shared, job, stretch, length);

    const i64 depth = shared.depth;
    Staged staged[2] = {};
    float next_weight = 0;
    for (i64 next = 0; next < depth + Slab::kDepth; next += Slab::kDepth) {
      const int first = static_cast<int>(next) & (kLocated - 1);
      if (next > 0) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          Slab::store(staged[side], shared.slabs[side], reading.loadings[side],
                      reading.along_depth);
        }
      }
      if (first == 0 && next < depth) {
        const double weight = locate_positions(shared, job, stretch.target, length, factor);
        if (weight != weight) shared.is_spoiled = true;
      }
      __syncthreads();  // the slabs are stored, and the next ones located
      const float weight = next_weight;
      if (next < depth) {
        Slab::load(staged[0], shared, job.left, reading.loadings[0], 0, first);
        Slab::load(staged[1], shared, job.right, reading.loadings[1], 1, first);
        next_weight =
            shared.is_spoiled ? static_cast<float>(not_a_number()) : shared.weights[first];
      }
      if (next > 0) {
        if constexpr (sizeof(Bits) == 4) {
          add_as(float{}, weight);
        } else {
          reading.operand == Operand::kFloat16 ? add_as(Float16{}, weight)
                                               : add_as(Bfloat16{}, weight);
        }
      }
      __syncthreads();  // the slabs and the places are used up
    }
  }

  GRADVAR_DEVICE Sums multiply(Shared& shared, const Product& job, const Reading& reading,
                               const Stretch& stretch, double factor) {
    Sums sums = {};
    reading.operand == Operand::kTf32
        ? add_slabs<unsigned>(sums, shared, job, reading, stretch, factor)
        : add_slabs<unsigned short>(sums, shared, job, reading, stretch, factor);
    return sums;
  }

  GRADVAR_DEVICE void store(const Shared& shared, const Sums& sums, float* corner, i64 stride,
                            bool accumulate) {
    // All loads come first, or each would wait for the store before it.
    Sums earlier = {};
    if (accumulate) {
      for_own_entries<TensorEngine>(
          shared, [&](int i, int r, int c) { earlier.at[i] = corner[r * stride + c]; });
    }
    for_own_entries<TensorEngine>(
        shared, [&](int i, int r, int c) { corner[r * stride + c] = earlier.at[i] + sums.at[i]; });
  }
};

}  // namespace gradvar::product
