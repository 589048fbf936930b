// The jobs that touch every entry of a matrix, for rows first..end - 1.
#pragma once

#include "cpu/isa.h"
#include "ops/targets/jobs.h"

namespace gradvar {
namespace targets {

constexpr i64 kMostBlockTargets = 192, kColumnUnit = 32;

// Each group's sum of factor * slopes[n][h] * rows[n], for contiguous rows. With `left`, a sample's
// gradient is the outer product of that and its row. Only inner products of groups are wanted, so a
// group's sums are in the kernel's own order, with zeros that fill each row up to a multiple of
// kColumnUnit. On a GPU, a product and the rows' norms do this.
struct GroupSums {
  View left, rows, slopes;
  double factor;
  i64 samples;
  void* sums;
  bool adds;
  double* norms;  // [sample]: gains |factor * rows[n]|^2; null with `left`, or if unwanted
};

}  // namespace targets

GRADVAR_PER_ISA(template <class T>
                void sum_groups(const targets::GroupSums& job, i64 first, i64 end))

GRADVAR_PER_ISA(template <class T> void centre_rows(const targets::Centre& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void fold_pair_rows(const targets::FoldPairs& job, i64 first, i64 end))

}  // namespace gradvar
