// Sorting keys, and the pieces of ragged samples by their owners.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

constexpr u64 kNoKey = ~0ULL;  // of a token that counts for nothing; it sorts last

// The first of the sorted keys that is at least `least`.
GRADVAR_INLINE i64 first_key_from(const u64* keys, i64 count, u64 least) {
  i64 first = 0;
  for (i64 end = count; first < end;) {
    const i64 middle = (first + end) / 2;
    if (keys[middle] < least) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

// The first whose upper half is at least `high`.
GRADVAR_INLINE i64 first_from(const u64* keys, i64 count, i64 high) {
  return first_key_from(keys, count, static_cast<u64>(high) << 32);
}

// A GPU sorts chunks, and then merges kMergedRuns sorted runs at a time.
constexpr int kSortChunk = 2048, kSortThreads = 256, kMergedRuns = 16;

// `Keys` gives them, through key_at(keys, index).
template <class Keys>
struct SortChunks {
  Keys from;
  u64* to;
  i64 count;
};

struct SortShared {
  u64 keys[kSortChunk];
};

// An item is a key, whose place is the number of keys that come before it.
struct MergeKeys : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_merge_keys";
  const u64* from;
  u64* to;
  i64 count, run;
};

GRADVAR_INLINE void apply(const MergeKeys& job, i64 item) {
  const u64 key = job.from[item];
  const i64 own = item - item % job.run, begin = item - item % (kMergedRuns * job.run);
  const i64 end = lesser(job.count, begin + kMergedRuns * job.run);
  i64 place = begin + item - own;
  for (i64 first = begin; first < end; first += job.run) {
    if (first == own) continue;
    const i64 length = lesser(job.run, end - first);
    // Only kNoKey repeats, and it keeps the order of its runs.
    place += key == kNoKey && first < own ? length : first_key_from(job.from + first, length, key);
  }
  job.to[place] = key;
}

// Those of product::Pieces.
struct PieceKeys {
  static constexpr const char* kKernel = "per_sample_sort_pieces";
  View ids;
  i64 samples;
};

GRADVAR_INLINE u64 key_at(const PieceKeys& keys, i64 piece) {
  const i64 sample = index_at(keys.ids, piece, 0);
  return (sample >= 0 && sample < keys.samples ? u64(sample) << 32 : product::kStray) | piece;
}

// An item is a sample, or the end.
struct FindStarts : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_find_starts";
  const u64* keys;
  i64 pieces;
  i64* starts;
};

GRADVAR_INLINE void apply(const FindStarts& job, i64 sample) {
  job.starts[sample] = first_from(job.keys, job.pieces, sample);
}

}  // namespace gradvar::per_sample
