// The light steps of the variance over a class of targets; steps.h has the formulas.
#pragma once

#include "ops/inner/jobs.h"

namespace gradvar::targets {

using inner::Floats;

// Sample n is in group n % kGroups. The standard error comes from the products of pairs of groups.
constexpr i64 kGroups = 64;

struct TargetJob {
  static constexpr const char* kSource = "ops/targets/cuda.cuh";
  static constexpr int kTotals = 1;
};

// centred[n][h] = slopes[h][n] - means[n], subtracted before it is rounded.
struct Centre : TargetJob {
  static constexpr const char* kKernel = "targets_centre";
  View slopes;  // positions are samples, and features are targets
  const double* means;
  Floats centred;
};

GRADVAR_INLINE void apply(const Centre& job, i64 item) {
  const i64 targets = job.slopes.features.length, n = item / targets;
  write(job.centred, item, value_at(job.slopes, 0, n, item % targets) - job.means[n]);
}

// Multiplies a tile of <c_n, c_m> by one of <g_n, g_m>, and adds up each row by the group of m. A
// tile on the diagonal counts m < n only. An item is [row][group].
struct FoldPairs : TargetJob {
  static constexpr const char* kKernel = "targets_fold_pairs";
  Floats slopes;
  const double* gradients;
  i64 columns;
  double* row_sums;
  double* diagonal;  // [row]: gains the terms m = n; null for a tile off the diagonal
};

GRADVAR_INLINE void apply(const FoldPairs& job, i64 item) {
  const i64 row = item / kGroups, start = row * job.columns;
  const i64 end = job.diagonal ? row : job.columns;
  double total = 0;
  i64 column = item % kGroups;
  for (; column < end; column += kGroups) {
    total += read(job.slopes, start + column) * job.gradients[start + column];
  }
  job.row_sums[item] += total;
  if (job.diagonal && column == row) {
    job.diagonal[row] += read(job.slopes, start + row) * job.gradients[start + row];
  }
}

// Adds up those rows by the group of n, and adds the mirror image. An item is [group][group].
struct FoldRows : TargetJob {
  static constexpr const char* kKernel = "targets_fold_rows";
  const double* row_sums;
  i64 rows, groups;
  double* products;
};

GRADVAR_INLINE void apply(const FoldRows& job, i64 item) {
  const i64 a = item / job.groups, b = item % job.groups;
  for (i64 first = 0; first < job.rows; first += kGroups) {
    job.products[item] +=
        job.row_sums[(first + a) * kGroups + b] + job.row_sums[(first + b) * kGroups + a];
  }
}

// The terms n = m, summed over n.
struct Diagonal {
  double summed, paired;  // of the parameters on each algorithm, from float64 norms
  double formed;          // `paired` again, as the products gave it
};

struct SumDiagonal : TargetJob {
  static constexpr const char* kKernel = "targets_sum_diagonal";
  static constexpr int kTotals = 3;
  const double *slope_norms, *summed_norms, *paired_norms, *formed;
  Diagonal* diagonal;
};

GRADVAR_INLINE void add(const SumDiagonal& job, i64, i64 n, Totals& totals) {
  totals.at[0] += job.slope_norms[n] * job.summed_norms[n];
  totals.at[1] += job.slope_norms[n] * job.paired_norms[n];
  totals.at[2] += job.formed[n];
}

GRADVAR_INLINE void finish(const SumDiagonal& job, i64, const Totals& totals) {
  *job.diagonal = {totals.at[0], totals.at[1], totals.at[2]};
}

// The layout of gradvar_estimate.
struct Estimate {
  double value, plugin, standard_error;
};

struct Conclude : TargetJob {
  static constexpr const char* kKernel = "targets_conclude";
  const double* products;
  const Diagonal* diagonal;
  i64 samples, targets, groups;
  Dtype dtype;
  Estimate* result;
};

GRADVAR_INLINE double group_size(const Conclude& job, i64 group) {
  return static_cast<double>(job.samples / kGroups + (group < job.samples % kGroups));
}

// A pair's term is mean + u_n + u_m + e_nm, with uncorrelated parts (Hoeffding), so the mean over
// pairs has the variance 4 Var u / N + 2 Var e / (N (N - 1)). The mean terms of pairs of different
// groups have the same form, and their analysis of variance gives both parts without bias. A
// jackknife would count the second twice, and where the truth is tiny there is no other.
// The result is in units of `unit`, which keeps the squares in range.
GRADVAR_INLINE double standard_error(const Conclude& job, double unit) {
  const double groups = static_cast<double>(job.groups), n = static_cast<double>(job.samples);
  double mean = 0, squares = 0, row_squares = 0, inverse_sizes = 0, inverse_pairs = 0;
  for (int pass = 0; pass < 2; ++pass) {
    double total = 0;
    squares = row_squares = inverse_sizes = inverse_pairs = 0;
    for (i64 a = 0; a < job.groups; ++a) {
      double row = 0;
      for (i64 b = 0; b < job.groups; ++b) {
        if (a == b) continue;
        const double inverse = 1 / (group_size(job, a) * group_size(job, b));
        const double gap = job.products[a * job.groups + b] / unit * inverse - mean;
        row += gap;
        squares += gap * gap;
        inverse_pairs += inverse / (groups * (groups - 1));
      }
      total += row;
      row_squares += row * row;
      inverse_sizes += 1 / (group_size(job, a) * groups);
    }
    mean += total / (groups * (groups - 1));
  }
  const double explained = row_squares / (groups - 2);
  const double of_pairs = greater(squares / 2 - explained, 0.0) / (groups * (groups - 3) / 2);
  const double of_groups = greater(explained / (groups - 1) - of_pairs, 0.0) / (groups - 2);
  return GRADVAR_SQRT(4 * of_groups / inverse_sizes / n +
                      2 * of_pairs / inverse_pairs / (n * (n - 1)));
}

GRADVAR_INLINE void apply(const Conclude& job, i64) {
  const Diagonal& diagonal = *job.diagonal;
  const double n = static_cast<double>(job.samples), targets = static_cast<double>(job.targets);
  const double same = diagonal.summed + diagonal.paired;
  double different = -diagonal.summed;
  for (i64 i = 0; i < job.groups * job.groups; ++i) different += job.products[i];

  // Float32 products that underflowed leave no other trace.
  const bool lost =
      job.dtype == Dtype::kFloat32 &&
      (same < 1e-20 * n * targets || magnitude(diagonal.formed - diagonal.paired) > 1e-4 * same);
  if (same == 0) {
    *job.result = {0, 0, job.groups < 4 ? infinity() : 0};
  } else if (lost || !(magnitude(different) + same < infinity())) {
    *job.result = {not_a_number(), not_a_number(), not_a_number()};
  } else {
    const double unit = same / n;
    *job.result = {different / (targets * n * (n - 1)),
                   greater(different + same, 0.0) / (targets * n * n),
                   job.groups < 4 ? infinity() : standard_error(job, unit) * unit / targets};
  }
}

}  // namespace gradvar::targets
