// The light steps of inner products between gradients.
#pragma once

#include "primitives/product/params.h"

namespace gradvar::inner {

struct InnerJob {
  static constexpr const char* kSource = "ops/inner/cuda.cuh";
  static constexpr int kTotals = 1;
};

// Dense numbers of the type that products are formed in.
struct Floats {
  void* data;
  Dtype dtype;
};

GRADVAR_INLINE double read(const Floats& floats, i64 index) {
  return read_at(floats.data, index, floats.dtype);
}

GRADVAR_INLINE void write(const Floats& floats, i64 index, double value) {
  write_as(floats.data, index, floats.dtype, value);
}

// Adds the other planes of a product that was split along its depth to the first.
struct JoinPlanes : InnerJob {
  static constexpr const char* kKernel = "inner_join_planes";
  Floats planes;
  i64 count, entries;
};

GRADVAR_INLINE void apply(const JoinPlanes& job, i64 item) {
  double total = 0;
  for (i64 plane = 0; plane < job.count; ++plane) {
    total += read(job.planes, plane * job.entries + item);
  }
  write(job.planes, item, total);
}

// total (+)= factor * first * second, entry by entry; a null second is all ones.
struct AddGram : InnerJob {
  static constexpr const char* kKernel = "inner_add_gram";
  Floats first, second;
  double factor;
  double* total;
  i64 columns;
  bool accumulate;
};

GRADVAR_INLINE void apply(const AddGram& job, i64 item) {
  const double second = job.second.data ? read(job.second, item) : 1;
  job.total[item] =
      (job.accumulate ? job.total[item] : 0) + job.factor * read(job.first, item) * second;
}

// ---- Positions. Those of a term are numbered through all its pieces, sample by sample.

// For a run of them, from `first` on. An item is a place in that run.
struct LabelPositions : InnerJob {
  static constexpr const char* kKernel = "inner_label_positions";
  View left;  // a lookup's indices
  product::Pieces pieces;
  i64 first;
  i64 table_rows, skipped_row;  // of a lookup; a product has no table rows
  i64* samples;
  i64* rows;        // that a lookup takes; for a product, the place itself
  double* weights;  // 0 for padding, and NaN for an index or an owner that is out of range
};

GRADVAR_INLINE void apply(const LabelPositions& job, i64 place) {
  const i64 length = job.left.positions.length, slot = (job.first + place) / length;
  job.samples[place] = job.pieces.keys ? static_cast<i64>(job.pieces.keys[slot] >> 32) : slot;
  job.rows[place] = place;
  job.weights[place] = weight_at(job.pieces, slot);
  if (!job.table_rows) return;
  const i64 index = index_at(job.left, piece_at(job.pieces, slot), (job.first + place) % length);
  const bool is_valid = index >= 0 && index < job.table_rows;
  job.rows[place] = is_valid ? index : 0;
  job.weights[place] *= is_valid ? index != job.skipped_row : not_a_number();
}

// One factor at those positions, as dense rows. An item is [position][feature].
struct GatherFactor : InnerJob {
  static constexpr const char* kKernel = "inner_gather_factor";
  View factor;
  product::Pieces pieces;
  i64 first;
  const double* weights;  // each is 1, or else stands for the whole row
  Floats rows;
};

GRADVAR_INLINE Place start_of(const GatherFactor& job, i64 place) {
  const i64 length = job.factor.positions.length, position = job.first + place;
  Place start = place_of(job.factor, job.factor.positions, position % length);
  start.offset += piece_at(job.pieces, position / length) * job.factor.sample_stride;
  return start;
}

GRADVAR_INLINE void apply(const GatherFactor& job, i64 item) {
  const View& view = job.factor;
  const i64 place = item / view.features.length, feature = item % view.features.length;
  write(job.rows, item,
        job.weights[place] != 1
            ? job.weights[place]
            : element<double>(view, start_of(job, place), place_of(view, view.features, feature)));
}

// A lookup's table rows and its right factor, or a product's left factor alone.
struct PairedSide {
  const i64* rows;
  Floats factor;
};

// For pairs of positions of two terms, at least one of which is a lookup. Its left factor is
// one-hot, so its inner product with a product's is an entry of that. Two lookups give their whole
// summand, which is zero unless both take the same row. An item is [position of a][position of b].
struct LookupPairs : InnerJob {
  static constexpr const char* kKernel = "inner_lookup_pairs";
  PairedSide a, b;
  i64 width, columns;  // of the factors that are read, and of `pairs`
  Floats pairs;
};

GRADVAR_INLINE void apply(const LookupPairs& job, i64 item) {
  const PairedSide &a = job.a, &b = job.b;
  const i64 p = item / job.columns, q = item % job.columns;
  if (!b.rows) return write(job.pairs, item, read(b.factor, q * job.width + a.rows[p]));
  if (!a.rows) return write(job.pairs, item, read(a.factor, p * job.width + b.rows[q]));
  const bool matches = a.rows[p] == b.rows[q];
  double total = 0;
  for (i64 i = 0; i < (matches ? job.width : 1); ++i) {
    total += read(a.factor, p * job.width + i) * read(b.factor, q * job.width + i);
  }
  write(job.pairs, item, total * matches);  // which keeps the NaN of a bad index
}

// The samples that own the rows or the columns of a matrix, in ascending order. Without a list,
// row i is sample i.
struct Owners {
  const i64* samples;
  i64 count;
  double mean_run = 1;  // of one owner
};

GRADVAR_INLINE i64 owner_at(const Owners& owners, i64 i) {
  return owners.samples ? owners.samples[i] : i;
}

GRADVAR_INLINE bool starts_run(const Owners& owners, i64 i) {
  return i == 0 || owner_at(owners, i - 1) != owner_at(owners, i);
}

// Where the run of one owner ends, if it starts at `first`; otherwise `first`.
GRADVAR_INLINE i64 end_of_run(const Owners& owners, i64 first) {
  if (!starts_run(owners, first)) return first;
  i64 end = first + 1;
  while (end < owners.count && owner_at(owners, end) == owner_at(owners, first)) ++end;
  return end;
}

// total[n][m] += factor * the sum of first * second over the block that samples n and m own. A null
// second is all ones. An item is an entry, and the first of each block does its work.
struct AddBlocks : InnerJob {
  static constexpr const char* kKernel = "inner_add_blocks";
  Floats first, second;
  Owners rows, columns;
  double factor;
  double* total;
  i64 stride;
};

GRADVAR_INLINE void apply(const AddBlocks& job, i64 item) {
  const i64 width = job.columns.count, row = item / width, column = item % width;
  const i64 last_row = end_of_run(job.rows, row), last_column = end_of_run(job.columns, column);
  if (last_row == row || last_column == column) return;
  double sum = 0;
  for (i64 r = row; r < last_row; ++r) {
    for (i64 at = r * width + column; at < r * width + last_column; ++at) {
      sum += read(job.first, at) * (job.second.data ? read(job.second, at) : 1);
    }
  }
  job.total[owner_at(job.rows, row) * job.stride + owner_at(job.columns, column)] +=
      job.factor * sum;
}

// On a GPU, blocks that are too large for a thread are summed by warps, in two steps. The first
// puts the sum of each row of a block in that row's first entry of `first`, with the factor, and
// the second adds those up.
constexpr int kRunThreads = 128;

struct SumRuns {
  AddBlocks blocks;
  bool is_along_rows;
};

// A square matrix gains its transpose. An item is an entry.
struct AddMirror : InnerJob {
  static constexpr const char* kKernel = "inner_add_mirror";
  double* matrix;
  i64 side;
};

GRADVAR_INLINE void apply(const AddMirror& job, i64 item) {
  const i64 mirrored = item % job.side * job.side + item / job.side;
  if (mirrored > item) return;
  job.matrix[item] = job.matrix[mirrored] = job.matrix[item] + job.matrix[mirrored];
}

// ---- The range of float32
//
// A product that underflows loses less than 1e-38, and is then multiplied by at most a factor's
// squared norm. So while those are below kLargestFactor, results above kLeastResult are sound.
constexpr double kLargestFactor = 1e12, kLeastResult = 1e-22;

struct DoubtFactor : InnerJob {
  static constexpr const char* kKernel = "inner_doubt_factor";
  const double* squared_norms;
  int* doubt;
};

GRADVAR_INLINE void add(const DoubtFactor& job, i64, i64 row, Totals& totals) {
  totals.at[0] += job.squared_norms[row] > kLargestFactor;
}

GRADVAR_INLINE void finish(const DoubtFactor& job, i64, const Totals& totals) {
  *job.doubt |= totals.at[0] > 0;
}

// counts[row] is how many of its results are not zero, or NaN if one is in doubt.
struct CheckResults : InnerJob {
  static constexpr const char* kKernel = "inner_check_results";
  static constexpr int kTotals = 2;
  const double* results;
  i64 columns;
  bool is_symmetric;
  double* counts;
};

GRADVAR_INLINE void add(const CheckResults& job, i64 row, i64 column, Totals& totals) {
  const double size = magnitude(job.results[row * job.columns + column]);
  totals.at[0] += size != 0;
  totals.at[1] += size >= kLeastResult && size < infinity();
}

GRADVAR_INLINE void finish(const CheckResults& job, i64 row, const Totals& totals) {
  const bool has_vanished =
      job.is_symmetric && totals.at[0] > 0 && job.results[row * job.columns + row] == 0;
  job.counts[row] = totals.at[0] > totals.at[1] || has_vanished ? not_a_number() : totals.at[0];
}

struct DoubtResults : InnerJob {
  static constexpr const char* kKernel = "inner_doubt_results";
  const double* counts;
  int* doubt;
};

GRADVAR_INLINE void add(const DoubtResults& job, i64, i64 row, Totals& totals) {
  totals.at[0] += job.counts[row];
}

GRADVAR_INLINE void finish(const DoubtResults& job, i64, const Totals& totals) {
  *job.doubt |= !(totals.at[0] > 0);
}

struct SpoilResults : InnerJob {
  static constexpr const char* kKernel = "inner_spoil_results";
  double* results;
  Condition doubt;
};

GRADVAR_INLINE void apply(const SpoilResults& job, i64 item) {
  if (holds(job.doubt)) job.results[item] = not_a_number();
}

}  // namespace gradvar::inner
