// The algorithm whose cost is quadratic in the samples, and additive in the targets and the
// features.
#include <algorithm>

#include "ops/targets/cpu.h"
#include "ops/targets/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"
#include "runtime/share.h"

namespace gradvar::targets {
namespace {

static_assert(kTileUnit % kGroups == 0);

// Some strips of the lower triangle, each `height` rows high. Tiles start at multiples of kGroups.
struct Strips {
  i64 height, width;  // of a tile
  i64 first, step;    // in strips, from the longest up
};

template <class T>
void add_strips(Call& call, const std::vector<Pair>& parameters, const Tally& tally, Strips strips,
                double* diagonal) {
  const Call::Scope scope(call);
  const i64 samples = tally.centred.count, height = strips.height, width = strips.width;
  const Gram<T> gram(call, height * width);
  GradientTile<T> tile(call, height * width, gram);
  double* row_sums = call.reserve<double>(height * kGroups);
  product::clear(call, row_sums, height * kGroups * sizeof(double));

  const auto add_tile = [&](Span rows, Span columns) {
    const bool on_diagonal = rows.first == columns.first;
    const double* products = tile.of(parameters, rows, columns);
    const Rows mine = tally.centred.slice(rows.first, rows.count);
    const Rows theirs = tally.centred.slice(columns.first, columns.count);
    const FoldPairs job{
        {},       gram.of(mine, on_diagonal ? mine : theirs),
        products, columns.count,
        row_sums, on_diagonal ? per_sample::advanced(diagonal, rows.first) : nullptr};
    call.on_gpu()
        ? for_each(call, job, rows.count * kGroups)
        : for_rows(call, job, rows.count, columns.count, GRADVAR_DISPATCH(fold_pair_rows<T>));
  };
  for (i64 strip = ceil_div(samples, height) - 1 - strips.first; strip >= 0; strip -= strips.step) {
    const Span rows{strip * height, std::min(height, samples - strip * height)};
    for_spans(rows.first, width, [&](Span columns) { add_tile(rows, columns); });
    add_tile(rows, rows);
  }
  for_each(call, FoldRows{{}, row_sums, height, tally.groups, tally.products},
           tally.groups * tally.groups);
}

}  // namespace

template <class T>
void add_by_pairs(Call& call, const std::vector<const Gradients*>& parameters, const Tally& tally,
                  double* diagonal) {
  const i64 samples = tally.centred.count, padded = round_up(samples, kGroups);
  // Small tiles stay in a thread's cache from one step to the next, but gradients that must be
  // formed would be formed more often.
  constexpr i64 kHeight = 3 * kGroups, kWidth = 4 * kGroups, kLeastTasks = 8, kMostTasks = 256;
  const bool is_formed = std::any_of(parameters.begin(), parameters.end(), [](const Gradients* g) {
    return !g->rank_one() && !is_in_place(*g);
  });
  std::vector<Pair> pairs;
  for (const Gradients* gradients : parameters) pairs.push_back({gradients, gradients});
  const i64 tasks = std::min(ceil_div(samples, kHeight), kMostTasks);
  if (call.on_gpu() || is_formed || tasks < kLeastTasks) {
    const Strips whole{std::min(tile_height(call), padded), std::min(tile_width(call), padded), 0,
                       1};
    return add_strips<T>(call, pairs, tally, whole, diagonal);
  }
  const Call::Scope scope(call);
  constexpr i64 kEntries = kGroups * kGroups;
  double* products = call.reserve<double>(tasks * kEntries);
  product::clear(call, products, tasks * kEntries * sizeof(double));
  share_out(call, tasks, [&](Call& single, i64 task) {
    const Tally own{tally.centred, kGroups, per_sample::advanced(products, task * kEntries)};
    add_strips<T>(single, pairs, own, {kHeight, kWidth, task, tasks}, diagonal);
  });
  product::sum_rows(call, products, tasks, kEntries, 1, tally.products, true);
}

template void add_by_pairs<float>(Call&, const std::vector<const Gradients*>&, const Tally&,
                                  double*);
template void add_by_pairs<double>(Call&, const std::vector<const Gradients*>&, const Tally&,
                                   double*);

}  // namespace gradvar::targets
