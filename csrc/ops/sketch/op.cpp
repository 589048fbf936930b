// gradvar_sketch: each leaf's map, and for each term whether it is sketched from its factors.
#include <cmath>
#include <cstring>

#include "ops/per_sample/terms.h"
#include "ops/sketch/steps.h"
#include "primitives/product/steps.h"

namespace gradvar::sketch {
namespace {

using per_sample::Gradients;
using per_sample::Kind;
using per_sample::Term;

constexpr int kMostAxes = 64;

Map checked_map(const gradvar_leaf& leaf, u64 seed, i64 covered) {
  GRADVAR_REQUIRE(leaf.ndim >= 0 && leaf.ndim <= kMostAxes,
                  "a leaf's ndim is %d; it must be from 0 to %d", leaf.ndim, kMostAxes);
  const auto length = static_cast<i64>(std::strlen(checked_pointer(leaf.name, "a leaf's name")));
  if (leaf.ndim) checked_pointer(leaf.shape, "a leaf's shape");
  u64 key = word(seed, leaf.ndim);
  i64 entries = 1;
  for (int axis = 0; axis < leaf.ndim; ++axis) {
    const i64 size = leaf.shape[axis];
    GRADVAR_REQUIRE(size >= 1, "%s has an axis of length %lld; leave empty leaves out", leaf.name,
                    size);
    entries = checked_product(entries, size, "a leaf");
    key = word(key, size);
  }
  GRADVAR_REQUIRE(entries <= 1LL << 60, "%s has more than 2^60 entries", leaf.name);
  GRADVAR_REQUIRE(leaf.offset >= 0 && leaf.offset <= entries - covered,
                  "the offset %lld plus the terms' %lld entries is outside the %lld of %s",
                  static_cast<i64>(leaf.offset), covered, entries, leaf.name);
  for (i64 i = 0; i < length; ++i) key = word(key, static_cast<unsigned char>(leaf.name[i]));

  // The squarest matrix is the one whose sides are a layer's factors, in any library's layout.
  i64 rows = leaf.ndim ? leaf.shape[0] : 1;
  for (i64 axis = 1, more = rows; axis < leaf.ndim - 1; ++axis) {
    more *= leaf.shape[axis];
    if (more + entries / more < rows + entries / rows) rows = more;
  }
  const i64 columns = entries / rows;
  return {columns, fwht::ceil_log2(columns), word(key, 0), word(key, 1), word(key, 2)};
}

// Costs are in multiply-adds of a matrix product. This is that of reading and transforming.
double cost_of_transform(double length) { return length * (20 + 2 * std::log2(length)); }

bool prefers_factors(const Term& term, const Job& leaf, bool is_scaled) {
  const bool is_lookup = term.kind == Kind::kLookup;
  if (term.kind == Kind::kElementwise || term.columns != leaf.map.columns ||
      leaf.first % term.columns != 0 || (is_scaled && !is_lookup)) {
    return false;
  }
  const double rows = term.rows, columns = term.columns, pick = 8.0 * leaf.size;
  const double sides =
      cost_of_transform(columns) + (is_lookup ? 0 : cost_of_transform(term.group_rows));
  const double from_factors = term.rows / term.group_rows * (sides + pick);
  const double forming = is_lookup ? 10 * columns : rows * columns + 10 * (rows + columns);
  const double run = std::fmin(rows * columns, std::fmax(leaf.size, 2048));
  const double of_formed = rows * columns / run * (cost_of_transform(run) + pick);
  return term.mean_depth() * (from_factors - forming) <= of_formed;
}

// `leaf` has what the jobs of all its terms share, and the first entry that they cover.
template <class T>
void add_leaf(Call& call, const Gradients& gradients, const Job& leaf) {
  const auto run = call.on_gpu() ? run_on_gpu<T> : run_on_cpu<T>;
  const auto add_entries = [&](const View& entries, double factor, i64 first, i64 first_sample,
                               i64 samples) {
    Job job = leaf;
    job.right = entries, job.count = entries.features.length, job.samples = samples;
    job.first += first, job.weight *= factor;
    job.sketches += first_sample * job.size;
    run(call, job);
  };

  Gradients formed = gradients;
  formed.terms.clear();
  for (const Term& term : gradients.terms) {
    if (!prefers_factors(term, leaf, gradients.scale.data)) {
      formed.terms.push_back(term);
      continue;
    }
    run(call, {term.kind == Kind::kLookup ? Source::kLookup : Source::kProduct, leaf.map, term.left,
               term.right, term.pieces, leaf.first / term.columns, term.rows, term.group_rows,
               term.skipped_row, gradients.scale, leaf.weight * term.factor, leaf.samples,
               leaf.size, leaf.sketches});
  }
  if (formed.terms.empty()) return;
  if (const Term* stored = formed.stored(); stored && !formed.scale.data) {
    return add_entries(stored->left, stored->factor, 0, 0, leaf.samples);
  }
  per_sample::for_formed<T>(call, formed, 1, [&](const per_sample::Formed& part) {
    add_entries(part.view, 1, part.first_entry, part.first_sample, part.samples);
  });
}

}  // namespace
}  // namespace gradvar::sketch

using namespace gradvar;

gradvar_status gradvar_sketch(const gradvar_term* terms, const int32_t* term_counts,
                              const gradvar_leaf* leaves, int32_t parameters, int64_t size,
                              uint64_t seed, int32_t accumulate, float* sketches,
                              const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const auto all = per_sample::checked_parameters(call, terms, term_counts, parameters);
    GRADVAR_REQUIRE(size >= 1 && size <= GRADVAR_MAX_SKETCH,
                    "size is %lld; it must be from 1 to %d", static_cast<i64>(size),
                    GRADVAR_MAX_SKETCH);
    checked_pointer(leaves, "leaves");
    sketch::Job job{};
    job.source = sketch::Source::kEntries, job.weight = 1 / std::sqrt(static_cast<double>(size));
    job.samples = all[0].samples, job.size = size;
    if (job.samples) {
      job.sketches = checked_pointer(sketches, "sketches");
      const i64 bytes = checked_product(job.samples, size * sizeof(float), "sketches");
      if (!accumulate) product::clear(call, sketches, bytes);
    }
    for (int i = 0; i < parameters; ++i) {
      const gradvar_leaf& leaf = checked_struct(leaves + i, "leaves");
      job.map = sketch::checked_map(leaf, seed, all[i].parameters()), job.first = leaf.offset;
      if (job.samples == 0) continue;
      call.report_as(static_cast<double>(i) / parameters);
      (all[i].is_double ? sketch::add_leaf<double> : sketch::add_leaf<float>)(call, all[i], job);
    }
  });
}
