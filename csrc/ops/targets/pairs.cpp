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

constexpr i64 kLongestSum = 1 << 16;  // of float32 products; then they join a float64 total

struct Span {
  i64 first, count;
};

// <g_n, g_m> over all parameters, for one tile of pairs at a time.
template <class T>
class GradientTile {
 public:
  GradientTile(Call& call, i64 entries, const Gram<T>& gram)
      : call_(call), first_(gram), second_(call, entries), total_(call.reserve<double>(entries)) {}

  const double* of(const std::vector<const Gradients*>& parameters, Span rows, Span columns) {
    filled_ = false;
    for (const Gradients* gradients : parameters) {
      const Gradients a = gradients->slice(rows.first, rows.count);
      const Gradients b = gradients->slice(columns.first, columns.count);
      const Gradients& other = rows.first == columns.first ? a : b;
      a.rank_one() ? add_factored(a, other) : add_bands(a, other);
    }
    return total_;
  }

 private:
  void add(Floats first, Floats second, double factor, i64 rows, i64 columns) {
    add_gram<T>(call_, {{}, first, second, factor, total_, columns, filled_}, rows);
    filled_ = true;
  }

  // The inner product of two outer products is the product of the factors' inner products.
  void add_factored(const Gradients& a, const Gradients& b) {
    const auto gram_of = [&](const Gram<T>& gram, View per_sample::Term::* side) {
      const Rows mine{a.terms[0].*side, a.samples}, theirs{b.terms[0].*side, b.samples};
      return gram.of(mine, &a == &b ? mine : theirs);
    };
    const Floats left = gram_of(first_, &per_sample::Term::left);
    const Floats right = gram_of(second_, &per_sample::Term::right);
    add(left, right, a.terms[0].factor * a.terms[0].factor, a.samples, b.samples);
  }

  void add_bands(const Gradients& a, const Gradients& b) {
    const Call::Scope scope(call_);
    const bool in_place = is_in_place(a), same = &a == &b;
    const i64 samples = a.samples + (same ? 0 : b.samples);
    const i64 fitting = 2 * per_sample::chunk_bytes(call_) / i64{sizeof(T)} / samples;
    const i64 rows = band_rows(a, in_place ? kLongestSum : std::min(kLongestSum, fitting));
    T* buffer = call_.reserve<T>(in_place ? 0 : samples * rows * a.columns);
    per_sample::for_bands(a, rows, [&](product::Band band) {
      T* rest = per_sample::advanced(buffer, in_place ? 0 : a.samples * rows * a.columns);
      const Rows mine = rows_of(call_, a, band, buffer);
      const Floats gram =
          same ? first_.of(mine, mine) : first_.of(mine, rows_of(call_, b, band, rest));
      add(gram, {}, mine.factor * mine.factor, a.samples, b.samples);
    });
  }

  Call& call_;
  const Gram<T>& first_;
  const Gram<T> second_;
  double* total_;
  bool filled_ = false;
};

// Some strips of the lower triangle, each `height` rows high. Tiles start at multiples of kGroups.
struct Strips {
  i64 height, width;  // of a tile
  i64 first, step;    // in strips, from the longest up
};

template <class T>
void add_strips(Call& call, const std::vector<const Gradients*>& parameters, const Tally& tally,
                Strips strips, double* diagonal) {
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
    for (i64 column = 0; column < rows.first; column += width) {
      add_tile(rows, {column, std::min(width, rows.first - column)});
    }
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
  const i64 tasks = std::min(ceil_div(samples, kHeight), kMostTasks);
  if (call.on_gpu() || is_formed || tasks < kLeastTasks) {
    const i64 strip = call.on_gpu() ? round_up(std::min(16 * call.multiprocessors(), 2048), kGroups)
                                    : 6 * kGroups;
    const i64 width = std::min((call.on_gpu() ? 2 : 4) * strip, padded);
    return add_strips<T>(call, parameters, tally, {std::min(strip, padded), width, 0, 1}, diagonal);
  }
  const Call::Scope scope(call);
  constexpr i64 kEntries = kGroups * kGroups;
  double* products = call.reserve<double>(tasks * kEntries);
  product::clear(call, products, tasks * kEntries * sizeof(double));
  share_out(call, tasks, [&](Call& single, i64 task) {
    const Tally own{tally.centred, kGroups, per_sample::advanced(products, task * kEntries)};
    add_strips<T>(single, parameters, own, {kHeight, kWidth, task, tasks}, diagonal);
  });
  product::sum_rows(call, products, tasks, kEntries, 1, tally.products, true);
}

template void add_by_pairs<float>(Call&, const std::vector<const Gradients*>&, const Tally&,
                                  double*);
template void add_by_pairs<double>(Call&, const std::vector<const Gradients*>&, const Tally&,
                                   double*);

}  // namespace gradvar::targets
