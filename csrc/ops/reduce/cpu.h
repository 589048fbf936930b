// The reduction kernels that are compiled once per instruction set.
#pragma once

#include "cpu/isa.h"
#include "ops/reduce/params.h"

namespace gradvar {
namespace reduce {

// Tiles are aligned in the model's parameter index, so none wraps around the buckets. Their
// running sums fit in L1.
constexpr i64 kTile = 1024;

// Strided input is copied through a block of this size.
constexpr i64 kStagedRows = 256, kStagedColumns = 64;
constexpr i64 kStagingDoubles = (kStagedRows + 16) * kStagedColumns;

}  // namespace reduce

// One slab of the columns first..first + count - 1. Adds to the task's `energies`.
GRADVAR_PER_ISA(void fold_tile(const reduce::Fold& job, i64 slab, i64 first, i64 count,
                               double* energies, double* staging))
// One segment of the rows first..first + count - 1.
GRADVAR_PER_ISA(void norms_of_rows(const reduce::RowNorms& job, i64 segment, i64 first, i64 count,
                                   double* staging))

}  // namespace gradvar
