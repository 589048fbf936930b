#include "ops/inner/tiles.h"

#include <algorithm>

namespace gradvar::inner {

template <class T>
GradientTile<T>::GradientTile(Call& call, i64 entries, const Gram<T>& gram)
    : call_(call), first_(gram), second_(call, entries), total_(call.reserve<double>(entries)) {}

template <class T>
double* GradientTile<T>::of(const std::vector<Pair>& parameters, Span rows, Span columns) {
  filled_ = false;
  for (const Pair& pair : parameters) {
    const Gradients a = pair.a->slice(rows.first, rows.count);
    const Gradients b = pair.b->slice(columns.first, columns.count);
    const Gradients& other = pair.a == pair.b && rows.first == columns.first ? a : b;
    pair.is_factored() ? add_factored(a, other) : add_bands(a, other);
  }
  return total_;
}

template <class T>
void GradientTile<T>::add(Floats first, Floats second, double factor, i64 rows, i64 columns) {
  add_gram<T>(call_, {{}, first, second, factor, total_, columns, filled_}, rows);
  filled_ = true;
}

template <class T>
void GradientTile<T>::add_factored(const Gradients& a, const Gradients& b) {
  const auto gram_of = [&](const Gram<T>& gram, View per_sample::Term::* side) {
    const Rows mine{a.terms[0].*side, a.samples}, theirs{b.terms[0].*side, b.samples};
    return gram.of(mine, &a == &b ? mine : theirs);
  };
  const Floats left = gram_of(first_, &per_sample::Term::left);
  const Floats right = gram_of(second_, &per_sample::Term::right);
  add(left, right, a.terms[0].factor * b.terms[0].factor, a.samples, b.samples);
}

template <class T>
void GradientTile<T>::add_bands(const Gradients& a, const Gradients& b) {
  constexpr i64 kLongestSum = 1 << 16;  // of float32 products; then they join a float64 total
  const Call::Scope scope(call_);
  const bool same = &a == &b;
  const i64 own = is_in_place(a) ? 0 : a.samples, others = same || is_in_place(b) ? 0 : b.samples;
  const i64 fitting =
      2 * per_sample::chunk_bytes(call_) / i64{sizeof(T)} / std::max(own + others, 1LL);
  const i64 rows = band_rows(a, std::min(kLongestSum, fitting));
  T *buffer = call_.reserve<T>(own * rows * a.columns),
    *rest = call_.reserve<T>(others * rows * a.columns);
  per_sample::for_bands(a, rows, [&](product::Band band) {
    const Rows mine = rows_of(call_, a, band, buffer);
    const Rows theirs = same ? mine : rows_of(call_, b, band, rest);
    add(first_.of(mine, same ? mine : theirs), {}, mine.factor * theirs.factor, a.samples,
        b.samples);
  });
}

template class GradientTile<float>;
template class GradientTile<double>;

}  // namespace gradvar::inner
