// The second stages of the reductions, and the SNR.
#pragma once

#include "primitives/reduce/params.h"

namespace gradvar::reduce {

struct ReduceJob {
  static constexpr const char* kSource = "primitives/reduce/cuda.cuh";
  static constexpr int kTotals = 1;
};

// An item is a column, summed over slabs.
struct JoinSlabs : ReduceJob {
  static constexpr const char* kKernel = "reduce_join_slabs";
  static constexpr int kTotals = 2;
  Fold fold;
};

GRADVAR_INLINE void add(const JoinSlabs& job, i64 column, i64 slab, Totals& totals) {
  const i64 width = job.fold.rows.features.length;
  totals.at[0] += job.fold.slab_sums[2 * slab * width + column];
  totals.at[1] += job.fold.slab_sums[(2 * slab + 1) * width + column];
}

GRADVAR_INLINE void finish(const JoinSlabs& job, i64 column, const Totals& totals) {
  const Fold& fold = job.fold;
  if (!holds(fold.condition)) return;
  absorb(fold.state, column, fold.samples, shift_of(fold, column), totals.at[0], totals.at[1]);
}

// An item is a group's bucket, summed over copies.
struct JoinCopies : ReduceJob {
  static constexpr const char* kKernel = "reduce_join_copies";
  const double* copies;
  i64 width;
  Groups groups;
};

GRADVAR_INLINE void add(const JoinCopies& job, i64 item, i64 copy, Totals& totals) {
  totals.at[0] += job.copies[copy * kGroups * job.width + item];
}

GRADVAR_INLINE void finish(const JoinCopies& job, i64 item, const Totals& totals) {
  const i64 bucket = (job.groups.parameter + item % job.width) % kBuckets;
  job.groups.sums[item / job.width * job.groups.buckets + bucket] += totals.at[0];
}

// energies[(first_group + n) % kGroups] += values[n]; an item is n % kGroups.
struct AddEnergies : ReduceJob {
  static constexpr const char* kKernel = "reduce_add_energies";
  const double* values;
  i64 count, first_group;
  double* energies;
};

GRADVAR_INLINE void add(const AddEnergies& job, i64 item, i64 i, Totals& totals) {
  if (i * kGroups + item < job.count) totals.at[0] += job.values[i * kGroups + item];
}

GRADVAR_INLINE void finish(const AddEnergies& job, i64 item, const Totals& totals) {
  job.energies[(job.first_group + item) % kGroups] += totals.at[0];
}

struct JoinSegments : ReduceJob {
  static constexpr const char* kKernel = "reduce_join_segments";
  RowNorms norms;
};

GRADVAR_INLINE void add(const JoinSegments& job, i64 row, i64 segment, Totals& totals) {
  totals.at[0] += job.norms.partial[row * job.norms.segments + segment];
}

GRADVAR_INLINE void finish(const JoinSegments& job, i64 row, const Totals& totals) {
  if (holds(job.norms.condition)) put_norm(job.norms, row, totals.at[0]);
}

// Merges a batch's moments into the running ones. An item is a column.
struct MergeBatch : ReduceJob {
  static constexpr const char* kKernel = "reduce_merge_batch";
  State state, batch;
  double mean_factor;
};

GRADVAR_INLINE void apply(const MergeBatch& job, i64 column) {
  merge(job.state, column, job.batch.count, job.mean_factor * job.batch.mean[column],
        job.batch.deviations ? job.batch.deviations[column] : 0);
}

// Adds another accumulator's groups, whose sample n becomes sample groups.sample + n. An item is a
// group and one of its buckets, or its energy after the last.
struct MergeGroups : ReduceJob {
  static constexpr const char* kKernel = "reduce_merge_groups";
  Groups groups, other;
};

GRADVAR_INLINE void apply(const MergeGroups& job, i64 item) {
  const i64 buckets = job.groups.buckets, from = item / (buckets + 1),
            bucket = item % (buckets + 1);
  const i64 to = (from + job.groups.sample) % kGroups;
  if (bucket == buckets) {
    job.groups.energies[to] += job.other.energies[from];
  } else {
    job.groups.sums[to * buckets + bucket] += job.other.sums[from * buckets + bucket];
  }
}

// ---- The SNR

// The fields of gradvar_snr.
struct Snr {
  double snr, signal, noise, plugin, noise_scale, standard_error, degrees;
};

// Its standard error is what Gaussian noise along the mean alone would give, which no other
// Gaussian noise of the same trace exceeds.
GRADVAR_INLINE Snr snr_from_totals(i64 count, double squared_mean, double deviations) {
  const auto n = static_cast<double>(count);
  const double noise = deviations / (n - 1), signal = squared_mean - noise / n;
  const double snr = signal / noise, positive = greater(snr, 0.0);
  const double error =
      GRADVAR_SQRT(4 * positive / n + 2 / (n * (n - 1)) + 2 * positive * positive / (n - 1));
  return {snr,
          signal,
          noise,
          squared_mean / (deviations / n),
          signal > 0 ? noise / signal : infinity(),
          noise > 0 ? error : 0,
          n - 1};
}

GRADVAR_INLINE double group_size(i64 count, i64 group) {
  return static_cast<double>(ceil_div(count - group, kGroups));
}

// Rows 0 to 15 of `centred` get (a group's sum - its size * the mean) / sqrt(its size), each of
// which varies like one sample. Row 16 gets the mean. An item is a bucket.
struct CentreGroups : ReduceJob {
  static constexpr const char* kKernel = "reduce_centre_groups";
  const double* sums;
  i64 buckets, count;
  double roots[kGroups];  // of the sizes
  double* centred;
};

GRADVAR_INLINE void apply(const CentreGroups& job, i64 bucket) {
  double mean = 0;
  for (int k = 0; k < kGroups; ++k) mean += job.sums[k * job.buckets + bucket];
  mean /= static_cast<double>(job.count);
  job.centred[kGroups * job.buckets + bucket] = mean;
  for (int k = 0; k < kGroups; ++k) {
    const i64 at = k * job.buckets + bucket;
    job.centred[at] = k < job.count ? job.sums[at] / job.roots[k] - job.roots[k] * mean : 0;
  }
}

// gram[k][l] is the inner product of rows k and l of `centred`; an item is four adjacent entries.
struct GroupGram : ReduceJob {
  static constexpr const char* kKernel = "reduce_group_gram";
  static constexpr int kTotals = 4, kItems = (kGroups + 1) * kGroups / kTotals;
  const double* centred;
  i64 buckets;
  double* gram;
};

GRADVAR_INLINE void add(const GroupGram& job, i64 item, i64 bucket, Totals& totals) {
  const double* column = job.centred + bucket;
  const i64 row = item * 4 / kGroups, first = item * 4 % kGroups;
  for (int i = 0; i < 4; ++i) {
    totals.at[i] += column[row * job.buckets] * column[(first + i) * job.buckets];
  }
}

GRADVAR_INLINE void finish(const GroupGram& job, i64 item, const Totals& totals) {
  for (int i = 0; i < 4; ++i) job.gram[item * 4 + i] = totals.at[i];
}

// |mean|^2 and the sum of the deviations, a segment of parameters per item.
struct SumState : ReduceJob {
  static constexpr const char* kKernel = "reduce_sum_state";
  static constexpr int kTotals = 2;
  State state;
  i64 parameters, segment_length;
  double* partial;
};

GRADVAR_INLINE void add(const SumState& job, i64 segment, i64 i, Totals& totals) {
  const i64 at = segment * job.segment_length + i;
  if (at >= job.parameters) return;
  totals.at[0] += job.state.mean[at] * job.state.mean[at];
  if (job.state.deviations) totals.at[1] += job.state.deviations[at];
}

GRADVAR_INLINE void finish(const SumState& job, i64 segment, const Totals& totals) {
  job.partial[2 * segment] = totals.at[0];
  job.partial[2 * segment + 1] = totals.at[1];
}

struct FinishSnr : ReduceJob {
  static constexpr const char* kKernel = "reduce_finish_snr";
  static constexpr int kTotals = 2;
  const double *partial, *gram, *energies;
  i64 count, parameters;
  bool has_deviations;
  Snr* result;
};

GRADVAR_INLINE void add(const FinishSnr& job, i64, i64 segment, Totals& totals) {
  totals.at[0] += job.partial[2 * segment];
  totals.at[1] += job.partial[2 * segment + 1];
}

// The variance of the SNR by the delta method; docs/snr.md derives it. Inner products are divided
// by the noise at once, which keeps their squares in range.
GRADVAR_INLINE double snr_variance(const FinishSnr& job, const Snr& snr, double energy) {
  const int groups = static_cast<int>(lesser<i64>(job.count, kGroups));
  const auto n = static_cast<double>(job.count);
  const auto gram = [&](int k, int l) { return job.gram[k * kGroups + l] / snr.noise; };

  // tr(S^2), from products of different groups with their row and column effects taken out.
  double squares = 0, row_squares = 0, total = 0, trace = 0;
  for (int k = 0; k < groups; ++k) {
    double row = 0;
    for (int l = 0; l < groups; ++l) {
      const double entry = l == k ? 0 : gram(k, l);
      row += entry;
      squares += entry * entry;
    }
    row_squares += row * row;
    total += row;
    trace += gram(k, k);
  }
  squares += (total * total / (groups - 1) - 2 * row_squares) / (groups - 2);
  // It is at least (tr S)^2 / parameters. Sparse samples that never overlap would otherwise give 0.
  const double trace_of_square =
      greater(squares / (groups * (groups - 3)), 1 / static_cast<double>(job.parameters));

  // Each group's first-order effect on signal - snr * noise.
  double spread = 0;
  for (int k = 0; k < groups; ++k) {
    const double size = group_size(job.count, k), root = GRADVAR_SQRT(size),
                 along = gram(kGroups, k);
    const double on_signal = 2 * (along - (gram(k, k) - trace / groups) / (root * (groups - 2)));
    const double on_noise = (job.energies[k] - size * energy / n) / snr.noise / root - 2 * along;
    const double effect = on_signal - snr.snr * on_noise;
    spread += effect * effect / (groups - 1);
  }
  // That spread holds some of the second-order term too. Removing all of it would be unbiased, but
  // with low-rank noise it is then too small more often than not, so a quarter is left in.
  const double second_order = trace_of_square * groups / (n * (groups - 2));
  return greater(spread - 3 * second_order, 0.0) / n + 2 * trace_of_square / (n * (n - 1));
}

// Past this, rounding and shared buckets in the groups' sums can outweigh the noise's own spread.
constexpr double kLargestEstimatedSnr = 1e4;

GRADVAR_INLINE void finish(const FinishSnr& job, i64, const Totals& totals) {
  double energy = 0;
  for (int k = 0; job.energies && k < kGroups; ++k) energy += job.energies[k];
  const double difference = energy - static_cast<double>(job.count) * totals.at[0];
  const double deviations = job.has_deviations ? totals.at[1] : difference < 0 ? 0 : difference;
  Snr snr = snr_from_totals(job.count, totals.at[0], deviations);
  if (job.energies && job.count >= 4 && snr.snr <= kLargestEstimatedSnr) {
    snr.standard_error = GRADVAR_SQRT(snr_variance(job, snr, energy));
    snr.degrees = static_cast<double>(lesser<i64>(job.count, kGroups) - 1);
  }
  *job.result = snr;
}

}  // namespace gradvar::reduce
