// The inner products of per-sample gradients with one direction.
#include "ops/inner/doubt.h"
#include "ops/inner/positions.h"
#include "primitives/product/steps.h"
#include "primitives/reduce/steps.h"

namespace gradvar::inner {
namespace {

using per_sample::advanced;

// <left right^T, V> is <left^T V, right>: one product of the size of the layer's forward pass. For
// a lookup, left^T V is a row of V.
template <class T>
void add_by_positions(Call& call, const Term& term, i64 samples, const T* direction,
                      const Doubt& doubt, double* dots) {
  const i64 count = position_count(term, samples);
  const i64 at_once = positions_at_once(call, term, sizeof(T), call.on_gpu() ? 1 << 20 : 1 << 14);
  const Rows rows{dense_rows(direction, term.columns), term.rows};
  Rows columns{dense_rows(direction, 1), term.columns};
  columns.view.features = one_axis(term.rows, rows.view.sample_stride);
  const bool is_lookup = term.kind == Kind::kLookup;
  const bool keeps_right = is_lookup || term.columns <= term.rows;  // the narrower product

  for_spans(count, at_once, [&](Span span) {
    const Call::Scope scope(call);
    const Positions<T> some(call, term, span);
    const Rows& kept = keeps_right ? some.right : some.left;
    const void* table = direction;
    if (!is_lookup) {
      const Gram<T> gram(call, kept.count * kept.width());
      table = (keeps_right ? gram.of(some.left, columns) : gram.of(some.right, rows)).data;
      doubt.watch(kept, term.factor);
    }
    double* values = call.reserve<double>(kept.count);
    reduce::row_dots(call, kept.view, kept.count, 1, values, false, {table, kDtype<T>},
                     some.table_rows);
    add_blocks<double>(
        call, {{}, {values, Dtype::kFloat64}, {}, some.owners, {nullptr, 1}, term.factor, dots, 1});
  });
}

template <class T>
void add_by_forming(Call& call, const Gradients& gradients, const T* direction, double* dots) {
  per_sample::for_formed<T>(call, gradients, 2, [&](const per_sample::Formed& part) {
    reduce::row_dots(call, part.view, part.samples, 1, advanced(dots, part.first_sample), true,
                     {direction + part.first_entry, kDtype<T>});
  });
}

// The convolution kernel never unfolds its input, which pays once a sample has a few positions.
bool prefers_positions(const Term& term) {
  return has_positions(term) && (!term.right.windowed || term.mean_depth() < 16);
}

template <class T>
void dots_of(Call& call, const std::vector<Gradients>& parameters, const void* const* directions,
             double* dots) {
  const i64 samples = parameters[0].samples;
  const Doubt doubt(call, kDtype<T>);
  product::clear(call, dots, samples * sizeof(double));
  for (const Gradients& gradients : parameters) {
    const auto* direction =
        static_cast<const T*>(checked_pointer(*directions++, "each direction", sizeof(T)));
    for (const Term& term : gradients.terms) {
      Gradients alone = gradients;
      alone.terms = {term};
      if (alone.stored() && !alone.scale.data) {
        reduce::row_dots(call, term.left, samples, term.factor, dots, true, {direction, kDtype<T>});
      } else if (prefers_positions(term) && !alone.scale.data) {
        add_by_positions(call, term, samples, direction, doubt, dots);
      } else {
        add_by_forming(call, alone, direction, dots);
      }
    }
  }
  doubt.conclude(dots, 1, samples, false);
}

}  // namespace
}  // namespace gradvar::inner

using namespace gradvar;

gradvar_status gradvar_dot(const gradvar_term* terms, const int32_t* term_counts,
                           int32_t parameters, const void* const* directions, int32_t dtype,
                           double* dots, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const auto all = per_sample::checked_parameters(call, terms, term_counts, parameters);
    const auto of_dtype =
        per_sample::is_double_dtype(dtype) ? inner::dots_of<double> : inner::dots_of<float>;
    if (all[0].samples == 0) return;
    of_dtype(call, all, checked_pointer(directions, "directions"), checked_pointer(dots, "dots"));
  });
}
