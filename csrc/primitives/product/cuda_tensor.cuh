// The engine that multiplies a tile on tensor cores. The warps stand in two rows, and each has 32
// columns.
#pragma once

#include "cuda/tensor_cores.cuh"
#include "primitives/product/cuda_general.cuh"
#include "primitives/product/cuda_strided.cuh"

namespace gradvar::product {

// It holds the factors' own bits, so `In` stands for any element of its size.
template <class In, int Side, int SlabBytes>
struct TensorSlab : TensorShape<Side> {
  using Element = In;
  static constexpr int kBytes = sizeof(In), kRun = 16 / kBytes;
  static constexpr int kDepth = SlabBytes / Side / kBytes;
  static constexpr bool kPrefetches = TensorShape<Side>::kResidentBlocks == 1;

  // The swizzle sends the same run of eight adjacent lines to different banks.
  GRADVAR_DEVICE int offset(bool along_depth, int line, int i) {
    static_assert(lesser(kDepth, Side) * kBytes >= 128);
    return line * (along_depth ? kDepth : Side) * kBytes + (i * kBytes ^ (line & 7) * 16);
  }

  template <class Body>
  GRADVAR_DEVICE void with_element(Dtype, Body body) {
    body(In{});
  }

  // Only single elements may come in the other direction.
  template <int Size>
  GRADVAR_DEVICE void store(char* slab, bool along_depth, int line, int along, bool run_along_depth,
                            const Run<In, Size>& run, const float*) {
    const bool is_across = Size == 1 && run_along_depth != along_depth;
    slab += offset(along_depth, is_across ? along : line, is_across ? line : along);
    *reinterpret_cast<Run<In, Size>*>(slab) = run;
  }

  // offset(line + more_lines, i + more), where the second of each pair is a constant that shares no
  // bit with the first. In this form the compiler needs few registers for all of a slab's loads.
  GRADVAR_DEVICE int offset(bool along_depth, int line, int i, int more_lines, int more) {
    constexpr int kSwizzled = 7 * 16;
    const int constant = offset(along_depth, more_lines, more);
    return (offset(along_depth, line, i) ^ (constant & kSwizzled)) + (constant & ~kSwizzled);
  }

  // Four matrices, each of 8 features and a run of summands: 16 features and two runs of the left
  // factor, or four runs of the right one. `feature` counts from the warp's `first`.
  template <bool AlongDepth, bool IsLeft>
  GRADVAR_DEVICE void load(unsigned (&to)[4], const char* slab, int lane, int first, int feature,
                           int run) {
    const auto feature_of = [](int matrix) { return IsLeft ? matrix % 2 * 8 : 0; };
    const auto run_of = [](int matrix) { return IsLeft ? matrix / 2 : matrix; };
    const int own_feature = first + feature_of(lane / 8), k = run_of(lane / 8) * kRun;
    if constexpr (AlongDepth) {
      load_matrices<false>(to, slab + offset(true, own_feature + lane % 8, k, feature, run * kRun));
    } else if constexpr (kBytes == 2) {
      load_matrices<true>(to, slab + offset(false, k + lane % 8, own_feature, run * kRun, feature));
    } else {
      // No instruction transposes words. The order of summands is free, so two runs take turns at
      // eight lines, which keeps the lanes in different banks.
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const int own_run = run + run_of(matrix);
        to[matrix] = *reinterpret_cast<const unsigned*>(
            slab + offset(false, lane % 4 * 2, first + lane / 4, own_run / 2 * 8 + own_run % 2,
                          feature + feature_of(matrix)));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * (kBytes == 4); ++i) to[i] = rounded_to_tf32(to[i]);
  }
};

// Written plainly, the same additions in several branches are moved to where those meet, and all
// their summands then need registers at once.
GRADVAR_DEVICE void add_weighted(float& sum, float weight, float summand) {
#ifdef __CUDA_ARCH__
  asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(weight), "f"(summand));
#else
  sum += weight * summand;
#endif
}

template <int Side = kSide<float>>
struct TensorEngine : TensorShape<Side> {
  using Shared = EngineShared<TensorShape<Side>>;
  using Sums = Entries<TensorShape<Side>>;
  static constexpr int kRun = 2, kStoredAtOnce = 16;
  static constexpr int kDown = Side / 2 / 16, kAcross = 4;  // a warp's blocks of 16 x 8

  GRADVAR_DEVICE int first_row(unsigned thread, int down) {
    return (thread / Side * kDown + down) * 16;
  }
  GRADVAR_DEVICE int first_column(unsigned thread, int across) {
    return (thread % Side / kWarp * kAcross + across) * 8;
  }
  GRADVAR_DEVICE int row(unsigned thread, int i) {
    return first_row(thread, i / 4 / kAcross) + thread % kWarp / 4 + i / 2 % 2 * 8;
  }
  GRADVAR_DEVICE int column(unsigned thread, int i) {
    return first_column(thread, i / 4 % kAcross) + thread % 4 * 2 + i % 2;
  }

  // Tensor cores round toward zero, which would shrink a long sum. So each slab starts from zero,
  // and an ordinary multiply-add, which also applies its weight, takes it from there. A second set
  // of all the sums would not fit the registers, so the blocks are finished a few at a time.
  template <class In, bool AlongDepth, class Slab>
  GRADVAR_DEVICE void add_slab(Sums& sums, const char* lefts, const char* rights, float weight,
                               unsigned thread) {
    constexpr int kSteps = Slab::kDepth / Slab::kRun / 2, kAtOnce = 4 / kDown;
    const int lane = thread % kWarp, row = first_row(thread, 0), column = first_column(thread, 0);
    unsigned left[4], right[kSteps / 2][kAcross][4];
#pragma unroll
    for (int top = 0; top < kDown; top += kAtOnce) {
      float parts[kAtOnce][kAcross][4] = {};
#pragma unroll
      for (int i = 0; i < kSteps * kAtOnce * kAcross; ++i) {
        const int step = i / kAcross / kAtOnce, down = i / kAcross % kAtOnce, across = i % kAcross;
        auto& own = right[step / 2][across];
        if (across == 0)
          Slab::template load<AlongDepth, true>(left, lefts, lane, row, 16 * (top + down),
                                                2 * step);
        if (top + down == 0 && step % 2 == 0) {
          Slab::template load<AlongDepth, false>(own, rights, lane, column, 8 * across, 2 * step);
        }
        multiply_add<In>(parts[down][across], left, own[step % 2 * 2], own[step % 2 * 2 + 1]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kAcross * 4; ++i) {
        add_weighted(sums.at[top * kAcross * 4 + i], weight,
                     parts[i / 4 / kAcross][i / 4 % kAcross][i % 4]);
      }
    }
  }

  // For operands as large as `Bits`: body(a value of their type, the slabs' Direction).
  template <bool AlongDepth>
  struct Direction {
    static constexpr bool kAlongDepth = AlongDepth;
  };
  template <class Bits, class Body>
  GRADVAR_DEVICE void with_operands(const Reading& reading, Body body) {
    const auto with_direction = [&](auto type) {
      reading.along_depth ? body(type, Direction<true>{}) : body(type, Direction<false>{});
    };
    if constexpr (sizeof(Bits) == 4) {
      with_direction(float{});
    } else {
      reading.operand == Operand::kFloat16 ? with_direction(Float16{}) : with_direction(Bfloat16{});
    }
  }

  template <class Bits>
  GRADVAR_DEVICE Sums multiply_as(Shared& shared, const Product& job, const Reading& reading,
                                  const Stretch& stretch, double factor) {
    using Slab = TensorSlab<Bits, Side, TensorShape<Side>::kSlabBytes>;
    using GeneralSlab = TensorSlab<Bits, Side, 128 * Side>;  // it passes through registers
    Sums sums = {};
    if (reading.is_strided) {
      with_operands<Bits>(reading, [&](auto type, auto direction) {
        constexpr bool kAlongDepth = decltype(direction)::kAlongDepth;
        const unsigned thread = own_thread();
        strided_loop<Slab, kAlongDepth>(
            shared, job, reading, stretch, factor, [&](auto lefts, auto rights, float weight) {
              add_slab<decltype(type), kAlongDepth, Slab>(sums, lefts, rights, weight, thread);
            });
      });
      return sums;
    }
    general_loop<GeneralSlab, true>(
        shared, job, reading, stretch, factor, [&](auto lefts, auto rights, int, float weight) {
          with_operands<Bits>(reading, [&](auto type, auto direction) {
            add_slab<decltype(type), decltype(direction)::kAlongDepth, GeneralSlab>(
                sums, lefts, rights, weight, own_thread());
          });
        });
    return sums;
  }

  GRADVAR_DEVICE Sums multiply(Shared& shared, const Product& job, const Reading& reading,
                               const Stretch& stretch, double factor) {
    if constexpr (kIsBeforeAmpere) {  // plans do not ask for this
      __trap();
      return {};
    } else if (reading.operand == Operand::kTf32) {
      return multiply_as<float>(shared, job, reading, stretch, factor);
    } else {
      return multiply_as<Float16>(shared, job, reading, stretch, factor);
    }
  }
};

}  // namespace gradvar::product
