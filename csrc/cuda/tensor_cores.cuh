// The tensor-core instructions of compute capability 8.0. All lanes of a warp make each call
// together. The emulator has these functions of its own.
//
// Operands are made of matrices of 8 lines of 16 bytes. Lane l holds word l % 4 of line l / 4.
#pragma once

#include "core/view.h"
#include "cuda/device.cuh"

namespace gradvar {

// Lane l gives the address, in shared memory, of line l % 8 of matrix l / 8. `Transposes` takes
// each for 8 x 8 elements of 16 bits.
template <bool Transposes>
GRADVAR_DEVICE void load_matrices(unsigned (&to)[4], const char* line);

// Adds the product of 16 rows and 8 columns, each a line of 32 bytes. In is Float16, Bfloat16, or
// float for TF32. The additions may round toward zero.
//
//   left    the first 16 bytes of rows 0 to 7 and of rows 8 to 15, and then their second 16
//   right   the first 16 bytes of the columns, and their second
//   sums    columns 2 (l % 4) and the next, of row l / 4 and then of row l / 4 + 8
template <class In>
GRADVAR_DEVICE void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned first_right,
                                 unsigned second_right);

// The bits of the nearest number with a 10-bit fraction. Tensor cores would cut the rest off.
GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits);

#ifdef __CUDACC__

template <bool Transposes>
GRADVAR_DEVICE void load_matrices(unsigned (&to)[4], const char* line) {
#define GRADVAR_LOAD(option)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
               : "r"(shared_address(line))                                               \
               : "memory")
  if constexpr (Transposes) {
    GRADVAR_LOAD(".trans");
  } else {
    GRADVAR_LOAD("");
  }
#undef GRADVAR_LOAD
}

template <class In>
constexpr bool kIsHalf = false;
template <>
constexpr bool kIsHalf<Float16> = true;

template <class In>
GRADVAR_DEVICE void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned first_right,
                                 unsigned second_right) {
#define GRADVAR_MULTIPLY(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                     \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first_right), \
                 "r"(second_right))
  if constexpr (kIsHalf<In>) {
    GRADVAR_MULTIPLY("m16n8k16", "f16");
  } else if constexpr (sizeof(In) == 2) {
    GRADVAR_MULTIPLY("m16n8k16", "bf16");
  } else {
    GRADVAR_MULTIPLY("m16n8k8", "tf32");
  }
#undef GRADVAR_MULTIPLY
}

GRADVAR_DEVICE unsigned rounded_to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
  return bits;
}

#endif

}  // namespace gradvar
