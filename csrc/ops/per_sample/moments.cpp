// Moments, by the cheapest algorithm for the shape.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "primitives/reduce/jobs.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using reduce::Groups, reduce::kGroups, reduce::MergeBatch, reduce::State;

// Sums in float32 run over at most this many samples before they move to float64.
constexpr i64 kRoundSamples = 4096;

i64 width_of(product::Band band) { return band.rows * band.columns; }

State from_band(State state, product::Band band) {
  const i64 first = band.first_row * band.columns;
  return {state.count, advanced(state.mean, first), advanced(state.deviations, first)};
}

Groups from_band(Groups groups, product::Band band) {
  groups.parameter += band.first_row * band.columns;
  return groups;
}

// Forms a band's gradients a few samples at a time, and folds them into a state of its size.
template <class T>
void fold_band(Call& call, const Gradients& gradients, product::Band band, i64 samples, State state,
               Groups groups, double* norms, Condition condition) {
  const Call::Scope scope(call);
  T* buffer = call.reserve<T>(samples * width_of(band));
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    form_into<T>(call, slice,
                 {slice.samples, slice.samples, nullptr, band, buffer, false, condition});
    if (norms) {
      reduce::row_norms(call, dense_rows(buffer, width_of(band)), slice.samples, 1, norms + first,
                        band.first_row > 0);
    }
    reduce::fold(call, dense_rows(buffer, width_of(band)), slice.samples, state, groups, condition);
    state.count += slice.samples;
    groups.sample += slice.samples;
  });
}

template <class T>
void moments_by_forming(Call& call, const Gradients& gradients, double* norms, State state,
                        Groups groups) {
  const Call::Scope scope(call);
  // Folding is cheaper with several samples to a group, and forming with many rows to a band.
  const i64 per_group = chunk_bytes(call) / (64 * gradients.columns * kGroups * sizeof(T));
  const Chunk chunk(call, gradients, kGroups * std::clamp(per_group, 1LL, 8LL), sizeof(T));
  const bool checked = sizeof(T) == 4 && state.deviations;
  // A batch that may be formed again is kept apart until it has passed, unless it is the first.
  const bool apart = checked && state.count > 0;
  const i64 width = apart ? chunk.rows * gradients.columns : 0;
  const State spare{0, call.reserve<double>(width), call.reserve<double>(width)};
  int* redo = call.reserve<int>(1);
  for_bands(gradients, chunk.rows, [&](product::Band band) {
    const State running = from_band(state, band), target = apart ? spare : running;
    fold_band<T>(call, gradients, band, chunk.samples, target, from_band(groups, band), norms,
                 nullptr);
    if (!checked) return;
    const State batch{gradients.samples, target.mean, target.deviations};
    product::clear(call, redo, sizeof *redo);
    for_each(call, CheckBatch{{}, running, batch, redo}, width_of(band));
    fold_band<double>(call, gradients, band, ceil_div(chunk.samples, 2), target, {}, nullptr, redo);
    if (apart) for_each(call, MergeBatch{{}, running, batch, 1}, width_of(band));
  });
}

void add_energies(Call& call, const Gradients& gradients, const Groups& groups) {
  const Call::Scope scope(call);
  double* norms = call.reserve<double>(gradients.samples);
  squared_norms(call, gradients, norms, false);
  reduce::add_energies(call, norms, gradients.samples, groups);
}

// Adds a band's sums by group to `groups`. Leaves their total in `totals`, divided by what it
// returns.
template <class T>
double sum_groups(Call& call, const Gradients& gradients, product::Band band, Groups groups,
                  double* totals) {
  const Call::Scope scope(call);
  const i64 outputs = std::min<i64>(kGroups, gradients.samples);
  T* buffer = call.reserve<T>(outputs * width_of(band));
  form_into<T>(call, gradients,
               {gradients.samples, outputs, nullptr, band, buffer, false, nullptr});
  groups.energies = nullptr;  // these rows are not samples
  reduce::fold(call, dense_rows(buffer, width_of(band)), outputs, {0, totals, nullptr}, groups);
  return static_cast<double>(outputs);
}

// Without variances, norms and the sums of groups are all that is needed.
template <class T>
void mean_by_groups(Call& call, const Gradients& gradients, State state, Groups groups) {
  const Call::Scope scope(call);
  const i64 rows = Chunk(call, gradients.slice(0, kGroups), kGroups, sizeof(T)).rows;
  double* totals = call.reserve<double>(rows * gradients.columns);
  add_energies(call, gradients, groups);
  for_bands(gradients, rows, [&](product::Band band) {
    const double divisor = sum_groups<T>(call, gradients, band, from_band(groups, band), totals);
    for_each(call,
             MergeBatch{{},
                        from_band(state, band),
                        {gradients.samples, totals, nullptr},
                        divisor / gradients.samples},
             width_of(band));
  });
}

template <class T>
View squares_of(Call& call, const View& factor, i64 samples, Extremes* extremes) {
  const i64 width = factor.features.length;
  T* squares = call.reserve<T>(samples * width);
  for_each_row(call, SquareFactor{{}, factor, squares, kDtype<T>, extremes}, samples, width,
               GRADVAR_DISPATCH(square_samples<T>));
  return dense_rows(squares, width);
}

// Two matrix products in all: the sum, and the sum of squares.
template <class T>
void rank_one_moments(Call& call, const Gradients& gradients, const void* batch_sum, State state,
                      Groups groups) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const i64 samples = gradients.samples, buffers = groups.sums ? kGroups : 2;
  const i64 rows = Chunk(call, gradients.slice(0, buffers), buffers, sizeof(T)).rows;
  Extremes* extremes = call.reserve<Extremes>(1);
  product::clear(call, extremes, sizeof *extremes);
  Gradients squared = gradients;
  squared.terms[0].left = squares_of<T>(call, term.left, samples, extremes);
  squared.terms[0].right = squares_of<T>(call, term.right, samples, extremes);
  squared.terms[0].factor = 1;
  T* squares = call.reserve<T>(rows * gradients.columns);
  double* totals = call.reserve<double>(batch_sum && !groups.sums ? 0 : rows * gradients.columns);
  if (groups.sums) add_energies(call, gradients, groups);

  for_bands(gradients, rows, [&](product::Band band) {
    MergeRankOne job{{},
                     term.left,
                     term.right,
                     term.factor,
                     samples,
                     band,
                     totals,
                     squares,
                     kDtype<T>,
                     kDtype<T>,
                     1,
                     extremes,
                     from_band(state, band)};
    if (groups.sums) {
      job.sums_factor = sum_groups<T>(call, gradients, band, from_band(groups, band), totals);
      job.sums_dtype = Dtype::kFloat64;
    } else if (batch_sum) {
      job.sums = static_cast<const T*>(batch_sum) + band.first_row * band.columns;
      job.sums_factor = term.factor;
    } else {
      form_into<T>(call, gradients, {samples, 1, nullptr, band, totals, false, nullptr});
    }
    form_into<T>(call, squared, {samples, 1, nullptr, band, squares, false, nullptr});
    for_each_row(call, job, band.rows, band.columns, GRADVAR_DISPATCH(merge_rank_one_rows<T>));
  });
}

template <class T>
void add_product_moments(Call& call, const Gradients& gradients, const void* batch_sum,
                         double* norms, State state, Groups groups) {
  // With no more samples than groups, the groups' sums would be the gradients themselves.
  const bool many = gradients.samples > (groups.sums ? kGroups : 2);
  const bool by_squares = many && state.deviations && gradients.rank_one();
  const bool by_groups =
      many && !state.deviations &&
      (gradients.rank_one() || (gradients.samples > 2 * kGroups && prefers_grams(call, gradients)));
  if (!by_squares && !by_groups)
    return moments_by_forming<T>(call, gradients, norms, state, groups);
  if (norms) squared_norms(call, gradients, norms, false);

  const i64 factor_bytes = (gradients.rows + gradients.columns) * sizeof(T);
  const i64 round = std::clamp<i64>(chunk_bytes(call) / factor_bytes, 256, kRoundSamples);
  for_slices(gradients, round, [&](const Gradients& slice, i64) {
    if (by_squares) {
      rank_one_moments<T>(call, slice, slice.samples == gradients.samples ? batch_sum : nullptr,
                          state, groups);
    } else {
      mean_by_groups<T>(call, slice, state, groups);
    }
    state.count += slice.samples;
    groups.sample += slice.samples;
  });
}

}  // namespace

void add_moments(Call& call, const Gradients& gradients, const void* batch_sum, double* norms,
                 State state, Groups groups) {
  if (const Term* term = gradients.stored(); term && term->factor == 1) {
    if (norms) squared_norms(call, gradients, norms, false);
    reduce::fold(call, term->left, gradients.samples, state, groups);
  } else if (gradients.only(Kind::kLookup)) {
    if (norms) squared_norms(call, gradients, norms, false);
    add_token_moments(call, gradients, state, groups);
  } else if (gradients.is_double || !gradients.has_product()) {
    add_product_moments<double>(call, gradients, batch_sum, norms, state, groups);
  } else {
    add_product_moments<float>(call, gradients, batch_sum, norms, state, groups);
  }
}

}  // namespace gradvar::per_sample
