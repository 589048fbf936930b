// The register tile of a matrix product.
#pragma once

#include "cpu/vector.h"

namespace gradvar::GRADVAR_ISA {

// The sums, one row of the right factor and one broadcast fill the register file.
constexpr int kProductRows = 6, kProductVectors = kRegisters / 8;

template <class T>
constexpr int kProductColumns = kProductVectors * kLanes<T>;

template <class T>
using ProductTile = Vector<T>[kProductRows][kProductVectors];

// sums[r] += sum over k < depth of left[r][k * left_step] * (row k of right).
template <class T>
GRADVAR_INLINE void multiply_tile(ProductTile<T>& sums, const T* const (&left)[kProductRows],
                                  i64 left_step, const T* right, i64 right_step, i64 depth) {
  _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; ++k) {
    Vector<T> row[kProductVectors];
    GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) {
      row[v] = load(right + k * right_step + v * kLanes<T>);
    }
    GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) {
      const Vector<T> factor = splat(left[r][k * left_step]);
      GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) sums[r][v] += factor * row[v];
    }
  }
}

}  // namespace gradvar::GRADVAR_ISA
