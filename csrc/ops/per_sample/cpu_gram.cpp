// Gram matrices of short sequences, with lanes along the features, so that nothing is transposed.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;

constexpr int kRows = kRegisters / 8, kEntries = kRows * kGramSide;

// Lane i is the sum of the lanes of vectors[i]. The vectors are overwritten.
template <class T>
GRADVAR_INLINE Vector<T> sum_each(Vector<T>* vectors) {
  constexpr int kSide = kLanes<T>;
  GRADVAR_UNROLL for (int half = kSide / 2; half > 0; half /= 2) {
    GRADVAR_UNROLL for (int i = 0; i < half; ++i) {
      const Vector<T> a = vectors[i], b = vectors[i + half];
      vectors[i] =
          interleave<0>(a, b, AllLanes<kSide>{}) + interleave<kSide / 2>(a, b, AllLanes<kSide>{});
    }
  }
  return vectors[0];
}

// entries[r * kGramSide + c] = <rows[r], columns[c]>, over at least a vector's worth of features.
template <class T, class In>
GRADVAR_INLINE void inner_products(const char* const* rows, const char* const* columns,
                                   i64 features, T* entries) {
  Vector<T> sums[kEntries] = {};
  const auto add = [&](i64 feature, auto keep) __attribute__((always_inline)) {
    const auto at = [&](const char* from) {
      return keep(load_converted<T, In>(from + feature * sizeof(In)));
    };
    Vector<T> right[kGramSide];
    GRADVAR_UNROLL for (int c = 0; c < kGramSide; ++c) right[c] = at(columns[c]);
    GRADVAR_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vector<T> left = at(rows[r]);
      GRADVAR_UNROLL for (int c = 0; c < kGramSide; ++c) sums[r * kGramSide + c] += left * right[c];
    }
  };
  const i64 last = features - kLanes<T>;
  for (i64 feature = 0; feature <= last; feature += kLanes<T>) {
    add(feature, [](Vector<T> values) { return values; });
  }
  if (const int rest = features % kLanes<T>) {  // the last vector overlaps the one before it
    Vector<T> lanes;
    GRADVAR_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
    const auto unseen = lanes >= static_cast<T>(kLanes<T> - rest);
    add(last, [&](Vector<T> values) { return unseen ? values : Vector<T>{}; });
  }
  GRADVAR_UNROLL for (int i = 0; i < kEntries; i += kLanes<T>) {
    store(entries + i, sum_each<T>(sums + i));
  }
}

template <class T, class In>
void strip_of(const DirectGram& job, i64 sample, i64 first) {
  const i64 height = job.a.positions.length, width = job.b.positions.length;
  T* const gram = static_cast<T*>(job.gram) + sample * height * width;
  const char *rows[kGramSide], *columns[kGramSide];
  for (int r = 0; r < kGramSide; ++r)
    rows[r] = address_of(job.a, sample, lesser(first + r, height - 1), 0);
  for (i64 column = job.symmetric ? first : 0; column < width; column += kGramSide) {
    for (int c = 0; c < kGramSide; ++c)
      columns[c] = address_of(job.b, sample, lesser(column + c, width - 1), 0);
    T block[kGramSide][kGramSide];
    for (int r = 0; r < kGramSide; r += kRows)
      inner_products<T, In>(rows + r, columns, job.a.features.length, &block[0][0] + r * kGramSide);
    const auto put = [&](i64 down, i64 across) __attribute__((always_inline)) {
      for (i64 r = 0; r < down; ++r) {
        for (i64 c = 0; c < across; ++c) gram[(first + r) * width + column + c] = block[r][c];
      }
      for (i64 c = 0; job.symmetric && c < across; ++c) {
        for (i64 r = 0; r < down; ++r) gram[(column + c) * width + first + r] = block[r][c];
      }
    };
    const i64 down = lesser<i64>(kGramSide, height - first);
    const i64 across = lesser<i64>(kGramSide, width - column);
    down == kGramSide&& across == kGramSide ? put(kGramSide, kGramSide) : put(down, across);
  }
}

}  // namespace

template <class T>
void gram_strips(const DirectGram& job, i64 first, i64 end) {
  const i64 strips = ceil_div(job.a.positions.length, kGramSide);
  with_storage(job.a.dtype, [&](auto storage) {
    for (i64 item = first; item < end; ++item)
      strip_of<T, decltype(storage)>(job, item / strips, item % strips * kGramSide);
  });
}

template <class T>
void gram_products(const GramProduct& job, i64 first, i64 end) {
  using V = Vector<double>;
  const i64 whole = job.entries / kLanes<double> * kLanes<double>;
  for (i64 sample = first; sample < end; ++sample) {
    const auto at = [&](const void* gram, i64 i) {
      const i64 entry = sample * job.entries + i;
      return load_converted<double, T>(static_cast<const char*>(gram) + entry * sizeof(T));
    };
    V products{}, sizes{}, lefts{}, rights{};
    for (i64 i = 0; i < whole; i += kLanes<double>) {
      const V left = at(job.left, i), right = at(job.right, i), product = left * right;
      products += product;
      sizes += product < 0 ? -product : product;
      lefts += left * left;
      rights += right * right;
    }
    Totals totals{{sum(products), sum(sizes), sum(lefts), sum(rights)}};
    for (i64 i = whole; i < job.entries; ++i) add(job, sample, i, totals);
    finish(job, sample, totals);
  }
}

template void gram_strips<float>(const DirectGram&, i64, i64);
template void gram_strips<double>(const DirectGram&, i64, i64);
template void gram_products<float>(const GramProduct&, i64, i64);
template void gram_products<double>(const GramProduct&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
