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

// One factor is squared in the products' type, and the other, wide one in float64. This turns the
// latter's norms into the sizes that is_doubtful judges the results by. Squares that underflow lose
// less than a millionth of that.
struct BoundUnderflow : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_bound_underflow";
  const double *norms, *narrow_norms, *scale_norm;
  double least, parameters;  // `least` is a million times the smallest number of the products' type
  double* wide_norms;
};

GRADVAR_INLINE void apply(const BoundUnderflow& job, i64 n) {
  const double exposed =
      job.narrow_norms[n] ? *job.scale_norm + job.narrow_norms[n] + job.parameters : 0;
  job.wide_norms[n] =
      job.norms[n] < infinity() ? job.least * exposed * job.wide_norms[n] : infinity();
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
struct GramProduct {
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

GRADVAR_INLINE void finish(const GramProduct& job, i64 sample, const Totals& totals) {
  // A term's own Gram matrix this small may have underflowed in float32.
  const bool tiny =
      job.is_square && job.dtype == Dtype::kFloat32 && lesser(totals.at[2], totals.at[3]) < 1e-56;
  const double scale = tiny ? infinity() : magnitude(job.weight) * totals.at[1];
  job.norms[sample] = (job.accumulate ? job.norms[sample] : 0) + job.weight * totals.at[0];
  job.scales[sample] = (job.accumulate ? job.scales[sample] : 0) + scale;
}

// On a GPU each sample's totals are found in parts, so that a few samples can occupy the card.
constexpr i64 kGramPartEntries = 8192;

// An item is [sample][part].
struct GramParts : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_gram_parts";
  static constexpr int kTotals = 4;
  GramProduct product;
  int planes[2];  // that the left and the right matrices are the sums of
  i64 samples, parts;
  Totals* totals;
};

GRADVAR_INLINE void add(const GramParts& job, i64 item, i64 i, Totals& totals) {
  const GramProduct& product = job.product;
  const auto parts = static_cast<unsigned>(job.parts), index = static_cast<unsigned>(item);
  const i64 entry = index % parts * kGramPartEntries + i;
  if (entry >= product.entries) return;
  const auto summed = [&](const void* data, int planes) {
    double sum = 0;
    for (int plane = 0; plane < planes; ++plane) {
      sum += read_at(data, (plane * job.samples + index / parts) * product.entries + entry,
                     product.dtype);
    }
    return sum;
  };
  add_pair(summed(product.left, job.planes[0]), summed(product.right, job.planes[1]), totals);
}

GRADVAR_INLINE void finish(const GramParts& job, i64 item, const Totals& totals) {
  job.totals[item] = totals;
}

// An item is a sample.
struct JoinGrams : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_join_grams";
  static constexpr int kTotals = 4;
  GramProduct product;
  i64 parts;
  const Totals* totals;
};

GRADVAR_INLINE void add(const JoinGrams& job, i64 sample, i64 part, Totals& totals) {
  for (int k = 0; k < 4; ++k) totals.at[k] += job.totals[sample * job.parts + part].at[k];
}

GRADVAR_INLINE void finish(const JoinGrams& job, i64 sample, const Totals& totals) {
  finish(job.product, sample, totals);
}

// The first two totals for one product with few positions, in float64 and with no Gram matrix in
// memory. A sample with more than kMostPaired gets an infinite scale, and so is formed instead.
constexpr i64 kMostPaired = 64;
constexpr int kPairThreads = 128;

struct PairNorms {
  View left, right;
  product::Pieces pieces;
  i64 samples;
  int parts;
  Totals* totals;  // [sample][part]
};

struct PairShared {
  double scratch[kPairThreads / 32];
};

// Whether a norm has cancelled or left the range.
GRADVAR_INLINE bool is_doubtful(double norm, double scale) {
  return !(scale <= 64 * norm && scale < infinity());
}

// Norms that have been found already. A step that is given them takes only the doubtful samples.
struct Doubts {
  bool is_given;
  const double *norms, *scales;
};

GRADVAR_INLINE bool is_wanted(const Doubts& doubts, i64 n) {
  return !doubts.is_given || is_doubtful(doubts.norms[n], doubts.scales[n]);
}

}  // namespace gradvar::per_sample
