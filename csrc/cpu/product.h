// The register tile of a matrix product.
#pragma once

#include "cpu/vector.h"

namespace gradvar::GRADVAR_ISA {

// The sums, one row of the right factor and one broadcast fill the register file.
constexpr int kProductRows = 6, kProductVectors = kRegisters / 8;

template <class T>
constexpr int kProductColumns = kProductVectors * kLanes<T>;

// sums[r] += sum over k < depth of left[r][left_offset(k)] * (row k of right).
template <class T, int Rows, int Vectors, class Offset>
GRADVAR_INLINE void multiply_tile(Vector<T> (&sums)[Rows][Vectors], const T* const (&left)[Rows],
                                  Offset left_offset, const T* right, i64 right_step, i64 depth) {
  _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; ++k) {
    Vector<T> row[Vectors];
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
      row[v] = load(right + k * right_step + v * kLanes<T>);
    }
    GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vector<T> factor = splat(left[r][left_offset(k)]);
      GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * row[v];
    }
  }
}

}  // namespace gradvar::GRADVAR_ISA
