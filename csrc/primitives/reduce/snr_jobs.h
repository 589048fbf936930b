// From moments and the sums of groups to the SNR, its standard error and the check of its tails.
#pragma once

#include "primitives/reduce/jobs.h"

namespace gradvar::reduce {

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
  double* heavy_tailed;  // may be null
};

GRADVAR_INLINE void add(const FinishSnr& job, i64, i64 segment, Totals& totals) {
  totals.at[0] += job.partial[2 * segment];
  totals.at[1] += job.partial[2 * segment + 1];
}

// The groups' results in units of the noise, which keeps their squares in range.
struct Spread {
  const FinishSnr& job;
  double snr, noise, energy;
};

GRADVAR_INLINE double gram_of(const Spread& spread, int k, int l) {
  return spread.job.gram[k * kGroups + l] / spread.noise;
}

GRADVAR_INLINE double along_mean(const Spread& spread, int k) {
  return gram_of(spread, kGroups, k);
}

// A group's first-order effect on the noise.
GRADVAR_INLINE double effect_on_noise(const Spread& spread, int k) {
  const FinishSnr& job = spread.job;
  const double size = group_size(job.count, k);
  const double excess = job.energies[k] - size * spread.energy / static_cast<double>(job.count);
  return excess / spread.noise / GRADVAR_SQRT(size) - 2 * along_mean(spread, k);
}

// What the SNR's error follows from, with S the covariance over its trace; see docs/snr.md.
struct Error {
  double trace_of_square;  // of S
  double first_order;      // the variance of one sample's effect on signal - snr * noise
  double of_norms;         // the variance of |g - mean|^2 / noise
  int degrees;
};

GRADVAR_INLINE Error error_from_groups(const Spread& spread) {
  const FinishSnr& job = spread.job;
  const int groups = static_cast<int>(lesser<i64>(job.count, kGroups));
  const auto n = static_cast<double>(job.count);
  const auto gram = [&](int k, int l) { return gram_of(spread, k, l); };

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

  double effects = 0, of_norms = 0;
  for (int k = 0; k < groups; ++k) {
    const double root = GRADVAR_SQRT(group_size(job.count, k)),
                 on_noise = effect_on_noise(spread, k);
    const double own = (gram(k, k) - trace / groups) / (root * (groups - 2));
    const double effect = 2 * (along_mean(spread, k) - own) - spread.snr * on_noise;
    effects += effect * effect / (groups - 1);
    of_norms += on_noise * on_noise / (groups - 1);
  }
  // The effects hold some of the second-order term too. Removing all of it would be unbiased, but
  // with low-rank noise it is then too small more often than not, so a quarter is left in.
  const double second_order = trace_of_square * groups / (n * (groups - 2));
  return {trace_of_square, greater(effects - 3 * second_order, 0.0), of_norms, groups - 1};
}

// Labels that are stored in a cycle of even length give the groups different means. Groups k and
// k + kPairs still have the same, unless kGroups divides the length.
constexpr int kPairs = kGroups / 2;

// Inner products of such pairs' differences, for a `sign` of -1, or of their sums.
GRADVAR_INLINE double pair_gram(const Spread& spread, int k, int l, double sign) {
  return (gram_of(spread, k, l) + gram_of(spread, k + kPairs, l + kPairs) +
          sign * (gram_of(spread, k, l + kPairs) + gram_of(spread, k + kPairs, l))) /
         2;
}

// The noise within the classes of a cycle, from the pairs' differences.
struct Within {
  double trace, trace_of_square;
  double variance;  // of one difference's squared norm
};

GRADVAR_INLINE Within noise_within(const Spread& spread) {
  double trace = 0, squares = 0, own_squares = 0;
  for (int k = 0; k < kPairs; ++k) {
    for (int l = 0; l < kPairs; ++l) {
      const double entry = pair_gram(spread, k, l, -1);
      (l == k ? own_squares : squares) += entry * entry;
      trace += l == k ? entry / kPairs : 0;
    }
  }
  squares = greater(squares / (kPairs * (kPairs - 1)),
                    trace * trace / static_cast<double>(spread.job.parameters));
  return {trace, squares,
          greater(2 * squares, (own_squares - kPairs * trace * trace) / (kPairs - 1))};
}

// Whether the groups differ by their remainders of 2, 4 or 8, far more than chance allows.
GRADVAR_INLINE bool has_cycle(const Spread& spread, const Within& within) {
  constexpr double kDeviations = 6;
  bool found = false;
  for (int period = 2; period <= kPairs; period *= 2) {
    double energy = 0;
    for (int k = 0; k < kGroups; ++k) {
      for (int l = k % period; l < kGroups; l += period) energy += gram_of(spread, k, l);
    }
    const double excess = energy * period / kGroups / (period - 1) - within.trace;
    const double variance = within.variance * (1.0 / (period - 1) + 1.0 / kPairs);
    found |= excess > kDeviations * GRADVAR_SQRT(variance);
  }
  return found;
}

// The pairs' sums hold the covariance between the classes `count` times over. In the stored order
// it adds a bias and no spread, so here it counts half as much as in a shuffled one.
GRADVAR_INLINE Error error_from_pairs(const Spread& spread, const Within& within) {
  const auto n = static_cast<double>(spread.job.count);
  double trace = 0, squares = 0, effects = 0, between = 0, of_norms = 0;
  for (int k = 0; k < kPairs; ++k) {
    for (int l = 0; l < kPairs; ++l) {
      const double entry =
          (pair_gram(spread, k, l, 1) - within.trace * ((l == k) - 1.0 / kPairs)) / n;
      squares += entry * entry;
      trace += l == k ? entry : 0;
    }
    const double on_noise[] = {effect_on_noise(spread, k), effect_on_noise(spread, k + kPairs)};
    const double first = 2 * along_mean(spread, k) - spread.snr * on_noise[0],
                 second = 2 * along_mean(spread, k + kPairs) - spread.snr * on_noise[1];
    effects += (first - second) * (first - second) / kGroups;
    between += (first + second) * (first + second) / (2 * n);
    of_norms += (on_noise[0] - on_noise[1]) * (on_noise[0] - on_noise[1]) / kGroups;
  }
  // Ten classes differ in nine directions, and the groups show one. The rest are taken to be alike.
  const double weight = trace > 0 ? greater(1.0, (1 - within.trace) / trace) - 0.5 : 0;
  const double first_order =
      greater(effects - 3 * within.trace_of_square / n, 0.0) + weight * between;
  return {within.trace_of_square + lesser(weight * squares, 1.0), first_order, of_norms, kPairs};
}

// The variance of Gaussian noise's squared norm is 2 tr(S^2), and the limit is far above its
// estimates. Any tails are harmless once enough samples share the norms.
GRADVAR_INLINE bool is_heavy_tailed(const Error& error, double count) {
  constexpr double kEnoughCarriers = 1000;
  return error.of_norms > 2 + 4 * GRADVAR_SQRT(lesser(error.trace_of_square, 1.0)) &&
         count < kEnoughCarriers * (1 + error.of_norms);
}

// Past this, rounding and shared buckets in the groups' sums can outweigh the noise's own spread.
constexpr double kLargestEstimatedSnr = 1e4;
constexpr double kLargestWithin = 4;  // in noises

GRADVAR_INLINE void finish(const FinishSnr& job, i64, const Totals& totals) {
  double energy = 0;
  for (int k = 0; job.energies && k < kGroups; ++k) energy += job.energies[k];
  const double difference = energy - static_cast<double>(job.count) * totals.at[0];
  const double deviations = job.has_deviations ? totals.at[1] : difference < 0 ? 0 : difference;
  Snr snr = snr_from_totals(job.count, totals.at[0], deviations);
  bool heavy_tailed = false;
  if (job.energies && job.count >= 4 && snr.snr <= kLargestEstimatedSnr) {
    const Spread spread{job, snr.snr, snr.noise, energy};
    const Within within = job.count >= 2 * kGroups ? noise_within(spread) : Within{};
    const bool is_paired = job.count >= 2 * kGroups && has_cycle(spread, within);
    const Error error = is_paired ? error_from_pairs(spread, within) : error_from_groups(spread);
    const auto n = static_cast<double>(job.count);
    const double estimate =
        GRADVAR_SQRT(error.first_order / n + 2 * error.trace_of_square / (n * (n - 1)));
    // Differences this large mean that each group has classes of its own, and so tells nothing.
    const bool is_blind = within.trace > kLargestWithin;
    snr.standard_error = is_blind ? lesser(estimate, snr.standard_error) : estimate;
    snr.degrees = error.degrees;
    heavy_tailed = !is_blind && is_heavy_tailed(error, n);
  }
  if (job.heavy_tailed) *job.heavy_tailed = heavy_tailed;
  *job.result = snr;
}

}  // namespace gradvar::reduce
