// The algorithm whose cost is linear in the samples, and in the targets times the parameters.
#include <algorithm>

#include "ops/targets/steps.h"
#include "primitives/product/steps.h"

namespace gradvar::targets {

template <class T>
void add_by_sums(Call& call, const Gradients& gradients, const Tally& tally) {
  constexpr i64 kBlockTargets = 192, kLeastBand = 256, kWidestBand = 4096;
  const Call::Scope scope(call);
  const i64 groups = tally.groups, targets = tally.centred.width();
  const i64 elements = per_sample::chunk_bytes(call) * 3 / 2 / i64{sizeof(T)};
  const i64 wanted = elements / groups / std::min(targets, kBlockTargets);
  const i64 rows = band_rows(gradients, std::clamp(wanted, kLeastBand, kWidestBand));
  const i64 width = rows * gradients.columns;
  const i64 fitting = std::max(1LL, elements / groups / width);
  const i64 block = ceil_div(targets, ceil_div(targets, fitting));
  // Slices start at multiples of the groups' number, which a product's outputs take in turn.
  const bool in_place = is_in_place(gradients);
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
        product::run<T>(call, product::Product{slopes.view,
                                               formed.view,
                                               formed.factor,
                                               shape.rows,
                                               {slice.samples, std::min(groups, slice.samples),
                                                nullptr, shape, sums, first > 0, nullptr}});
      });
      const Rows by_group{dense_rows(sums, shape.rows * shape.columns), groups};
      add_gram<T>(call, {{}, gram.of(by_group, by_group), {}, 1, tally.products, groups, true},
                  groups);
    }
  });
}

template void add_by_sums<float>(Call&, const Gradients&, const Tally&);
template void add_by_sums<double>(Call&, const Gradients&, const Tally&);

}  // namespace gradvar::targets
