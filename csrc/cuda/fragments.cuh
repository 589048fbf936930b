// Tensor cores, through WMMA. A warp's lanes share a fragment in a way that is not defined, so all
// lanes must make each call together, with the same address. This is PTX because NVRTC has no
// <mma.h>. The emulator has these four functions of its own.
#pragma once

#include "core/view.h"
#include "cuda/device.cuh"

namespace gradvar {

constexpr int kFragmentSide = 16;

// An operand has 16 lines, each this deep. In is Float16, Bfloat16, or float for TF32.
template <class In>
constexpr int kFragmentDepth = 32 / sizeof(In);

// 16 x 16 sums.
struct SumFragment {
  float at[kFragmentSide * kFragmentSide / kWarp];
};

// With `AlongDepth`, memory runs along the axis that is summed over.
template <class In, bool IsLeft, bool AlongDepth>
struct OperandFragment {
  unsigned words[8];  // only Float16 has more than 4
};

// Addresses are in shared memory and multiples of 32 bytes. A stride counts elements, and is a
// multiple of 16 bytes.
template <class In, bool IsLeft, bool AlongDepth>
GRADVAR_DEVICE void load_fragment(OperandFragment<In, IsLeft, AlongDepth>& to, const In* from,
                                  int stride);
GRADVAR_DEVICE void load_fragment(SumFragment& to, const float* rows);

// sums[r][c] += the sum over k of left[r][k] * right[c][k]. The additions may round toward zero.
template <class In, bool AlongDepth>
GRADVAR_DEVICE void multiply_add(SumFragment& sums,
                                 const OperandFragment<In, true, AlongDepth>& left,
                                 const OperandFragment<In, false, AlongDepth>& right);

// The bits of the nearest number with a 10-bit fraction. Tensor cores would cut the rest off.
GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits);

#ifdef __CUDACC__

template <class In>
constexpr bool kIsHalf = false;
template <>
constexpr bool kIsHalf<Float16> = true;

// Plans do not ask older cards for the others.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasOnlyHalf = true;
#else
constexpr bool kHasOnlyHalf = false;
#endif

#define GRADVAR_FOUR(kind, a, i) kind(a[i]), kind(a[i + 1]), kind(a[i + 2]), kind(a[i + 3])
#define GRADVAR_EIGHT(kind, a) GRADVAR_FOUR(kind, a, 0), GRADVAR_FOUR(kind, a, 4)

GRADVAR_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

#define GRADVAR_LOAD(operand, layout)                                         \
  if constexpr (kIsHalf<In>) {                                                \
    asm volatile("wmma.load." operand ".sync.aligned." layout                 \
                 ".m16n16k16.shared.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], %9;" \
                 : GRADVAR_EIGHT("=r", to.words)                              \
                 : "r"(shared_address(from)), "r"(stride)                     \
                 : "memory");                                                 \
  } else if constexpr (kHasOnlyHalf) {                                        \
    __trap();                                                                 \
  } else if constexpr (sizeof(In) == 2) {                                     \
    asm volatile("wmma.load." operand ".sync.aligned." layout                 \
                 ".m16n16k16.shared.bf16 {%0,%1,%2,%3}, [%4], %5;"            \
                 : GRADVAR_FOUR("=r", to.words, 0)                            \
                 : "r"(shared_address(from)), "r"(stride)                     \
                 : "memory");                                                 \
  } else {                                                                    \
    asm volatile("wmma.load." operand ".sync.aligned." layout                 \
                 ".m16n16k8.shared.tf32 {%0,%1,%2,%3}, [%4], %5;"             \
                 : GRADVAR_FOUR("=r", to.words, 0)                            \
                 : "r"(shared_address(from)), "r"(stride)                     \
                 : "memory");                                                 \
  }

// The left operand is rows x depth, and the right one depth x columns.
template <class In, bool IsLeft, bool AlongDepth>
GRADVAR_DEVICE void load_fragment(OperandFragment<In, IsLeft, AlongDepth>& to, const In* from,
                                  int stride) {
  if constexpr (IsLeft && AlongDepth) {
    GRADVAR_LOAD("a", "row")
  } else if constexpr (IsLeft) {
    GRADVAR_LOAD("a", "col")
  } else if constexpr (AlongDepth) {
    GRADVAR_LOAD("b", "col")
  } else {
    GRADVAR_LOAD("b", "row")
  }
}

GRADVAR_DEVICE void load_fragment(SumFragment& to, const float* rows) {
  asm volatile(
      "wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], %9;"
      : GRADVAR_EIGHT("=f", to.at)
      : "r"(shared_address(rows)), "r"(kFragmentSide)
      : "memory");
}

#define GRADVAR_SUMS "{%0,%1,%2,%3,%4,%5,%6,%7}"
#define GRADVAR_MULTIPLY_FOURS(types)                                    \
  asm volatile("wmma.mma.sync.aligned." types " " GRADVAR_SUMS           \
               ", {%8,%9,%10,%11}, {%12,%13,%14,%15}, " GRADVAR_SUMS ";" \
               : GRADVAR_EIGHT("+f", sums.at)                            \
               : GRADVAR_FOUR("r", left.words, 0), GRADVAR_FOUR("r", right.words, 0))

#define GRADVAR_MULTIPLY(layouts)                                                                 \
  if constexpr (kIsHalf<In>) {                                                                    \
    asm volatile(                                                                                 \
        "wmma.mma.sync.aligned." layouts ".m16n16k16.f32.f32 " GRADVAR_SUMS                       \
        ", {%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19,%20,%21,%22,%23}, " GRADVAR_SUMS ";" \
        : GRADVAR_EIGHT("+f", sums.at)                                                            \
        : GRADVAR_EIGHT("r", left.words), GRADVAR_EIGHT("r", right.words));                       \
  } else if constexpr (kHasOnlyHalf) {                                                            \
    __trap();                                                                                     \
  } else if constexpr (sizeof(In) == 2) {                                                         \
    GRADVAR_MULTIPLY_FOURS(layouts ".m16n16k16.f32.bf16.bf16.f32");                               \
  } else {                                                                                        \
    GRADVAR_MULTIPLY_FOURS(layouts ".m16n16k8.f32.tf32.tf32.f32");                                \
  }

template <class In, bool AlongDepth>
GRADVAR_DEVICE void multiply_add(SumFragment& sums,
                                 const OperandFragment<In, true, AlongDepth>& left,
                                 const OperandFragment<In, false, AlongDepth>& right) {
  if constexpr (AlongDepth) {
    GRADVAR_MULTIPLY("row.col")
  } else {
    GRADVAR_MULTIPLY("col.row")
  }
}

GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
#endif
  return bits;
}

#endif

}  // namespace gradvar
