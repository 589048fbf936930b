// Reading input of any dtype, with several loads in flight at once.
#pragma once

#include "core/view.h"
#include "cuda/device.cuh"

namespace gradvar {

// Adjacent elements that one load fetches, from a multiple of their size.
template <class In, int Count, bool Paired = sizeof(In) == 2 && Count % 2 == 0>
struct alignas(Count * sizeof(In)) Run {
  In values[Count];
  __device__ __forceinline__ auto operator[](int i) const { return value_of(values[i]); }
};

// 16-bit elements stay two to a register until they are used.
template <class In, int Count>
struct alignas(2 * Count) Run<In, Count, true> {
  unsigned pairs[Count / 2];
  __device__ __forceinline__ float operator[](int i) const {
    return value_of(In{static_cast<unsigned short>(pairs[i / 2] >> i % 2 * 16)});
  }
};

template <class In, int Count>
GRADVAR_DEVICE Run<In, Count> run_at(const char* address, bool wanted = true) {
  Run<In, Count> run = {};
  if (wanted) run = *reinterpret_cast<const Run<In, Count>*>(address);
  return run;
}

// A run from any element on, by loads of the one or two aligned runs that it lies in. It is put
// together only when it is asked for, because that waits for them.
template <class In, int Count>
class UnalignedRun {
 public:
  // Returns the shift, in bytes, of which `get` reads the lowest five bits.
  __device__ __forceinline__ int load(const char* address, bool wanted) {
    const int shift = static_cast<int>(reinterpret_cast<u64>(address) % kBytes);
    const auto first = run_at<unsigned, kWords>(address - shift, wanted);
    const auto second = run_at<unsigned, kWords>(address - shift + kBytes, wanted && shift);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words_[i] = first.values[i], words_[kWords + i] = second.values[i];
    return shift;
  }

  __device__ __forceinline__ Run<In, Count> get(int shift) const {
    unsigned words[2 * kWords];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) words[i] = words_[i];
    move_down<kWords / 2>(words, shift);
    Run<unsigned, kWords> run;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      run.values[i] =
          sizeof(In) == 2 ? __funnelshift_r(words[i], words[i + 1], 8 * shift) : words[i];
    }
    Run<In, Count> elements;
    GRADVAR_MEMCPY(&elements, &run, kBytes);
    return elements;
  }

 private:
  static constexpr int kBytes = Count * sizeof(In), kWords = kBytes / 4;

  // Registers cannot be indexed, so the words move by each bit of the shift in turn.
  template <int Step>
  GRADVAR_DEVICE void move_down(unsigned (&words)[2 * kWords], int shift) {
    if constexpr (Step > 0) {
#pragma unroll
      for (int i = 0; i < kWords + Step; ++i) {
        const unsigned own = words[i], later = words[i + Step];
        words[i] = shift & 4 * Step ? later : own;
      }
      move_down<Step / 2>(words, shift);
    }
  }

  unsigned words_[2 * kWords];
};

// A single element has a register of its own, as packing two would wait for them.
template <class In>
class UnalignedRun<In, 1> {
 public:
  __device__ __forceinline__ int load(const char* address, bool wanted) {
    bits_ = 0;
    if (!wanted) return 0;
    if constexpr (sizeof(In) > 2) {
      bits_ = *reinterpret_cast<const Bits*>(address);
    } else {
#ifdef __CUDA_ARCH__  // the load itself widens it
      asm volatile("ld.global.u16 %0, [%1];"
                   : "=r"(bits_)
                   : "l"(__cvta_generic_to_global(address)));
#else
      bits_ = *reinterpret_cast<const unsigned short*>(address);
#endif
    }
    return 0;
  }

  __device__ __forceinline__ Run<In, 1> get(int) const {
    if constexpr (sizeof(In) > 2) {
      return {{bit_cast<In>(bits_)}};
    } else {
      return {{In{static_cast<unsigned short>(bits_)}}};
    }
  }

 private:
  using Bits = Word<decltype(value_of(In{}))>;
  Bits bits_;
};

// An equal run from each address. A null one reads as 0.
template <class T, int Total, int Count>
GRADVAR_DEVICE void gather(T (&to)[Total], const char* const (&from)[Count], Dtype dtype) {
  constexpr int kSize = Total / Count;
  with_storage(dtype, [&](auto type) {
    Run<decltype(type), kSize> loaded[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) loaded[i] = run_at<decltype(type), kSize>(from[i], from[i]);
#pragma unroll
    for (int i = 0; i < Total; ++i) to[i] = static_cast<T>(loaded[i / kSize][i % kSize]);
  });
}

}  // namespace gradvar
