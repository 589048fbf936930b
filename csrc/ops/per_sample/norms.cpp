// Squared norms, by the cheapest algorithm for the shape.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

template <class T>
void norms_by_forming(Call& call, const Gradients& gradients, double* norms, bool accumulate,
                      Condition condition) {
  if (call.ready() && !call.on_gpu() && !holds(condition)) return;
  const Call::Scope scope(call);
  // A few samples at once give every thread work when the parameter has few rows.
  const Chunk chunk(call, gradients, 2, sizeof(T));
  T* buffer = call.reserve<T>(chunk.samples * chunk.rows * gradients.columns);
  for_slices(gradients, chunk.samples, [&](const Gradients& slice, i64 first) {
    for_bands(gradients, chunk.rows, [&](product::Band band) {
      form_into<T>(call, slice,
                   {slice.samples, slice.samples, nullptr, band, buffer, false, condition});
      reduce::row_norms(call, dense_rows(buffer, band.rows * band.columns), slice.samples, 1,
                        advanced(norms, first), accumulate || band.first_row > 0, condition);
    });
  });
}

// Transposing the factors pays only where many positions share the cost, or the features are few.
bool suits_direct_gram(const View& view) {
  return !view.windowed && is_contiguous(view, view.features) && view.features.length >= 32 &&
         view.positions.length <= lesser<i64>(view.features.length, 128);
}

// gram[sample][position of a][position of b] = the inner product over features.
template <class T>
void form_gram(Call& call, const View& a, const View& b, i64 samples, T* gram) {
  if (!call.on_gpu() && a.dtype == b.dtype && suits_direct_gram(a) && suits_direct_gram(b)) {
    return for_rows(
        call, DirectGram{a, b, gram, &a == &b}, samples * ceil_div(a.positions.length, kGramSide),
        ceil_div(b.positions.length * a.features.length, 16), GRADVAR_DISPATCH(gram_strips<T>));
  }
  const product::Band band{0, a.positions.length, b.positions.length};
  product::run<T>(call, product::Product{transposed(a),
                                         transposed(b),
                                         1,
                                         band.rows,
                                         {samples, samples, nullptr, band, gram, false, nullptr},
                                         &a == &b});
}

i64 longest(const Gradients& gradients) {
  i64 length = 0;
  for (const Term& term : gradients.terms) length = std::max(length, term.positions());
  return length;
}

// |sum of L^T R|^2 is the sum, over pairs of terms, of <L L'^T, R R'^T>.
template <class T>
void norms_by_grams(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const i64 largest = longest(gradients) * longest(gradients);
  const i64 samples =
      std::clamp<i64>(chunk_bytes(call) / (2 * largest * sizeof(T) + 16), 1, gradients.samples);
  T *left = call.reserve<T>(samples * largest), *right = call.reserve<T>(samples * largest);
  double *own_norms = call.reserve<double>(samples), *scales = call.reserve<double>(samples);
  int* redo = call.reserve<int>(1);
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    for (size_t i = 0; i < slice.terms.size(); ++i) {
      for (size_t j = 0; j <= i; ++j) {
        const bool swap = slice.terms[j].kind == Kind::kLookup;
        const Term &a = slice.terms[swap ? j : i], &b = slice.terms[swap ? i : j];
        const i64 entries = a.positions() * b.positions();
        if (a.kind == Kind::kLookup) {
          for_each(call, LookupGram{{}, a.lookup(), b.left, b.skipped_row, left, kDtype<T>},
                   slice.samples * entries);
        } else {
          form_gram(call, a.left, b.left, slice.samples, left);
        }
        form_gram(call, a.right, b.right, slice.samples, right);
        const double weight = (i == j ? 1 : 2) * a.factor * b.factor;
        const GramProduct job{{},     left,   right, kDtype<T>, entries,
                              weight, i == j, i > 0, own_norms, scales};
        call.on_gpu()
            ? reduce_each(call, job, slice.samples, entries)
            : for_rows(call, job, slice.samples, entries, GRADVAR_DISPATCH(gram_products<T>));
      }
    }
    reduce_each(call, CheckNorms{{}, own_norms, scales, redo}, 1, slice.samples);
    norms_by_forming<double>(call, slice, own_norms, false, redo);
    for_each(call, PutNorms{{}, own_norms, nullptr, advanced(norms, first), accumulate},
             slice.samples);
  });
}

void norms_by_pairs(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const i64 samples = gradients.samples;
  const PairNorms job{term.left,
                      term.right,
                      term.pieces,
                      term.factor,
                      samples,
                      call.reserve<double>(samples),
                      call.reserve<double>(samples)};
  int* redo = call.reserve<int>(1);
  if (call.on_gpu()) {
    call.launch({PerSampleJob::kSource, "per_sample_pair_norms", kPairThreads, sizeof(PairShared)},
                grid_for(call, samples), job);
  } else {
    const i64 work = static_cast<i64>(1 + term.mean_depth() * (term.rows + term.columns));
    for_rows(call, job, samples, work, GRADVAR_DISPATCH(norms_of_pairs));
  }
  // In small slices, so that one long sample has few others formed with it.
  const i64 at_once = Chunk(call, gradients, 2, sizeof(double)).samples;
  for_slices(gradients, at_once, [&](const Gradients& slice, i64 first) {
    double* own_norms = advanced(job.norms, first);
    reduce_each(call, CheckNorms{{}, own_norms, advanced(job.scales, first), redo}, 1,
                slice.samples);
    norms_by_forming<double>(call, slice, own_norms, false, redo);
  });
  for_each(call, PutNorms{{}, job.norms, nullptr, norms, accumulate}, samples);
}

void rank_one_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const i64 samples = std::min(gradients.samples, chunk_bytes(call) / 16);
  double *left = call.reserve<double>(samples), *right = call.reserve<double>(samples);
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    const Term& term = slice.terms[0];
    reduce::row_norms(call, term.left, slice.samples, term.factor * term.factor, left, false);
    reduce::row_norms(call, term.right, slice.samples, 1, right, false);
    for_each(call, PutNorms{{}, left, right, advanced(norms, first), accumulate}, slice.samples);
  });
}

}  // namespace

// Costs are in multiply-adds of a product; the constants are what the other steps cost in those.
bool prefers_grams(const Call& call, const Gradients& gradients) {
  constexpr double kPassThroughMemory = 12, kTranspose = 12, kGather = 60, kGramEntry = 80;
  constexpr double kPairedFeature = 6;
  if (longest(gradients) > chunk_bytes(call) / longest(gradients)) return false;
  const double rows = gradients.rows, columns = gradients.columns;
  double forming = kPassThroughMemory * rows * columns, grams = 0;
  for (size_t i = 0; i < gradients.terms.size(); ++i) {
    const Term& a = gradients.terms[i];
    if (a.kind == Kind::kElementwise || a.group_rows != gradients.rows) return false;
    if (is_ragged(a.pieces)) {
      const double depth = a.mean_depth();
      return gradients.only(Kind::kProduct) && !a.right.windowed && 3 * depth <= kMostPaired &&
             kPairedFeature * depth * (depth + 1) * (rows + columns + kGramEntry) <
                 forming + depth * rows * columns;
    }
    if (a.kind == Kind::kProduct) forming += a.positions() * rows * columns;
    for (size_t j = 0; j <= i && grams < 1e30; ++j) {
      const Term& b = gradients.terms[j];
      const double left = a.kind == Kind::kProduct && b.kind == Kind::kProduct ? rows : 0;
      const double moved = kTranspose * left + (a.right.windowed ? kGather : kTranspose) * columns;
      grams +=
          round_up(a.positions(), 6) * round_up(b.positions(), 16) * (left + columns + kGramEntry) +
          (a.positions() + b.positions()) * moved;
    }
  }
  return grams < forming;
}

void squared_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  if (const Term* term = gradients.stored()) {
    reduce::row_norms(call, term->left, gradients.samples, term->factor * term->factor, norms,
                      accumulate);
  } else if (gradients.rank_one()) {
    rank_one_norms(call, gradients, norms, accumulate);
  } else if (gradients.only(Kind::kLookup)) {
    token_norms(call, gradients, norms, accumulate);
  } else if (prefers_grams(call, gradients)) {
    const auto by_grams = gradients.is_double ? norms_by_grams<double> : norms_by_grams<float>;
    (is_ragged(gradients.terms[0].pieces) ? norms_by_pairs : by_grams)(call, gradients, norms,
                                                                       accumulate);
  } else {
    const bool wide = gradients.is_double || !gradients.has_product();
    (wide ? norms_by_forming<double> : norms_by_forming<float>)(call, gradients, norms, accumulate,
                                                                nullptr);
  }
}

}  // namespace gradvar::per_sample
