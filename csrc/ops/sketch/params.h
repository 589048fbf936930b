// The sketch's map, and the jobs of its kernels. The map is a stored format, which
// docs/sketches.md defines: nothing in the first part of this file may change.
#pragma once

#include "ops/fwht/params.h"
#include "primitives/product/params.h"
#include "primitives/reduce/params.h"

namespace gradvar::sketch {

// ---- The map

// Output `counter` of SplitMix64 from the state `key`.
GRADVAR_INLINE u64 word(u64 key, u64 counter) {
  u64 z = key + (counter + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// A leaf as a matrix, whose entry (r, c) has the padded index r << column_bits | c. A draw is a
// word: its low bits are a padded index of the transformed matrix, and its highest is its sign.
struct Map {
  i64 columns;
  int column_bits;
  u64 draws, row_signs, column_signs;  // keys
};

constexpr u64 kDrawSign = 1ULL << 63;
constexpr int kWordBits = 6, kWordSigns = 1 << kWordBits;

// Bit i is set if index + i is negated, up to the next multiple of kWordSigns.
GRADVAR_INLINE u64 signs_from(u64 key, i64 index) {
  return word(key, index >> kWordBits) >> (index & (kWordSigns - 1));
}

GRADVAR_INLINE bool is_negated(u64 key, i64 index) { return signs_from(key, index) & 1; }

// An entry of a Hadamard matrix is negative where this holds for its row & its column.
GRADVAR_INLINE bool has_odd_bits(u64 bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits) & 1;
#else
  auto half = static_cast<unsigned>(bits ^ bits >> 32);  // by shifts, which vectorise
  half ^= half >> 16, half ^= half >> 8, half ^= half >> 4, half ^= half >> 2;
  return (half ^ half >> 1) & 1;
#endif
}

// ---- Jobs

// The transform of an outer product is the product of its factors' transforms, and that of a
// one-hot factor is a sign.
enum class Source { kProduct, kLookup, kEntries };

// Adds the sketch of one term, which may cover only a part of its leaf.
struct Job {
  Source source;
  Map map;
  View left, right;  // as in a Term. Entries that lie in memory are on the right
  product::Pieces pieces;
  i64 first, count;  // of the leaf's rows that the term covers; for kEntries, of its entries
  i64 group_rows, skipped_row;
  reduce::Scale scale;  // kLookup: for the entries that the term covers
  double weight;        // the term's factor over the root of the size
  i64 samples, size;
  float* sketches;
};

// Indices that lie in one aligned run of 2^bits. Only that run is transformed: the higher bits of
// its origin are a sign for each draw.
struct Stretch {
  i64 origin, first, end;
  int bits;
};

// How long the runs are into which `length` indices are cut.
GRADVAR_INLINE int run_bits(i64 length, int most_bits) {
  return greater(kWordBits, lesser(fwht::ceil_log2(length), most_bits));
}

// body(stretch), for those into which `count` indices from `first` on are cut.
template <class Body>
GRADVAR_INLINE void for_stretches(i64 first, i64 count, int most_bits, Body body) {
  const int longest = run_bits(count, most_bits);
  for (i64 at = first, end; at < first + count; at = end) {
    int bits = longest;
    end = lesser(first + count, ((at >> bits) + 1) << bits);
    while (bits > kWordBits && at >> (bits - 1) == (end - 1) >> (bits - 1)) --bits;
    body(Stretch{at >> bits << bits, at, end, bits});
  }
}

// Where a position of one sample, counted over all its pieces, lies in the views.
GRADVAR_INLINE product::Spot spot_at(const Job& job, i64 sample, i64 position) {
  return product::spot_of({sample, position}, job.pieces, {}, job.right.positions.length);
}

GRADVAR_INLINE i64 padded_index(const Map& map, i64 entry) {
  return entry / map.columns << map.column_bits | entry % map.columns;
}

// The runs of 2^bits padded indices in which a job's entries lie.
struct Runs {
  i64 first, count;
};

GRADVAR_INLINE Runs runs_of(const Job& job, int bits) {
  const i64 first = padded_index(job.map, job.first) >> bits;
  return {first, (padded_index(job.map, job.first + job.count - 1) >> bits) - first + 1};
}

// ---- CUDA

constexpr int kThreads = 512, kDrawsPerThread = 8, kBlockDraws = kThreads * kDrawsPerThread;
constexpr int kSharedBits = 11;

// A block takes kBlockDraws draws, one of `parts` of the positions or runs, and one sample, or for
// kEntries a packet of them.
struct Parameters {
  Job job;
  i64 parts;
  float* partial;  // [part][sample][draw], if there are several parts
};

template <class T>
struct Shared {
  static constexpr int kLanes = 16 / sizeof(T);
  // A spare row after every eighth keeps the first butterflies off each other's banks.
  alignas(16) T table[(9 << kSharedBits) / 8][kLanes];
  Place places[2][kLanes];  // of each lane's position, in the left and the right factor
  i64 rows[kLanes];         // that a lookup reads
  T weights[kLanes];        // 0 for a lane without a position
};

}  // namespace gradvar::sketch
