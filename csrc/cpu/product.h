// The register tile of a matrix product.
#pragma once

#include "cpu/vector.h"

namespace gradvar::GRADVAR_ISA {

// The sums, one row of the right factor and one broadcast fill the register file.
constexpr int kProductRows = 6, kProductVectors = kRegisters / 8;

template <class T>
constexpr int kProductColumns = kProductVectors * kLanes<T>;

// sums[r] += left(r) * right.
template <class T, int Rows, int Vectors, class Left>
GRADVAR_INLINE void multiply_step(Vector<T> (&sums)[Rows][Vectors], Left left, const T* right) {
  Vector<T> row[Vectors];
  GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(right + v * kLanes<T>);
  GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
    const Vector<T> factor = splat(left(r));
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * row[v];
  }
}

// sums[r] += sum over k < depth of left[r][left_offset(k)] * (row k of right).
template <class T, int Rows, int Vectors, class Offset>
GRADVAR_INLINE void multiply_tile(Vector<T> (&sums)[Rows][Vectors], const T* const (&left)[Rows],
                                  Offset left_offset, const T* right, i64 right_step, i64 depth) {
  _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; ++k) {
    multiply_step<T>(sums, [&](int r) { return left[r][left_offset(k)]; }, right + k * right_step);
  }
}

// body(row, vector), unrolled, so that sums indexed by them stay in registers.
template <int Vectors, class Body>
__attribute__((flatten)) GRADVAR_INLINE void for_tile(Body body) {
  GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) {
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

template <int Vectors, class T>
GRADVAR_INLINE void prefetch_tile(const T* corner, i64 stride) {
  GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) {
    GRADVAR_UNROLL for (int byte = 0; byte < Vectors * kVectorBytes; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(corner + r * stride) + byte);
    }
  }
}

}  // namespace gradvar::GRADVAR_ISA
