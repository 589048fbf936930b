// The second stages of the reductions.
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
  put_norm(job.norms, row, totals.at[0]);
}

// Merges a batch's moments into the running ones. An item is a column.
struct MergeBatch : ReduceJob {
  static constexpr const char* kKernel = "reduce_merge_batch";
  State state, batch;
  double mean_factor;
  Scale scale = {};  // that the batch still lacks
};

GRADVAR_INLINE void apply(const MergeBatch& job, i64 column) {
  const double scale = scale_at(job.scale, column);
  merge(job.state, column, job.batch.count,
        rounded(scale * job.mean_factor * job.batch.mean[column]),
        job.batch.deviations ? scale * scale * job.batch.deviations[column] : 0);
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

}  // namespace gradvar::reduce
