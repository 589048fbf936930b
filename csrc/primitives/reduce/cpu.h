// The reduction kernels that are compiled once per instruction set.
#pragma once

#include "cpu/isa.h"
#include "primitives/reduce/params.h"

namespace gradvar {
namespace reduce {

// Tiles are aligned in the model's parameter index, so none wraps around the buckets. Their
// running sums fit in L1.
constexpr i64 kTile = 1024;
constexpr i64 kLongestRun = 8;  // tiles that are read side by side

// The extra line keeps the four arrays in different cache sets.
struct alignas(64) TileSums {
  double shift[kTile + 8], sum[kTile + 8], squares[kTile + 8];
  double weight[kTile + 8];  // in the groups: the sign times the scale
};

// Strided input is copied through a block of this size.
constexpr i64 kStagedRows = 256, kStagedColumns = 64;
constexpr i64 kStagingDoubles = (kStagedRows + 16) * kStagedColumns;

// With at most one row in each group there is nothing to add up first, and no tile keeps sums.
GRADVAR_INLINE bool has_few_rows(const Fold& job) {
  return job.groups.sums && job.samples <= kGroups && is_contiguous(job.rows, job.rows.features);
}

}  // namespace reduce

// One slab of `count` tiles from the column `start` on, which is negative if the first is cut
// short. Adds to energies[tile][group]. More than one tile needs contiguous rows.
GRADVAR_PER_ISA(void fold_tiles(const reduce::Fold& job, i64 slab, i64 start, i64 count,
                                double* energies, reduce::TileSums* tiles, double* staging))
// One segment of the rows first..first + count - 1.
GRADVAR_PER_ISA(void norms_of_rows(const reduce::RowNorms& job, i64 segment, i64 first, i64 count,
                                   double* staging))

}  // namespace gradvar
