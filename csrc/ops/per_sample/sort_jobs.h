// Sorting keys, and the pieces of ragged samples by their owners.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

constexpr u64 kNoKey = ~0ULL;  // padding, which sorts last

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

// One round of a bitonic sort. An item is a pair.
struct SortRound : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_sort_round";
  u64* keys;
  i64 block, distance;
};

GRADVAR_INLINE void apply(const SortRound& job, i64 item) {
  const i64 low = 2 * item - (item & (job.distance - 1)), high = low + job.distance;
  const u64 a = job.keys[low], b = job.keys[high];
  if ((a > b) == ((low & job.block) == 0)) {
    job.keys[low] = b;
    job.keys[high] = a;
  }
}

// An item is a slot of product::Pieces, or padding after them.
struct KeyPieces : PerSampleJob {
  static constexpr const char* kKernel = "per_sample_key_pieces";
  View ids;
  i64 samples, pieces;
  u64* keys;
};

GRADVAR_INLINE void apply(const KeyPieces& job, i64 piece) {
  u64 key = kNoKey;
  if (piece < job.pieces) {
    const i64 sample = index_at(job.ids, piece, 0);
    key = (sample >= 0 && sample < job.samples ? u64(sample) << 32 : product::kStray) | piece;
  }
  job.keys[piece] = key;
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
