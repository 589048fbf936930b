// The inner products of all pairs of samples. Each parameter takes the cheaper of two algorithms.
//
// For one set of samples, both add up a half H whose sum with its transpose is the result. So a
// tile below the diagonal counts once, and one on it half.
#include <algorithm>

#include "ops/inner/cpu.h"
#include "ops/inner/doubt.h"
#include "ops/inner/positions.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::inner {
namespace {

// Costs are in multiply-adds of a product; the constants are what the other steps cost in those.
bool prefers_positions(const Pair& pair) {
  constexpr double kEntry = 40, kGathered = 150, kFormed = 16, kPacked = 24;
  if (pair.is_factored()) return false;
  const double size = static_cast<double>(pair.a->parameters());
  double by_bands =
      size * static_cast<double>(pair.a->samples) * static_cast<double>(pair.b->samples);
  for (const Gradients* side : {pair.a, pair.b}) {
    by_bands += static_cast<double>(side->samples) * size * (kFormed + kPacked);
    for (const Term& term : side->terms) {
      if (!has_positions(term) || side->scale.data) return false;
      if (term.kind == Kind::kProduct) by_bands += size * position_count(term, side->samples);
    }
  }
  double by_positions = 0;
  for (const Term& a : pair.a->terms) {
    for (const Term& b : pair.b->terms) {
      const int lookups = (a.kind == Kind::kLookup) + (b.kind == Kind::kLookup);
      const double each[] = {1.0 * a.rows + a.columns, a.columns + kGathered,
                             kEntry + a.columns / 8.0};
      by_positions += (kEntry + each[lookups]) * position_count(a, pair.a->samples) *
                      position_count(b, pair.b->samples);
    }
  }
  return by_positions < by_bands;
}

struct Output {
  double* matrix;
  i64 rows, columns;
  bool is_symmetric;
};

// The two matrices whose entries multiply to the inner products of two runs of outer products.
template <class T>
void add_position_tile(Call& call, const Term& a, const Positions<T>& mine, const Term& b,
                       const Positions<T>& theirs, double share, const Output& output) {
  const Call::Scope scope(call);
  const i64 rows = mine.owners.count, columns = theirs.owners.count;
  AddBlocks blocks{{},
                   {},
                   {},
                   mine.owners,
                   theirs.owners,
                   share * a.factor * b.factor,
                   output.matrix,
                   output.columns};
  if (a.kind == Kind::kProduct && b.kind == Kind::kProduct) {
    blocks.first = Gram<T>(call, rows * columns).of(mine.left, theirs.left);
  } else {
    blocks.first = {call.reserve<T>(rows * columns), kDtype<T>};
    const auto side = [](const Term& term, const Positions<T>& some) {
      const bool is_lookup = term.kind == Kind::kLookup;
      return PairedSide{is_lookup ? some.table_rows : nullptr,
                        {is_lookup ? some.right_data : some.left_data, kDtype<T>}};
    };
    const LookupPairs job{
        {},      side(a, mine), side(b, theirs), a.kind == b.kind ? a.columns : a.rows,
        columns, blocks.first};
    for_each_row(call, job, rows, columns, GRADVAR_DISPATCH(lookup_pair_rows<T>));
  }
  if (a.kind == Kind::kProduct || b.kind == Kind::kProduct) {
    blocks.second = Gram<T>(call, rows * columns).of(mine.right, theirs.right);
  }
  add_blocks<T>(call, blocks);
}

// <L^T R, L'^T R'> is the sum, over pairs of positions, of <l, l'> <r, r'>.
template <class T>
void add_by_positions(Call& call, const Term& a, const Term& b, const Doubt& doubt,
                      const Output& output) {
  const i64 most = 2 * tile_height(call);
  const i64 side = std::min(positions_at_once(call, a, sizeof(T), most),
                            positions_at_once(call, b, sizeof(T), most));
  const i64 rows = position_count(a, output.rows), columns = position_count(b, output.columns);
  const auto watch = [&](const Term& term, const Positions<T>& some) {
    if (term.kind == Kind::kProduct) doubt.watch(some.left, term.factor);
    doubt.watch(some.right, term.factor);
  };
  for_spans(rows, side, [&](Span strip) {
    const Call::Scope scope(call);
    const Positions<T> mine(call, a, strip);
    watch(a, mine);
    for_spans(&a == &b ? strip.first : columns, side, [&](Span span) {
      const Call::Scope tile_scope(call);
      const Positions<T> theirs(call, b, span);
      if (strip.first == 0) watch(b, theirs);
      add_position_tile(call, a, mine, b, theirs, 1, output);
    });
    if (&a == &b) add_position_tile(call, a, mine, a, mine, 0.5, output);
  });
}

template <class T>
void add_by_tiles(Call& call, const std::vector<Pair>& parameters, const Output& output) {
  const i64 height = std::min(tile_height(call), output.rows),
            width = std::min(tile_width(call), output.columns);
  const Gram<T> gram(call, height * width);
  GradientTile<T> tile(call, height * width, gram);
  for_spans(output.rows, height, [&](Span rows) {
    const auto add_tile = [&](Span columns, double share) {
      add_blocks<double>(call, {{},
                                {tile.of(parameters, rows, columns), Dtype::kFloat64},
                                {},
                                {nullptr, rows.count},
                                {nullptr, columns.count},
                                share,
                                output.matrix + rows.first * output.columns + columns.first,
                                output.columns});
    };
    for_spans(output.is_symmetric ? rows.first : output.columns, width,
              [&](Span columns) { add_tile(columns, 1); });
    if (output.is_symmetric) add_tile(rows, 0.5);
  });
}

void watch_factors(const Doubt& doubt, const Gradients& rank_one) {
  const Term& term = rank_one.terms[0];
  for (const View& view : {term.left, term.right})
    doubt.watch({view, rank_one.samples}, term.factor);
}

template <class T>
void gram_of(Call& call, const std::vector<Pair>& parameters, const Output& output) {
  const i64 entries = checked_product(output.rows, output.columns, "the Gram matrix");
  const Doubt doubt(call, kDtype<T>);
  product::clear(call, output.matrix, entries * sizeof(double));
  std::vector<Pair> tiled;
  for (const Pair& pair : parameters) {
    if (prefers_positions(pair)) {
      for (const Term& a : pair.a->terms) {
        for (const Term& b : pair.b->terms) {
          add_by_positions<T>(call, a, b, doubt, output);
          if (&a == &b) break;
        }
      }
      continue;
    }
    tiled.push_back(pair);
    if (!pair.is_factored()) continue;
    watch_factors(doubt, *pair.a);
    if (!output.is_symmetric) watch_factors(doubt, *pair.b);
  }
  if (!tiled.empty()) add_by_tiles<T>(call, tiled, output);
  if (output.is_symmetric) for_each(call, AddMirror{{}, output.matrix, output.rows}, entries);
  doubt.conclude(output.matrix, output.rows, output.columns, output.is_symmetric);
}

// Gradients without a matrix term take the other side's rows, so that their bands agree.
Pair matched(Gradients& a, Gradients& b, int parameter) {
  const auto is_flat = [](const Gradients& side) {
    return std::all_of(side.terms.begin(), side.terms.end(),
                       [](const Term& term) { return term.kind == Kind::kElementwise; });
  };
  GRADVAR_REQUIRE(
      a.parameters() == b.parameters() && (a.rows == b.rows || is_flat(a) || is_flat(b)),
      "parameter %d is %lld x %lld in terms, but %lld x %lld in others", parameter, a.rows,
      a.columns, b.rows, b.columns);
  const Gradients& shaped = is_flat(a) ? b : a;
  a.rows = b.rows = shaped.rows;
  a.columns = b.columns = shaped.columns;
  return {&a, &b};
}

}  // namespace
}  // namespace gradvar::inner

using namespace gradvar;
using namespace gradvar::inner;

gradvar_status gradvar_gram(const gradvar_term* terms, const int32_t* term_counts,
                            const gradvar_term* others, const int32_t* other_counts,
                            int32_t parameters, int32_t dtype, double* gram,
                            const gradvar_context* context) {
  return run(context, [&](Call& call) {
    auto own = per_sample::checked_parameters(call, terms, term_counts, parameters);
    std::vector<Gradients> second;
    if (others) second = per_sample::checked_parameters(call, others, other_counts, parameters);
    std::vector<Gradients>& other = others ? second : own;
    std::vector<Pair> pairs;
    for (int i = 0; i < parameters; ++i) pairs.push_back(matched(own[i], other[i], i));
    const auto of_dtype = per_sample::is_double_dtype(dtype) ? gram_of<double> : gram_of<float>;
    if (own[0].samples == 0 || other[0].samples == 0) return;
    of_dtype(call, pairs,
             {checked_pointer(gram, "gram"), own[0].samples, other[0].samples, !others});
  });
}
