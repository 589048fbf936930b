// The algorithm whose cost is linear in the samples, and in the targets times the parameters.
#include <algorithm>

#include "ops/targets/cpu.h"
#include "ops/targets/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::targets {
namespace {

// Whether the CPU's kernel can multiply a dense layer's factors as it goes, with few idle lanes.
bool suits_streaming_factors(const Gradients& gradients) {
  const per_sample::Term* term = gradients.rank_one();
  return term && term->left.features.count == 1 &&
         is_contiguous(term->right, term->right.features) &&
         3 * round_up(gradients.columns, kColumnUnit) <= 4 * gradients.columns;
}

}  // namespace

template <class T>
void add_by_sums(Call& call, const Gradients& gradients, const Tally& tally, double* norms) {
  constexpr i64 kLeastBand = 256, kWidestBand = 4096;
  const Call::Scope scope(call);
  const bool in_place = is_in_place(gradients);
  const View& first_factor = gradients.terms[0].left;
  const bool streams =
      !call.on_gpu() && (!in_place || is_contiguous(first_factor, first_factor.features));
  const bool is_factored = streams && suits_streaming_factors(gradients);
  const auto width_of = [&](i64 rows) {
    if (is_factored) return rows * round_up(gradients.columns, kColumnUnit);
    return round_up(rows * gradients.columns, streams ? kColumnUnit : 1);
  };

  const i64 groups = tally.groups, targets = tally.centred.width();
  const i64 elements = per_sample::chunk_bytes(call) * 3 / 2 / i64{sizeof(T)};
  const i64 wanted = elements / groups / std::min(targets, kMostBlockTargets);
  const i64 rows = band_rows(gradients, std::clamp(wanted, kLeastBand, kWidestBand));
  const i64 width = width_of(rows), fitting = std::max(1LL, elements / groups / width);
  const i64 block = ceil_div(
      targets, ceil_div(targets, streams ? std::min(fitting, kMostBlockTargets) : fitting));
  // Slices start at multiples of the groups' number, which a product's outputs take in turn.
  const bool is_formed = !in_place && !is_factored;
  const i64 samples = is_formed ? std::min(gradients.samples, fitting * groups) : gradients.samples;

  T* buffer = call.reserve<T>(is_formed ? samples * width : 0);
  T* sums = call.reserve<T>(groups * block * width);  // [group][target and parameter]
  const Gram<T> gram(call, groups * groups);
  per_sample::for_bands(gradients, rows, [&](product::Band band) {
    for (i64 target = 0; target < targets; target += block) {
      const product::Band shape{0, std::min(block, targets - target), width_of(band.rows)};
      per_sample::for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
        const per_sample::Term& term = slice.terms[0];
        const i64 count = slice.samples, outputs = std::min(groups, count);
        const Rows own =
            is_factored ? Rows{term.right, count, term.factor} : rows_of(call, slice, band, buffer);
        const View slopes = tally.centred.slice(first, count).columns(target, shape.rows).view;
        if (!streams) {
          return product::run<T>(
              call, product::Product{slopes,
                                     own.view,
                                     own.factor,
                                     shape.rows,
                                     {count, outputs, nullptr, shape, sums, first > 0, nullptr}});
        }
        const View left =
            is_factored ? Rows{term.left, count}.columns(band.first_row, band.rows).view : View{};
        const GroupSums job{left,  own.view, slopes,    own.factor,
                            count, sums,     first > 0, in_place && target == 0 ? norms : nullptr};
        for_rows(call, job, outputs, ceil_div(count, groups) * shape.columns,
                 GRADVAR_DISPATCH(sum_groups<T>));
      });
      const Rows by_group{dense_rows(sums, shape.rows * shape.columns), groups};
      add_gram<T>(call, {{}, gram.of(by_group, by_group), {}, 1, tally.products, groups, true},
                  groups);
    }
  });
  if (!streams || !in_place) add_norms<T>(call, gradients, norms);
}

template void add_by_sums<float>(Call&, const Gradients&, const Tally&, double*);
template void add_by_sums<double>(Call&, const Gradients&, const Tally&, double*);

}  // namespace gradvar::targets
