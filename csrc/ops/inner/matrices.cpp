#include "ops/inner/matrices.h"

#include <algorithm>

#include "ops/inner/cpu.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::inner {
namespace {

// The rows as a product's factor: its features are the rows, and its samples are runs of `depth`
// of their elements.
View as_factor(const Rows& rows, i64 depth) {
  View view = rows.view;
  view.positions = one_axis(depth, rows.view.features.stride[0]);
  view.features = one_axis(rows.count, rows.view.sample_stride);
  view.sample_stride = depth * rows.view.features.stride[0];
  return view;
}

// As many entries of a product as occupy the device.
i64 busy_entries(const Call& call) {
  return call.on_gpu() ? i64{call.multiprocessors()} << 15 : 1 << 21;
}

}  // namespace

Rows Rows::columns(i64 first, i64 length) const {
  Rows part = *this;
  if (view.data) part.view.data += first * view.features.stride[0];
  part.view.features = one_axis(length, view.features.stride[0]);
  return part;
}

bool is_in_place(const Gradients& gradients) {
  return gradients.stored() && gradients.stored()->left.features.count == 1 &&
         !gradients.scale.data;
}

i64 band_rows(const Gradients& gradients, i64 elements) {
  const i64 fitting = std::clamp(elements / gradients.columns, 1LL, gradients.rows);
  const i64 even = ceil_div(gradients.rows, ceil_div(gradients.rows, fitting));
  return even < 256 ? even : std::min(gradients.rows, round_up(even, 64));  // whole register tiles
}

template <class T>
Rows rows_of(Call& call, const Gradients& gradients, product::Band band, T* buffer) {
  const i64 samples = gradients.samples;
  if (is_in_place(gradients)) {
    const per_sample::Term& term = gradients.terms[0];
    return Rows{term.left, samples, term.factor}.columns(band.first_row * band.columns,
                                                         band.rows * band.columns);
  }
  per_sample::form_into<T>(call, gradients,
                           {samples, samples, nullptr, band, buffer, false, nullptr});
  return {dense_rows(buffer, band.rows * band.columns), samples};
}

template <class T>
Gram<T>::Gram(Call& call, i64 entries)
    : call_(call),
      capacity_(std::max(entries, std::min(busy_entries(call), 256 * entries))),
      planes_(call.reserve<T>(capacity_)) {}

// A deep product of few rows has too few tiles to share out, so each stretch of its depth gets a
// plane of its own. That also keeps float32 sums short.
template <class T>
Floats Gram<T>::of(const Rows& a, const Rows& b) const {
  const i64 entries = a.count * b.count, depth = a.width();
  const i64 planes = std::clamp(depth / (call_.on_gpu() ? 256 : 1024), 1LL, capacity_ / entries);
  const auto multiply = [&](i64 first, i64 runs, i64 length) {
    const product::Band band{0, a.count, b.count};
    product::run<T>(call_,
                    product::Product{as_factor(a.columns(first, runs * length), length),
                                     as_factor(b.columns(first, runs * length), length),
                                     1,
                                     a.count,
                                     {runs, runs, nullptr, band, planes_, first > 0, nullptr},
                                     &a == &b});
  };
  multiply(0, planes, depth / planes);
  if (const i64 rest = depth % planes) multiply(depth - rest, 1, rest);
  const Floats result{planes_, kDtype<T>};
  if (planes > 1) for_each(call_, JoinPlanes{{}, result, planes, entries}, entries);
  return result;
}

template <class T>
void add_gram(Call& call, const AddGram& job, i64 rows) {
  for_each_row(call, job, rows, job.columns, GRADVAR_DISPATCH(add_gram_rows<T>));
}

template Rows rows_of(Call&, const Gradients&, product::Band, float*);
template Rows rows_of(Call&, const Gradients&, product::Band, double*);
template class Gram<float>;
template class Gram<double>;
template void add_gram<float>(Call&, const AddGram&, i64);
template void add_gram<double>(Call&, const AddGram&, i64);

}  // namespace gradvar::inner
