// Moments, by the cheapest algorithm for the shape.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "primitives/reduce/jobs.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using reduce::kGroups, reduce::MergeBatch, reduce::State;

// Sums in float32 run over at most this many samples before they move to float64.
constexpr i64 kRoundSamples = 4096;

i64 width_of(product::Band band) { return band.rows * band.columns; }

// Forms a band's gradients a few samples at a time. The outputs start at that band. Their state
// may lie in the workspace, so `folds` says whether there is one.
template <class T>
void fold_band(Call& call, const Gradients& gradients, product::Band band, i64 samples,
               const Outputs& outputs, Condition condition, bool folds) {
  const Call::Scope scope(call);
  const i64 width = width_of(band);
  T* buffer = call.reserve<T>(samples * width);
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    const Outputs own = outputs.from_sample(first);
    form_into<T>(call, slice,
                 {slice.samples, slice.samples, nullptr, band, buffer, false, condition});
    if (own.norms) {
      reduce::row_norms(call, dense_rows(buffer, width), slice.samples, 1, own.norms,
                        band.first_row > 0);
    }
    if (own.sum) {
      product::sum_rows(call, buffer, slice.samples, width, 1 / slice.terms[0].factor, own.sum,
                        own.adds_to_sum);
    }
    if (folds) {
      reduce::fold(call, dense_rows(buffer, width), slice.samples, own.state, own.groups,
                   condition);
    }
  });
}

template <class T>
void statistics_by_forming(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  // Folding is cheaper with several samples to a group, and forming with many rows to a band.
  const i64 per_group = chunk_bytes(call) / (64 * gradients.columns * kGroups * sizeof(T));
  const Chunk chunk(call, gradients, kGroups * std::clamp(per_group, 1LL, 8LL), sizeof(T));
  const bool checked = sizeof(T) == 4 && outputs.state.deviations;
  // A batch that may be formed again is kept apart until it has passed, unless it is the first.
  const bool apart = checked && outputs.state.count > 0;
  const i64 width = apart ? chunk.rows * gradients.columns : 0;
  const State spare{0, call.reserve<double>(width), call.reserve<double>(width)};
  int* redo = call.reserve<int>(1);
  for_bands(gradients, chunk.rows, [&](product::Band band) {
    Outputs own = outputs.from_band(band, sizeof(T) == 8);
    const State running = own.state;
    if (apart) own.state = spare;
    fold_band<T>(call, gradients, band, chunk.samples, own, nullptr, outputs.state.mean);
    if (!checked) return;
    const State batch{gradients.samples, own.state.mean, own.state.deviations};
    product::clear(call, redo, sizeof *redo);
    for_each(call, CheckBatch{{}, running, batch, redo}, width_of(band));
    fold_band<double>(call, gradients, band, ceil_div(chunk.samples, 2), {nullptr, own.state}, redo,
                      true);
    if (apart) for_each(call, MergeBatch{{}, running, batch, 1}, width_of(band));
  });
}

// Adds a band's sums by group to the outputs' groups and sum. Leaves their total in `totals`,
// divided by what it returns.
template <class T>
double sum_groups(Call& call, const Gradients& gradients, product::Band band, Outputs own,
                  double* totals) {
  const Call::Scope scope(call);
  const i64 outputs = std::min<i64>(kGroups, gradients.samples);
  T* buffer = call.reserve<T>(outputs * width_of(band));
  form_into<T>(call, gradients,
               {gradients.samples, outputs, nullptr, band, buffer, false, nullptr});
  if (own.sum) {
    product::sum_rows(call, buffer, outputs, width_of(band), 1 / gradients.terms[0].factor, own.sum,
                      own.adds_to_sum);
  }
  own.groups.energies = nullptr;  // these rows are not samples
  reduce::fold(call, dense_rows(buffer, width_of(band)), outputs, {0, totals, nullptr}, own.groups);
  return static_cast<double>(outputs);
}

// Without variances, the sums of groups are all that the moments need.
template <class T>
void mean_by_groups(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  const i64 rows = Chunk(call, gradients.slice(0, kGroups), kGroups, sizeof(T)).rows;
  double* totals = call.reserve<double>(rows * gradients.columns);
  for_bands(gradients, rows, [&](product::Band band) {
    const Outputs own = outputs.from_band(band, sizeof(T) == 8);
    const double divisor = sum_groups<T>(call, gradients, band, own, totals);
    const State batch{gradients.samples, totals, nullptr};
    for_each(call, MergeBatch{{}, own.state, batch, divisor / gradients.samples}, width_of(band));
  });
}

// The sum of one product, as Outputs has it.
template <class T>
void form_sum(Call& call, Gradients gradients, product::Band band, void* sum, bool accumulate) {
  gradients.terms[0].factor = 1;
  gradients.scale = {};
  form_into<T>(call, gradients, {gradients.samples, 1, nullptr, band, sum, accumulate, nullptr});
}

// For a step that knows no scale: body(state) gives it a batch's moments, which then join `state`.
template <class Body>
void add_with_scale(Call& call, const State& state, i64 samples, i64 width, Scale scale,
                    Body body) {
  if (!scale.data) return body(state);
  const Call::Scope scope(call);
  State batch = state;
  if (state.count) {
    batch = {0, call.reserve<double>(width), call.reserve<double>(width)};
  }
  body(batch);
  batch.count = samples;
  for_each(call, MergeBatch{{}, state, batch, 1, scale}, width);
}

// Two matrix products in all: the sum, and the sum of squares.
template <class T>
void rank_one_moments(Call& call, const Gradients& gradients, const Outputs& outputs,
                      const void* batch_sum) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const bool is_grouped = outputs.groups.sums;
  const i64 samples = gradients.samples, buffers = is_grouped ? kGroups : 2;
  const i64 rows = Chunk(call, gradients.slice(0, buffers), buffers, sizeof(T)).rows;
  Extremes* extremes = call.reserve<Extremes>(1);
  product::clear(call, extremes, sizeof *extremes);
  Gradients squared = gradients;
  squared.terms[0].left = squares_of<T>(call, term.left, samples, extremes);
  squared.terms[0].right = squares_of<T>(call, term.right, samples, extremes);
  T* squares = call.reserve<T>(rows * gradients.columns);
  double* totals = call.reserve<double>(batch_sum && !is_grouped ? 0 : rows * gradients.columns);

  for_bands(gradients, rows, [&](product::Band band) {
    const Outputs own = outputs.from_band(band, sizeof(T) == 8);
    MergeRankOne job{{},      term.left, term.right, term.factor, samples,  band,     totals,
                     squares, kDtype<T>, kDtype<T>,  term.factor, extremes, own.state};
    const double divisor = is_grouped ? sum_groups<T>(call, gradients, band, own, totals) : 0;
    if (is_grouped && !gradients.scale.data) {
      job.sums_factor = divisor;
      job.sums_dtype = Dtype::kFloat64;
    } else if (batch_sum) {
      job.sums = static_cast<const T*>(batch_sum) + band.first_row * band.columns;
    } else if (own.sum && !own.adds_to_sum) {
      job.sums = own.sum;
      form_sum<T>(call, gradients, band, own.sum, false);
    } else {
      form_sum<T>(call, gradients, band, totals, false);
      if (own.sum)
        product::sum_rows(call, reinterpret_cast<T*>(totals), 1, width_of(band), 1, own.sum, true);
    }
    form_sum<T>(call, squared, band, squares, false);
    add_with_scale(call, own.state, samples, width_of(band), gradients.scale_of(band),
                   [&](State state) {
                     job.state = state;
                     for_each_row(call, job, band.rows, band.columns,
                                  GRADVAR_DISPATCH(merge_rank_one_rows<T>));
                   });
  });
}

// With few positions, sums over many samples and the factors' own norms cost less than a look at
// each sample's gradient.
bool prefers_sums(const Call& call, const Gradients& gradients, const Outputs& outputs) {
  // With no more samples than groups, the groups' sums would be the gradients themselves.
  if (gradients.samples <= (outputs.groups.sums ? kGroups : 2)) return false;
  if (gradients.rank_one()) return true;
  if (outputs.state.deviations || (outputs.groups.sums && gradients.samples <= 2 * kGroups))
    return false;
  return prefers_grams(call, gradients, true);
}

template <class T>
void add_product_statistics(Call& call, const Gradients& gradients, const Outputs& outputs,
                            const void* batch_sum) {
  const bool by_sums = prefers_sums(call, gradients, outputs);
  if (!by_sums && suits_fusing(call, gradients, outputs.state.mean))
    return fuse(call, gradients, outputs);
  if (outputs.sum && gradients.scale.data) {  // all that is formed from here on has the scale
    form_sum<T>(call, gradients, gradients.whole(), outputs.sum, outputs.adds_to_sum);
    if (!outputs.state.mean) {
      return outputs.norms ? squared_norms(call, gradients, outputs.norms, false) : void();
    }
    Outputs rest = outputs;
    rest.sum = nullptr;
    return add_product_statistics<T>(call, gradients, rest, outputs.sum);
  }
  if (!by_sums) return statistics_by_forming<T>(call, gradients, outputs);
  const Call::Scope scope(call);
  const i64 factor_bytes = (gradients.rows + gradients.columns) * sizeof(T);
  const i64 round = std::clamp<i64>(chunk_bytes(call) / factor_bytes, 256, kRoundSamples);
  double* spare_norms = call.reserve<double>(round);
  for_slices(gradients, round, [&](const Gradients& slice, i64 first) {
    const Outputs own = outputs.from_sample(first);
    if (own.norms || own.groups.sums) {
      double* norms = own.norms ? own.norms : spare_norms;
      squared_norms(call, slice, norms, false);
      reduce::add_energies(call, norms, slice.samples, own.groups);
    }
    if (own.state.deviations) {
      rank_one_moments<T>(call, slice, own,
                          slice.samples == gradients.samples ? batch_sum : nullptr);
    } else if (own.state.mean) {
      mean_by_groups<T>(call, slice, own);
    } else {
      form_sum<T>(call, slice, slice.whole(), own.sum, own.adds_to_sum);
    }
  });
}

}  // namespace

template <class T>
View squares_of(Call& call, const View& factor, i64 samples, Extremes* extremes) {
  const i64 width = factor.features.length;
  T* squares = call.reserve<T>(samples * width);
  for_each_row(call, SquareFactor{{}, factor, squares, kDtype<T>, extremes}, samples, width,
               GRADVAR_DISPATCH(square_samples<T>));
  return dense_rows(squares, width);
}

template View squares_of<float>(Call&, const View&, i64, Extremes*);
template View squares_of<double>(Call&, const View&, i64, Extremes*);

Outputs Outputs::from_sample(i64 first) const {
  Outputs later = *this;
  later.norms = advanced(norms, first);
  later.state.count += first;
  later.groups.sample += first;
  later.adds_to_sum |= first > 0;
  return later;
}

Outputs Outputs::from_band(product::Band band, bool is_double) const {
  const i64 first = band.first_row * band.columns;
  Outputs part = *this;
  part.state = {state.count, advanced(state.mean, first), advanced(state.deviations, first)};
  part.groups.parameter += first;
  part.sum = advanced(static_cast<char*>(sum), first * (is_double ? 8 : 4));
  return part;
}

void add_statistics(Call& call, const Gradients& gradients, const Outputs& outputs,
                    const void* batch_sum) {
  if (const Term* term = gradients.stored(); term && term->factor == 1) {
    if (outputs.norms) squared_norms(call, gradients, outputs.norms, false);
    const i64 samples = gradients.samples;
    add_with_scale(
        call, outputs.state, samples, gradients.parameters(), gradients.scale, [&](State state) {
          reduce::fold(call, term->left, samples, state, outputs.groups, nullptr, gradients.scale);
        });
  } else if (gradients.only(Kind::kLookup)) {
    add_token_statistics(call, gradients, outputs);
  } else if (gradients.is_double || !gradients.has_product()) {
    add_product_statistics<double>(call, gradients, outputs, batch_sum);
  } else {
    add_product_statistics<float>(call, gradients, outputs, batch_sum);
  }
}

}  // namespace gradvar::per_sample
