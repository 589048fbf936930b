// Squared norms, by the cheapest algorithm for the shape.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/gpu_plan.h"
#include "primitives/product/gpu_plan.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

template <class T>
void norms_by_forming(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  // A few samples at once give every thread work when the parameter has few rows.
  const Chunk chunk(call, gradients, 2, sizeof(T));
  T* buffer = call.reserve<T>(chunk.samples * chunk.rows * gradients.columns);
  for_slices(gradients, chunk.samples, [&](const Gradients& slice, i64 first) {
    for_bands(gradients, chunk.rows, [&](product::Band band) {
      form_into<T>(call, slice,
                   {slice.samples, slice.samples, nullptr, band, buffer, false, nullptr});
      reduce::row_norms(call, dense_rows(buffer, band.rows * band.columns), slice.samples, 1,
                        advanced(norms, first), accumulate || band.first_row > 0);
    });
  });
}

// Transposing the factors pays only where many positions share the cost, or lie side by side.
bool suits_own_grams(const Call& call, const Term& term) {
  const auto suits = [](const View& view) { return !view.windowed && runs_along_features(view); };
  // Ragged samples are often three times as long as their mean.
  const double depth = term.mean_depth() * (is_ragged(term.pieces) ? 3 : 1);
  return !call.on_gpu() && term.kind == Kind::kProduct && suits(term.left) && suits(term.right) &&
         depth <= kMostOwnDepth;
}

// What `product` would get from the term's two Gram matrices.
template <class T>
void add_own_grams(Call& call, const Term& term, i64 samples, GramProduct product) {
  const Call::Scope scope(call);
  const double work = term.mean_depth() * (term.mean_depth() + 16) * (term.rows + term.columns);
  const i64 parts = std::clamp(static_cast<i64>(work / 1e6), 1LL, ceil_div(8, samples));
  const i64 run =
      parts > 1 ? 1 : std::clamp(static_cast<i64>(4e6 / (work + 1)), 1LL, ceil_div(samples, 4));
  const OwnGrams job{
      {term.left, term.right}, term.pieces, parts, call.reserve<Totals>(samples * parts)};
  const i64 tasks = ceil_div(samples, run) * parts;
  const Team team = call.team(work * samples < 5e5 ? 1 : tasks);
  const auto scratch = call.reserve_per_thread<T>(team, kOwnGramScratch);
  if (!call.ready()) return;
  const auto grams_of = GRADVAR_DISPATCH(own_grams<T>);
  parallel_for(team, tasks, [&](i64 task, const Worker& worker) {
    const i64 first = task / parts * run;
    grams_of(job, first, std::min(samples, first + run), task % parts, own(scratch, worker));
  });
  product.weight *= 2;
  for (i64 sample = 0; sample < samples; ++sample) {
    Totals totals{};
    for (i64 i = 0; i < 4 * parts; ++i)
      totals.at[i % 4] += job.totals[sample * parts + i / 4].at[i % 4];
    product.is_square = depth_of(term.pieces, sample, 1) > 0;  // or its zeros would be doubted
    finish(product, sample, totals);
  }
}

// Into workspace that stays reserved.
template <class T>
product::Product formed(Call& call, product::Product job) {
  job.target.data = call.reserve<T>(job.planes * job.target.outputs * width_of(job.target));
  product::run<T>(call, job);
  return job;
}

i64 longest(const Gradients& gradients) {
  i64 length = 0;
  for (const Term& term : gradients.terms) length = std::max(length, term.positions());
  return length;
}

// On a CPU: forms the gradients in float64 after all, where a norm has cancelled or left the range.
// In small slices, so that one such sample has few others formed with it.
void form_doubtful(Call& call, const Gradients& gradients, double* norms, const double* scales) {
  const auto has_doubts = [&](i64 first, i64 samples) {
    for (i64 n = first; call.ready() && n < first + samples; ++n) {
      if (is_doubtful(norms[n], scales[n])) return true;
    }
    return !call.ready();
  };
  if (!has_doubts(0, gradients.samples)) return;
  const i64 at_once = Chunk(call, gradients, 2, sizeof(double)).samples;
  // The first slice and the last are enough to size the workspace.
  const i64 sized = std::min(gradients.samples, at_once + gradients.samples % at_once);
  for_slices(call.ready() ? gradients : gradients.slice(0, sized), at_once,
             [&](const Gradients& slice, i64 first) {
               if (has_doubts(first, slice.samples))
                 norms_by_forming<double>(call, slice, advanced(norms, first), false);
             });
}

// What `product` gets from the Gram matrices of two terms, of which only the first may be the one
// lookup.
template <class T>
void add_grams(Call& call, const Term& a, const Term& b, i64 samples, GramProduct product) {
  const Call::Scope scope(call);
  product::Product left{};
  if (a.kind == Kind::kLookup) {
    left.target.data = call.reserve<T>(samples * product.entries);
    for_each_row(call,
                 LookupGram{{}, a.lookup(), b.left, b.skipped_row, left.target.data, kDtype<T>},
                 samples * a.positions(), b.positions(), GRADVAR_DISPATCH(lookup_gram_rows<T>));
  } else {
    left = formed<T>(call, gram_job<T>(call, a, a.left, b.left, samples));
  }
  const product::Product right = formed<T>(call, gram_job<T>(call, a, a.right, b.right, samples));
  product.left = left.target.data;
  product.right = right.target.data;
  if (!call.on_gpu()) {
    return for_rows(call, product, samples, product.entries, GRADVAR_DISPATCH(gram_products<T>));
  }
  const i64 parts = ceil_div(product.entries, kGramPartEntries);
  Totals* totals = call.reserve<Totals>(samples * parts);
  reduce_each(call, GramParts{{}, product, {left.planes, right.planes}, samples, parts, totals},
              samples * parts, std::min(product.entries, kGramPartEntries));
  reduce_each(call, JoinGrams{{}, product, parts, totals}, samples, parts);
}

// |sum of L^T R|^2 is the sum, over pairs of terms, of <L L'^T, R R'^T>.
template <class T>
void norms_by_grams(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const i64 largest = longest(gradients) * longest(gradients);
  const i64 samples =
      std::clamp<i64>(chunk_bytes(call) / (2 * largest * sizeof(T) + 64), 1, gradients.samples);
  double *own_norms = call.reserve<double>(samples), *scales = call.reserve<double>(samples);
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    for (size_t i = 0; i < slice.terms.size(); ++i) {
      for (size_t j = 0; j <= i; ++j) {
        const bool swap = slice.terms[j].kind == Kind::kLookup;
        const Term &a = slice.terms[swap ? j : i], &b = slice.terms[swap ? i : j];
        const i64 entries = a.positions() * b.positions();
        const double weight = (i == j ? 1 : 2) * a.factor * b.factor;
        const GramProduct job{nullptr, nullptr, kDtype<T>, entries, weight,
                              i == j,  i > 0,   own_norms, scales};
        i == j&& suits_own_grams(call, a) ? add_own_grams<T>(call, a, slice.samples, job)
                                          : add_grams<T>(call, a, b, slice.samples, job);
      }
    }
    put_checked(call, slice, own_norms, scales, advanced(norms, first), accumulate);
  });
}

void norms_by_pairs(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const i64 samples = gradients.samples;
  const auto pairs = static_cast<i64>(term.mean_depth() * (term.mean_depth() + 1) / 2);
  const i64 parts =
      std::min(ceil_div(16 * call.multiprocessors(), samples), pairs / (kPairThreads / 32) + 1);
  const PairNorms job{term.left,
                      term.right,
                      term.pieces,
                      samples,
                      static_cast<int>(parts),
                      call.reserve<Totals>(samples * parts)};
  call.launch({PerSampleJob::kSource, "per_sample_pair_norms", kPairThreads, sizeof(PairShared)},
              grid_for(call, samples * parts), job);
  const GramProduct product{nullptr,
                            nullptr,
                            Dtype::kFloat64,
                            0,
                            term.factor * term.factor,
                            false,
                            false,
                            call.reserve<double>(samples),
                            call.reserve<double>(samples)};
  reduce_each(call, JoinGrams{{}, product, parts, job.totals}, samples, parts);
  put_checked(call, gradients, product.norms, product.scales, norms, accumulate);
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

void put_checked(Call& call, const Gradients& gradients, double* found, const double* scales,
                 double* norms, bool accumulate) {
  if (call.on_gpu()) {
    return redo_norms_on_gpu(call, gradients, {true, found, scales}, norms, accumulate);
  }
  form_doubtful(call, gradients, found, scales);
  for_each(call, PutNorms{{}, found, nullptr, norms, accumulate}, gradients.samples);
}

template <class T>
product::Product gram_job(const Call& call, const Term& term, const View& a, const View& b,
                          i64 samples) {
  const product::Band band{0, a.positions.length, b.positions.length};
  const product::Target target{samples, samples, nullptr, band, nullptr, false, nullptr};
  product::Product job{transposed(a), transposed(b), 1,  band.rows,
                       target,        &a == &b,      {}, term.allows_tf32};
  job.planes = product::planes_for<T>(call, job);
  return job;
}

template product::Product gram_job<float>(const Call&, const Term&, const View&, const View&, i64);
template product::Product gram_job<double>(const Call&, const Term&, const View&, const View&, i64);

// Costs are in multiply-adds of a product; the constants are what the other steps cost in those.
bool prefers_grams(const Call& call, const Gradients& gradients, bool sums_anyway) {
  constexpr double kPassThroughMemory = 12, kInRegisters = 4, kTranspose = 12, kGather = 60,
                   kGramEntry = 80;
  if (gradients.scale.data) return false;  // it does not split into a left and a right
  if (longest(gradients) > chunk_bytes(call) / longest(gradients)) return false;
  if (call.on_gpu()) return quickest_on_gpu(call, gradients, sums_anyway) != NormsWay::kForming;
  const double rows = gradients.rows, columns = gradients.columns;
  const double products = sums_anyway ? 0 : rows * columns;  // for each position
  double forming =
      (suits_fusing(call, gradients, false) ? kInRegisters : kPassThroughMemory) * rows * columns;
  double grams = 0;
  for (size_t i = 0; i < gradients.terms.size(); ++i) {
    const Term& a = gradients.terms[i];
    if (a.kind == Kind::kElementwise || a.group_rows != gradients.rows) return false;
    const double depth = a.mean_depth();
    if (gradients.terms.size() == 1 && suits_own_grams(call, a)) {
      // The longer ones among ragged samples outweigh the shorter.
      const double pairs = (is_ragged(a.pieces) ? 0.7 : 0.5) * depth * (depth + 6);
      return (pairs + kTranspose * depth) * (rows + columns + 2 * kGramEntry) <
             forming + depth * products;
    }
    if (is_ragged(a.pieces)) return false;
    if (a.kind == Kind::kProduct) forming += a.positions() * products;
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
                      accumulate, gradients.scale);
  } else if (gradients.rank_one() && gradients.scale.data) {
    scaled_rank_one_norms(call, gradients, norms, accumulate);
  } else if (gradients.rank_one()) {
    rank_one_norms(call, gradients, norms, accumulate);
  } else if (gradients.only(Kind::kLookup)) {
    token_norms(call, gradients, norms, accumulate);
  } else if (prefers_grams(call, gradients)) {
    const auto by_grams = gradients.is_double ? norms_by_grams<double> : norms_by_grams<float>;
    const bool by_pairs =
        call.on_gpu() && quickest_on_gpu(call, gradients, false) == NormsWay::kPairs;
    (by_pairs ? norms_by_pairs : by_grams)(call, gradients, norms, accumulate);
  } else if (suits_fusing(call, gradients, false)) {
    fuse(call, gradients, {norms, {}, {}, nullptr, accumulate});
  } else {
    const bool wide = gradients.is_double || !gradients.has_product();
    (wide ? norms_by_forming<double> : norms_by_forming<float>)(call, gradients, norms, accumulate);
  }
}

}  // namespace gradvar::per_sample
