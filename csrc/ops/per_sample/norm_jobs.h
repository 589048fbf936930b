// The light steps of squared norms from factors.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

// norms[n] (+)= first[n] * second[n], where a null second is all ones.
struct PutNorms : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_put_norms";
  const double *first, *second;
  double* norms;
  bool accumulate;
};

GRADVAR_INLINE void apply(const PutNorms& job, i64 n) {
  job.norms[n] =
      (job.accumulate ? job.norms[n] : 0) + job.first[n] * (job.second ? job.second[n] : 1);
}

// With a scale s, the norm of an outer product is the sum over r of left[r]^2 sums[r], where
// sums[r] is the sum over c of s[r][c]^2 right[c]^2. This adds a band's part. An item is a sample.
struct WeighSquares : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_weigh_squares";
  View left;
  const void* sums;  // [sample][row of the band]
  Dtype dtype;
  product::Band band;
  double factor;
  double* norms;
};

GRADVAR_INLINE void add(const WeighSquares& job, i64 sample, i64 row, Totals& totals) {
  const double left = value_at(job.left, sample, 0, job.band.first_row + row);
  totals.at[0] += left * left * read_at(job.sums, sample * job.band.rows + row, job.dtype);
}

GRADVAR_INLINE void finish(const WeighSquares& job, i64 sample, const Totals& totals) {
  job.norms[sample] = (job.band.first_row ? job.norms[sample] : 0) + job.factor * totals.at[0];
}

// Turns the left factor's norms into the sizes that CheckNorms judges those norms by. Squares that
// underflow lose less than a millionth of that.
struct BoundUnderflow : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_bound_underflow";
  const double *norms, *right_norms, *scale_norm;
  double least, parameters;  // `least` is a million times the smallest number of the products' type
  double* left_norms;
};

GRADVAR_INLINE void apply(const BoundUnderflow& job, i64 n) {
  const double exposed =
      job.right_norms[n] ? *job.scale_norm + job.right_norms[n] + job.parameters : 0;
  job.left_norms[n] =
      job.norms[n] < infinity() ? job.least * exposed * job.left_norms[n] : infinity();
}

// ---- Norms from Gram matrices

// The Gram matrix of a lookup's one-hot rows with another term's left factor, which is either
// gathered or, for a second lookup, compared. An item is [sample][position][other position].
struct LookupGram : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_lookup_gram";
  product::Lookup lookup;
  View other;
  i64 other_skipped_row;
  void* gram;
  Dtype dtype;
};

GRADVAR_INLINE double lookup_entry(const LookupGram& job, i64 sample, i64 index, i64 other) {
  if (!in_range(job.lookup, index)) return not_a_number();
  if (index == job.lookup.skipped_row || index == job.other_skipped_row) return 0;
  return job.other.dtype >= Dtype::kInt32 ? index_at(job.other, sample, other) == index
                                          : value_at(job.other, sample, other, index);
}

GRADVAR_INLINE void apply(const LookupGram& job, i64 item) {
  const i64 length = job.lookup.indices.positions.length, others = job.other.positions.length;
  const i64 sample = item / others / length;
  const i64 index = index_at(job.lookup.indices, sample, item / others % length);
  write_as(job.gram, item, job.dtype, lookup_entry(job, sample, index, item % others));
}

// A sample's norm gains weight * <left, right>, and its scale the same with absolute values.
struct GramProduct : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_gram_product";
  static constexpr int kTotals = 4;
  const void *left, *right;
  Dtype dtype;
  i64 entries;
  double weight;
  bool is_square, accumulate;
  double *norms, *scales;
};

GRADVAR_INLINE void add_pair(double left, double right, Totals& totals) {
  totals.at[0] += left * right;
  totals.at[1] += magnitude(left * right);
  totals.at[2] += left * left;
  totals.at[3] += right * right;
}

GRADVAR_INLINE void add(const GramProduct& job, i64 sample, i64 i, Totals& totals) {
  add_pair(read_at(job.left, sample * job.entries + i, job.dtype),
           read_at(job.right, sample * job.entries + i, job.dtype), totals);
}

GRADVAR_INLINE void finish(const GramProduct& job, i64 sample, const Totals& totals) {
  // A term's own Gram matrix this small may have underflowed in float32.
  const bool tiny =
      job.is_square && job.dtype == Dtype::kFloat32 && lesser(totals.at[2], totals.at[3]) < 1e-56;
  const double scale = tiny ? infinity() : magnitude(job.weight) * totals.at[1];
  job.norms[sample] = (job.accumulate ? job.norms[sample] : 0) + job.weight * totals.at[0];
  job.scales[sample] = (job.accumulate ? job.scales[sample] : 0) + scale;
}

// The same for one ragged product on a GPU, in float64 and with no Gram matrix in memory. A sample
// with more than kMostPaired positions gets an infinite scale, and so is formed instead.
constexpr i64 kMostPaired = 64;
constexpr int kPairThreads = 128;

struct PairNorms {
  View left, right;
  product::Pieces pieces;
  double factor;
  i64 samples;
  double *norms, *scales;
};

GRADVAR_INLINE void put_pairs(const PairNorms& job, i64 sample, double norm, double scale) {
  job.norms[sample] = job.factor * job.factor * norm;
  job.scales[sample] = job.factor * job.factor * scale;
}

struct PairShared {
  double scratch[kPairThreads / 32];
};

// Asks for the gradients to be formed after all where a norm has cancelled or left the range.
struct CheckNorms : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_check_norms";
  const double *norms, *scales;
  int* redo;
};

GRADVAR_INLINE void add(const CheckNorms& job, i64, i64 n, Totals& totals) {
  totals.at[0] += !(job.scales[n] <= 64 * job.norms[n] && job.scales[n] < infinity());
}

GRADVAR_INLINE void finish(const CheckNorms& job, i64, const Totals& totals) {
  *job.redo = totals.at[0] > 0;
}

}  // namespace gradvar::per_sample
