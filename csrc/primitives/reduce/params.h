// Reductions of an array of samples: moments of its columns, and squared norms of its rows.
#pragma once

#include "core/view.h"

namespace gradvar::reduce {

// The SNR's standard error comes from the sums of groups of samples; sample n is in group
// n % kGroups, however the samples arrive. A group's sum is kept in at most kBuckets numbers: past
// that, parameters share buckets, with signs that keep inner products unbiased.
constexpr int kGroups = 16;
constexpr i64 kBuckets = 1 << 15;

// Its top bit is a parameter's sign. `Bits` is unsigned, or a vector of that.
template <class Bits>
GRADVAR_INLINE Bits hash_of(Bits parameter) {
  Bits hash = parameter * 0x9e3779b1u;
  hash = (hash ^ hash >> 15) * 0x85ebca6bu;
  return (hash ^ hash >> 13) * 0xc2b2ae35u;
}

// 1 or -1, without a branch, so that loops over it vectorise.
GRADVAR_INLINE double sign_of(i64 parameter) {
  return 1 - 2 * static_cast<int>(hash_of(static_cast<unsigned>(parameter)) >> 31);
}

// A factor for each parameter from the first at hand. Without data, all are 1.
struct Scale {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
};

GRADVAR_INLINE double scale_at(const Scale& scale, i64 parameter) {
  return scale.data ? read_at(scale.data, parameter, scale.dtype) : 1;
}

GRADVAR_INLINE Scale from_parameter(Scale scale, i64 first) {
  if (scale.data)
    scale.data = static_cast<const char*>(scale.data) + first * item_bytes(scale.dtype);
  return scale;
}

struct Groups {
  double* energies;  // [group]: the sum of |g|^2; may be null
  double* sums;      // [group][bucket]; null if no groups are kept
  i64 buckets;
  i64 parameter;  // of the first column at hand
  i64 sample;     // the index of the first sample at hand
};

// The moments of some adjacent parameters over `count` samples.
struct State {
  i64 count;
  double* mean;
  double* deviations;  // the sum of (g - mean)^2; may be null
};

// Adds `samples` samples whose differences from `shift` have these sums. With the old mean or a
// sample as the shift, at most a factor of the count cancels, and a constant gives exactly 0.
// `Value` is a double, or on a CPU a vector of them for adjacent columns.
template <class Value>
GRADVAR_INLINE void absorb(const State& state, i64 column, i64 samples, Value shift, Value sum,
                           Value squares) {
  const Value step = sum / static_cast<double>(state.count + samples), mean = shift + step;
  GRADVAR_MEMCPY(state.mean + column, &mean, sizeof mean);
  if (!state.deviations) return;
  const Value added = squares - sum * step;
  Value deviations{};
  if (state.count) GRADVAR_MEMCPY(&deviations, state.deviations + column, sizeof deviations);
  deviations += added < 0 ? Value{} : added;
  GRADVAR_MEMCPY(state.deviations + column, &deviations, sizeof deviations);
}

// Adds a batch with moments of its own (Chan, Golub and LeVeque's update).
GRADVAR_INLINE void merge(const State& state, i64 column, i64 samples, double mean,
                          double deviations) {
  if (state.count == 0) {
    state.mean[column] = mean;
    if (state.deviations) state.deviations[column] = deviations;
    return;
  }
  const double gap = mean - state.mean[column];
  const double share = static_cast<double>(samples) / static_cast<double>(state.count + samples);
  state.mean[column] += gap * share;
  if (state.deviations) state.deviations[column] += deviations + gap * gap * share * state.count;
}

// Adds the rows of an array, which has one position per sample, to a State and its Groups.
struct Fold {
  View rows;
  i64 samples;
  State state;
  Groups groups;
  Condition condition;
  Scale scale;  // of what goes to the groups, and not to the state

  // How the work is split. A tall array is cut into slabs of rows, and on a GPU a wide one into
  // strands that each take every so-many-th run of kBuckets columns. Each has results of its own.
  i64 slabs, slab_rows, strands;
  double* slab_sums;      // [slab][2][column], if there are several slabs
  double* copy_sums;      // [slab and strand][group][column % kBuckets], if there are several
  double* task_energies;  // [task or block][group]

  // CUDA. With 16-byte loads along rows, `spread` adjacent lanes read adjacent bytes. A transposed
  // array may have `packed_columns`, which allow such loads down a column.
  int spread = 1;
  bool packed_columns = false;
};

GRADVAR_INLINE double shift_of(const Fold& job, i64 column) {
  return job.state.count ? job.state.mean[column] : value_at(job.rows, 0, 0, column);
}

GRADVAR_INLINE i64 copy_width(const Fold& job) {
  return lesser(job.rows.features.length, kBuckets);
}

// norms[n] (+)= factor * |scale * row n|^2, or if it is linear, factor * <scale, row n>.
struct RowNorms {
  View rows;
  i64 samples;
  double factor;
  double* norms;
  bool accumulate;
  Scale scale;
  bool is_linear;
  const i64* scale_rows;  // null, or for contiguous rows: which row of a table of scales each has

  i64 segments, segment_length;  // long rows are cut up
  double* partial;               // [row][segment], if there are several
  int lanes;                     // CUDA: the threads that share a segment
};

GRADVAR_INLINE Scale scale_of(const RowNorms& job, i64 row, i64 first) {
  return from_parameter(
      job.scale, first + (job.scale_rows ? job.scale_rows[row] * job.rows.features.length : 0));
}

GRADVAR_INLINE void put_norm(const RowNorms& job, i64 row, double sum) {
  job.norms[row] = (job.accumulate ? job.norms[row] : 0) + job.factor * sum;
}

GRADVAR_INLINE void put_segment(const RowNorms& job, i64 row, i64 segment, double sum) {
  if (job.segments == 1) return put_norm(job, row, sum);
  job.partial[row * job.segments + segment] = sum;
}

constexpr int kThreads = 128;

// Arrays with contiguous rows, as many as the parameters of a launch hold. A warp takes a segment
// of a row, and then in a second launch a row.
constexpr int kListedArrays = 80, kListedSegment = 1 << 14;

struct ListedArray {
  const char* data;
  i64 row_stride, width;
  double* totals;
  int firsts[2];  // how many segments, and how many rows, the arrays before it have
  Dtype dtype;
  bool is_linear;
};

struct ArrayList {
  ListedArray arrays[kListedArrays];
  int count, ends[2];  // as `firsts`, of all
  double* partial;     // [segment]
};

struct FoldShared {
  double energies[kThreads / 32][kGroups];
};

}  // namespace gradvar::reduce
