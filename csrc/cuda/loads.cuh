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

// The load widens it. A conversion after the load would wait for it.
template <class Bits>
GRADVAR_DEVICE unsigned widened(const char* address) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Bits) == 2) {
    unsigned word;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(__cvta_generic_to_global(address)));
    return word;
  } else
#endif
    return *reinterpret_cast<const Bits*>(address);
}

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
