#include "cpu/read.h"
#include "ops/targets/cpu.h"

namespace gradvar::GRADVAR_ISA {

using namespace targets;

template <class T>
void centre_rows(const Centre& job, i64 first, i64 end) {
  constexpr i64 kSide = 64;  // whole vectors, since read_block writes those
  const i64 width = job.slopes.features.length;
  double block[kSide * kSide];
  for (i64 column = 0; column < width; column += kSide) {
    for (i64 row = first; row < end; row += kSide) {
      const i64 rows = lesser(kSide, end - row), columns = lesser(kSide, width - column);
      read_block(job.slopes, 0, {row, rows}, {column, columns}, block, kSide);
      for (i64 r = 0; r < rows; ++r) {
        T* to = static_cast<T*>(job.centred.data) + (row + r) * width + column;
        const double mean = job.means[row + r];
        for (i64 c = 0; c < columns; ++c) to[c] = static_cast<T>(block[r * kSide + c] - mean);
      }
    }
  }
}

template <class T>
void fold_pair_rows(const FoldPairs& job, i64 first, i64 end) {
  for (i64 row = first; row < end; ++row) {
    const T* slopes = static_cast<const T*>(job.slopes.data) + row * job.columns;
    const double* gradients = job.gradients + row * job.columns;
    double* __restrict sums = job.row_sums + row * kGroups;
    const i64 columns = job.diagonal ? row : job.columns;
    i64 at = 0;
    for (; at + kGroups <= columns; at += kGroups) {
      for (i64 b = 0; b < kGroups; ++b) sums[b] += slopes[at + b] * gradients[at + b];
    }
    for (i64 b = 0; at + b < columns; ++b) sums[b] += slopes[at + b] * gradients[at + b];
    if (job.diagonal) job.diagonal[row] += slopes[row] * gradients[row];
  }
}

template void centre_rows<float>(const Centre&, i64, i64);
template void centre_rows<double>(const Centre&, i64, i64);
template void fold_pair_rows<float>(const FoldPairs&, i64, i64);
template void fold_pair_rows<double>(const FoldPairs&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
