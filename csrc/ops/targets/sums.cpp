// The algorithm whose cost is linear in the samples, and in the targets times the parameters.
#include <algorithm>

#include "ops/targets/cpu.h"
#include "ops/targets/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::targets {

template <class T>
void add_by_sums(Call& call, const Gradients& gradients, const Tally& tally, double* norms) {
  constexpr i64 kLeastBand = 256, kWidestBand = 4096;
  const Call::Scope scope(call);
  const i64 groups = tally.groups, targets = tally.centred.width();
  const i64 elements = per_sample::chunk_bytes(call) * 3 / 2 / i64{sizeof(T)};
  const i64 wanted = elements / groups / std::min(targets, kMostBlockTargets);
  const i64 rows = band_rows(gradients, std::clamp(wanted, kLeastBand, kWidestBand));
  const bool in_place = is_in_place(gradients);
  const View& stored = gradients.terms[0].left;
  const bool streams = !call.on_gpu() && (!in_place || is_contiguous(stored, stored.features));
  const auto padded = [&](i64 columns) {
    return streams ? round_up(columns, kColumnUnit) : columns;
  };
  const i64 width = padded(rows * gradients.columns);
  const i64 fitting = std::max(1LL, elements / groups / width);
  const i64 block = ceil_div(
      targets, ceil_div(targets, streams ? std::min(fitting, kMostBlockTargets) : fitting));
  // Slices start at multiples of the groups' number, which a product's outputs take in turn.
  const i64 samples = in_place ? gradients.samples : std::min(gradients.samples, fitting * groups);

  T* buffer = call.reserve<T>(in_place ? 0 : samples * width);
  T* sums = call.reserve<T>(groups * block * width);  // [group][target][parameter]
  const Gram<T> gram(call, groups * groups);
  per_sample::for_bands(gradients, rows, [&](product::Band band) {
    for (i64 target = 0; target < targets; target += block) {
      const product::Band shape{0, std::min(block, targets - target), band.rows * band.columns};
      per_sample::for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
        const Rows formed = rows_of(call, slice, band, buffer);
        const Rows slopes = tally.centred.slice(first, slice.samples).columns(target, shape.rows);
        if (streams) {
          const GroupSums job{formed.view,
                              slopes.view,
                              formed.factor,
                              slice.samples,
                              sums,
                              first > 0,
                              in_place && target == 0 ? norms : nullptr};
          return for_rows(call, job, std::min(groups, slice.samples),
                          ceil_div(slice.samples, groups) * shape.columns,
                          GRADVAR_DISPATCH(sum_groups<T>));
        }
        product::run<T>(call, product::Product{slopes.view,
                                               formed.view,
                                               formed.factor,
                                               shape.rows,
                                               {slice.samples, std::min(groups, slice.samples),
                                                nullptr, shape, sums, first > 0, nullptr}});
      });
      const Rows by_group{dense_rows(sums, shape.rows * padded(shape.columns)), groups};
      add_gram<T>(call, {{}, gram.of(by_group, by_group), {}, 1, tally.products, groups, true},
                  groups);
    }
  });
  if (!streams || !in_place) add_norms<T>(call, gradients, norms);
}

template void add_by_sums<float>(Call&, const Gradients&, const Tally&, double*);
template void add_by_sums<double>(Call&, const Gradients&, const Tally&, double*);

}  // namespace gradvar::targets
