#include "ops/inner/positions.h"

#include <algorithm>

#include "ops/inner/cpu.h"
#include "runtime/each.h"

namespace gradvar::inner {

i64 positions_at_once(const Call& call, const Term& term, i64 item_bytes, i64 most) {
  constexpr i64 kLeast = 96;  // or a product would mostly pack its other factor
  const i64 width = term.columns + (term.kind == Kind::kLookup ? 0 : term.rows);
  return std::min(most, std::max(kLeast, per_sample::chunk_bytes(call) / item_bytes / width));
}

template <class T>
Positions<T>::Positions(Call& call, const Term& term, Span span) {
  const bool is_lookup = term.kind == Kind::kLookup;
  const LabelPositions labels{{},
                              term.left,
                              term.pieces,
                              span.first,
                              is_lookup ? term.rows : 0,
                              term.skipped_row,
                              call.reserve<i64>(span.count),
                              call.reserve<i64>(span.count),
                              call.reserve<double>(span.count)};
  for_each(call, labels, span.count);
  const auto gathered = [&](const View& factor) {
    T* rows = call.reserve<T>(span.count * factor.features.length);
    const GatherFactor job{{}, factor, term.pieces, span.first, labels.weights, {rows, kDtype<T>}};
    for_each_row(call, job, span.count, factor.features.length, GRADVAR_DISPATCH(gather_rows<T>));
    return rows;
  };
  owners = {labels.samples, span.count};
  table_rows = labels.rows;
  left_data = is_lookup ? nullptr : gathered(term.left);
  right_data = gathered(term.right);
  left = {dense_rows(left_data, term.rows), span.count};
  right = {dense_rows(right_data, term.columns), span.count};
}

template <class T>
void add_blocks(Call& call, const AddBlocks& job) {
  for_each_row(call, job, job.rows.count, job.columns.count, GRADVAR_DISPATCH(add_block_rows<T>));
}

template struct Positions<float>;
template struct Positions<double>;
template void add_blocks<float>(Call&, const AddBlocks&);
template void add_blocks<double>(Call&, const AddBlocks&);

}  // namespace gradvar::inner
