// Squared norms from the Gram matrices of a sample's factors.
#include "ops/per_sample/cpu.h"
#include "primitives/product/cpu_blocks.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;

// A register tile of inner products. Lanes run along the features, so nothing is transposed, and
// little is wasted at the diagonal.
constexpr int kRows = 3 * kRegisters / 16, kColumns = 4, kEntries = kRows * kColumns;

// Lane i is the sum of the lanes of vectors[i % Count], or a part of it if Count is less than the
// lanes. The vectors are overwritten.
template <class T, int Count>
GRADVAR_INLINE Vector<T> sum_each(Vector<T>* vectors) {
  constexpr int kSide = kLanes<T>;
  GRADVAR_UNROLL for (int round = 1; round <= __builtin_ctz(Count); ++round) {
    GRADVAR_UNROLL for (int i = 0; i < Count >> round; ++i) {
      const Vector<T> a = vectors[i], b = vectors[i + (Count >> round)];
      vectors[i] =
          interleave<0>(a, b, AllLanes<kSide>{}) + interleave<kSide / 2>(a, b, AllLanes<kSide>{});
    }
  }
  return vectors[0];
}

// entries[r * kColumns + c] += <row r, column c>, over `steps` vectors.
template <int Rows, class T>
__attribute__((noinline)) void add_inner_products(const T* const* rows, const T* const* columns,
                                                  i64 steps, const u64* lines, T* entries) {
  constexpr int kCount = Rows * kColumns, kWidth = kLanes<T>, kWhole = kCount / kWidth * kWidth;
  Vector<T> sums[kCount] = {};
  _Pragma("GCC unroll 1") for (i64 step = 0; step < steps; ++step) {
    __builtin_prefetch(reinterpret_cast<const void*>(lines[step / 2]), 0, 2);
    Vector<T> row[Rows];
    GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) row[r] = load(rows[r] + step * kWidth);
    GRADVAR_UNROLL for (int c = 0; c < kColumns; ++c) {
      const Vector<T> column = load(columns[c] + step * kWidth);
      GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) sums[r * kColumns + c] += row[r] * column;
    }
  }
  GRADVAR_UNROLL for (int i = 0; i < kWhole; i += kWidth) {
    store(entries + i, load(entries + i) + sum_each<T, kWidth>(sums + i));
  }
  if constexpr (kWhole < kCount) {
    using Half = Vector<T, kWidth / 2>;
    struct Halves {
      Half low, high;
    };
    const auto rest = bit_cast<Halves>(sum_each<T, kWidth / 2>(sums + kWhole));
    store(entries + kWhole, load_as<Half>(entries + kWhole) + rest.low + rest.high);
  }
}

template <class T>
Totals totals_of(const T* left, const T* right, i64 count) {
  using V = Vector<double>;
  const auto at = [](const T* gram) {
    return load_converted<double, T>(reinterpret_cast<const char*>(gram));
  };
  V products{}, sizes{}, lefts{}, rights{};
  i64 i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    const V a = at(left + i), b = at(right + i), product = a * b;
    products += product;
    sizes += product < 0 ? -product : product;
    lefts += a * a;
    rights += b * b;
  }
  Totals totals{{sum(products), sum(sizes), sum(lefts), sum(rights)}};
  for (; i < count; ++i) add_pair(left[i], right[i], totals);
  return totals;
}

// Some features of one factor of one sample.
struct Chunk {
  i64 sample;
  int side;
  Range features;
};

template <class T>
Chunk chunk_at(const OwnGrams& job, i64 sample, int side, i64 first) {
  if (first >= job.factors[side].features.length) return chunk_at<T>(job, sample + side, !side, 0);
  const i64 width = job.factors[side].features.length;
  const i64 even = round_up(ceil_div(width, ceil_div(width, kGramBytes / sizeof(T))), kSlack);
  return {sample, side, {first, lesser(even, width - first)}};
}

template <class Body>
GRADVAR_INLINE void for_stretches(const OwnGrams& job, i64 sample, Body body) {
  const i64 length = job.factors[0].positions.length, first = first_slot(job.pieces, sample);
  if (depth_of(job.pieces, sample, length) > kMostOwnDepth) return;
  for (i64 slot = first; slot < first_slot(job.pieces, sample + 1); ++slot) {
    body(Stretch{piece_at(job.pieces, slot), {0, length}, 1}, (slot - first) * length);
  }
}

}  // namespace

template <class T>
void own_grams(const OwnGrams& job, i64 first, i64 end, i64 part, T* scratch) {
  Ahead ahead(reinterpret_cast<u64*>(scratch));
  T* const grams[2] = {scratch + kAheadScratch, scratch + kAheadScratch + kOwnGramEntries};
  T* const packed = grams[1] + kOwnGramEntries;
  alignas(64) static constexpr T kZeros[kGramBytes / sizeof(T)] = {};
  const T* rows[kMostOwnDepth + kRows + kColumns];
  for (Chunk chunk = chunk_at<T>(job, first, 0, 0), later; chunk.sample < end; chunk = later) {
    later = chunk_at<T>(job, chunk.sample, chunk.side, chunk.features.first + chunk.features.count);
    Totals& totals = job.totals[chunk.sample * job.parts + part];
    const i64 depth = depth_of(job.pieces, chunk.sample, job.factors[0].positions.length);
    if (depth > kMostOwnDepth) {
      totals = {{0, infinity(), 0, 0}};
      continue;
    }
    // body(row, column, where that tile's entries lie). Returns the number of entries.
    const auto for_tiles = [&](auto body) {
      i64 at = 0;
      for (i64 row = part * kRows; row < depth; row += job.parts * kRows) {
        for (i64 column = row; column < depth; column += kColumns, at += kEntries)
          body(row, column, at);
      }
      return at;
    };

    const i64 stride = padded_stride<T>(chunk.features.count);
    const i64 steps = ceil_div(chunk.features.count, kLanes<T>);
    const View& view = job.factors[chunk.side];
    // A few positions are read too few times to repay a copy.
    const bool is_in_place = depth <= 16 && view.dtype == kDtype<T> &&
                             is_contiguous(view, view.features) &&
                             chunk.features.count % kLanes<T> == 0;
    for_stretches(job, chunk.sample, [&](const Stretch& stretch, i64 row) {
      if (!is_in_place) pack(view, stretch, chunk.features, T{1}, packed + row * stride, stride);
      for (i64 p = 0; p < stretch.positions.count; ++p, ++row) {
        rows[row] = is_in_place ? reinterpret_cast<const T*>(
                                      address_of(view, stretch.piece, p, chunk.features.first))
                                : packed + row * stride;
      }
    });
    for (int r = 0; r < greater(kRows, kColumns); ++r) rows[depth + r] = kZeros;
    ahead.restart();
    if (later.sample < end && !is_in_place) {
      for_stretches(job, later.sample, [&](const Stretch& stretch, i64) {
        ahead.add(job.factors[later.side], stretch, later.features);
      });
    }
    ahead.close();
    T* const gram = grams[chunk.side];
    for_tiles([&](i64 row, i64 column, i64 at) {
      if (chunk.features.first == 0) clear(gram + at, kEntries);
      const auto add = depth - row > 2 ? add_inner_products<kRows, T> : add_inner_products<2, T>;
      add(rows + row, rows + column, steps, ahead.take(ceil_div(steps, 2)), gram + at);
    });
    if (later.sample == chunk.sample) continue;

    // Only the upper triangle counts, and half of the diagonal.
    const i64 entries = for_tiles([&](i64 row, i64 column, i64 at) {
      for (int i = 0; i < kEntries && column < row + kRows; ++i) {
        const i64 below = row + i / kColumns - (column + i % kColumns);
        if (below >= 0) gram[at + i] *= below ? T{0} : T{0.5};
      }
    });
    totals = totals_of(grams[0], grams[1], entries);
  }
}

template <class T>
void gram_products(const GramProduct& job, i64 first, i64 end) {
  for (i64 sample = first; sample < end; ++sample) {
    const auto at = [&](const void* gram) {
      return static_cast<const T*>(gram) + sample * job.entries;
    };
    finish(job, sample, totals_of(at(job.left), at(job.right), job.entries));
  }
}

template <class T>
void lookup_gram_rows(const LookupGram& shared_job, i64 first, i64 end) {
  const LookupGram job = shared_job;  // so that the compiler knows that stores cannot change it
  const i64 length = job.lookup.indices.positions.length, others = job.other.positions.length;
  constexpr i64 kRun = 128;  // indices that are looked up in one row of the other factor together
  for (i64 row = first, count; row < end; row += count) {
    const i64 sample = row / length;
    count = lesser(kRun, lesser(end, (sample + 1) * length) - row);
    i64 indices[kRun];
    for (i64 i = 0; i < count; ++i)
      indices[i] = index_at(job.lookup.indices, sample, row % length + i);
    T* to = static_cast<T*>(job.gram) + row * others;
    for (i64 other = 0; other < others; ++other) {
      for (i64 i = 0; i < count; ++i)
        to[i * others + other] = static_cast<T>(lookup_entry(job, sample, indices[i], other));
    }
  }
}

template void own_grams(const OwnGrams&, i64, i64, i64, float*);
template void own_grams(const OwnGrams&, i64, i64, i64, double*);
template void gram_products<float>(const GramProduct&, i64, i64);
template void gram_products<double>(const GramProduct&, i64, i64);
template void lookup_gram_rows<float>(const LookupGram&, i64, i64);
template void lookup_gram_rows<double>(const LookupGram&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
