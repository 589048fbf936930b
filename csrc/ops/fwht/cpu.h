// The transform's kernels that are compiled once per instruction set.
#pragma once

#include "cpu/isa.h"
#include "ops/fwht/params.h"

namespace gradvar {
namespace fwht {

// Groups up to this size are transformed within L1.
constexpr i64 kBlockBytes = 16 << 10;

// How many of a large group's levels its last sweep through memory does. At most three: its
// rows share a cache set, and more than eight would evict each other between load and store.
GRADVAR_INLINE int last_sweep_levels(int levels, i64 group_bytes) {
  const int outside = lesser(levels, ceil_log2(ceil_div(group_bytes, kBlockBytes)));
  return static_cast<int>(ceil_div(outside, ceil_div(outside, 3)));
}

}  // namespace fwht

// These two take float32 or float64. All of `job`:
GRADVAR_PER_ISA(void fwht_groups(const fwht::Dense& job))
// The first `columns` of the width, for one group and as many levels as one sweep does:
GRADVAR_PER_ISA(void fwht_columns(const fwht::Dense& job, i64 columns))

// Between float32 and a 16-bit dtype.
GRADVAR_PER_ISA(void fwht_widen(const void* from, Dtype dtype, i64 count, float* to))
GRADVAR_PER_ISA(void fwht_narrow(const float* from, i64 count, Dtype dtype, void* to))

}  // namespace gradvar
