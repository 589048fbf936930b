// Norms and moments of an embedding that is used once, whose gradients are mostly zero.
#pragma once

#include "ops/per_sample/sort_jobs.h"

namespace gradvar::per_sample {

// A token's key is (row << 32) | (slot * positions + position). Sorted, the keys bring together
// the tokens that add up to one row of one sample's gradient: a "run".
struct Tokens {
  product::Lookup lookup;
  i64 count;
  u64* keys;
  Scale scale;
};

struct TokenKeys {
  static constexpr const char* kKernel = "per_sample_sort_tokens";
  product::Lookup lookup;
};

GRADVAR_INLINE u64 key_at(const TokenKeys& keys, i64 token) {
  const product::Lookup& lookup = keys.lookup;
  const i64 length = lookup.indices.positions.length;
  const i64 index =
      index_at(lookup.indices, piece_at(lookup.pieces, token / length), token % length);
  // An index out of range goes to row 0, where run_sum turns it into NaN.
  const u64 row = in_range(lookup, index) ? index : 0;
  const bool is_skipped = index == lookup.skipped_row && in_range(lookup, index);
  return is_skipped ? kNoKey : row << 32 | token;
}

GRADVAR_INLINE i64 row_of(u64 key) { return static_cast<i64>(key >> 32); }

GRADVAR_INLINE i64 slot_of(const Tokens& tokens, u64 key) {
  return static_cast<unsigned>(key) / static_cast<unsigned>(tokens.lookup.indices.positions.length);
}

GRADVAR_INLINE i64 piece_of(const Tokens& tokens, u64 key) {
  return piece_at(tokens.lookup.pieces, slot_of(tokens, key));
}

GRADVAR_INLINE i64 sample_of(const Tokens& tokens, u64 key) {
  const u64* owners = tokens.lookup.pieces.keys;
  return owners ? static_cast<i64>(owners[slot_of(tokens, key)] >> 32) : slot_of(tokens, key);
}

GRADVAR_INLINE i64 position_of(const Tokens& tokens, u64 key) {
  return static_cast<unsigned>(key) % static_cast<unsigned>(tokens.lookup.indices.positions.length);
}

GRADVAR_INLINE bool same_run(const Tokens& tokens, u64 a, u64 b) {
  return row_of(a) == row_of(b) && sample_of(tokens, a) == sample_of(tokens, b);
}

// One column of the gradient of the run that starts at `at`, which is moved past the run.
GRADVAR_INLINE double run_sum(const Tokens& tokens, i64& at, i64 column) {
  const product::Lookup& lookup = tokens.lookup;
  const u64 first = tokens.keys[at];
  double sum = 0;
  for (; at < tokens.count && same_run(tokens, first, tokens.keys[at]); ++at) {
    const i64 slot = slot_of(tokens, tokens.keys[at]), piece = piece_at(lookup.pieces, slot);
    const i64 position = position_of(tokens, tokens.keys[at]);
    const bool valid = row_of(first) > 0 || index_at(lookup.indices, piece, position) == 0;
    sum += valid ? weight_at(lookup.pieces, slot) * value_at(lookup.rows, piece, position, column)
                 : not_a_number();
  }
  const i64 entry = row_of(first) * lookup.rows.features.length + column;
  return rounded(scale_at(tokens.scale, entry) * lookup.factor * sum);
}

GRADVAR_INLINE bool starts_run(const Tokens& tokens, i64 at) {
  return tokens.keys[at] != kNoKey &&
         (at == 0 || !same_run(tokens, tokens.keys[at - 1], tokens.keys[at]));
}

// Gives each run's first token the run's squared norm. An item is a sorted token.
struct RunNorms : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_run_norms";
  Tokens tokens;
  double* token_norms;  // zeroed
};

GRADVAR_INLINE void add(const RunNorms& job, i64 at, i64 column, Totals& totals) {
  if (!starts_run(job.tokens, at)) return;
  const double value = run_sum(job.tokens, at, column);
  totals.at[0] += value * value;
}

GRADVAR_INLINE void finish(const RunNorms& job, i64 at, const Totals& totals) {
  if (starts_run(job.tokens, at))
    job.token_norms[static_cast<unsigned>(job.tokens.keys[at])] = totals.at[0];
}

// An item is an entry of the state.
struct MergeRuns : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_merge_runs";
  Tokens tokens;
  i64 samples;
  reduce::State state;
  const i64* held_rows;  // null, or which rows of the table the state has
};

GRADVAR_INLINE i64 table_row(const MergeRuns& job, i64 row) {
  return job.held_rows ? job.held_rows[row] : row;
}

// From the `present` samples that have the row, as differences from `shift`; the others are zero.
GRADVAR_INLINE void merge_present(const MergeRuns& job, i64 item, double present, double shift,
                                  double sum, double squares) {
  const double step = sum / present, mean = shift + step,
               share = present / static_cast<double>(job.samples);
  const double among_present = squares - sum * step;
  merge(job.state, item, job.samples, mean * share,
        (among_present < 0 ? 0 : among_present) + mean * mean * present * (1 - share));
}

GRADVAR_INLINE void apply(const MergeRuns& job, i64 item) {
  const Tokens& tokens = job.tokens;
  const i64 width = tokens.lookup.rows.features.length, row = table_row(job, item / width);
  double present = 0, shift = 0, sum = 0, squares = 0;
  for (i64 at = first_from(tokens.keys, tokens.count, row);
       at < tokens.count && row_of(tokens.keys[at]) == row; ++present) {
    const double value = run_sum(tokens, at, item % width);
    if (present == 0) shift = value;
    sum += value - shift;
    squares += (value - shift) * (value - shift);
  }
  merge_present(job, item, greater(present, 1.0), shift, sum, squares);
}

// Adds the tokens to their groups' sums. An item is a group and a residue of the buckets: with
// `owners` residues, a power of two, no two items ever meet in a bucket.
struct GroupTokens : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_group_tokens";
  product::Lookup lookup;
  i64 samples, owners;
  reduce::Groups groups;
  Scale scale;
};

GRADVAR_INLINE product::Target by_group(const GroupTokens& job) {
  return {job.samples, reduce::kGroups, nullptr, {}, nullptr, false, nullptr};
}

GRADVAR_INLINE void apply(const GroupTokens& job, i64 item) {
  const product::Lookup& lookup = job.lookup;
  const i64 first = item / job.owners, width = lookup.rows.features.length;
  double* sums =
      job.groups.sums + (job.groups.sample + first) % reduce::kGroups * job.groups.buckets;
  for_pieces(lookup.pieces, by_group(job), first, [&](i64 piece, double) {
    for (i64 position = 0; position < lookup.rows.positions.length; ++position) {
      const i64 index = index_at(lookup.indices, piece, position);
      if (index == lookup.skipped_row || !in_range(lookup, index)) continue;
      const i64 start = job.groups.parameter + index * width;
      for (i64 c = (item - start) & (job.owners - 1); c < width; c += job.owners) {
        sums[(start + c) % reduce::kBuckets] +=
            reduce::sign_of(start + c) * scale_at(job.scale, index * width + c) * lookup.factor *
            value_at(lookup.rows, piece, position, c);
      }
    }
  });
}

}  // namespace gradvar::per_sample
