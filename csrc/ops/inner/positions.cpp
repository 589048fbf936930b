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
  owners = {labels.samples, span.count, term.mean_depth()};
  table_rows = labels.rows;
  left_data = is_lookup ? nullptr : gathered(term.left);
  right_data = gathered(term.right);
  left = {dense_rows(left_data, term.rows), span.count};
  right = {dense_rows(right_data, term.columns), span.count};
}

template <class T>
void add_blocks(Call& call, const AddBlocks& job) {
  constexpr double kLargestSerialBlock = 64;
  const i64 rows = job.rows.count, columns = job.columns.count;
  if (!call.on_gpu() || job.rows.mean_run * job.columns.mean_run <= kLargestSerialBlock) {
    return for_each_row(call, job, rows, columns, GRADVAR_DISPATCH(add_block_rows<T>));
  }
  const auto launch = [&](const SumRuns& step, i64 lines, i64 length) {
    call.launch({InnerJob::kSource, sizeof(T) == 4 ? "inner_sum_runs_f32" : "inner_sum_runs_f64",
                 kRunThreads, 0},
                grid_for(call, ceil_div(lines * round_up(length, 32), kRunThreads)), step);
  };
  AddBlocks rest = job;
  if (columns > 1) {
    launch({job, true}, rows, columns);
    rest.second = {}, rest.factor = 1;
  }
  launch({rest, false}, columns, rows);
}

template struct Positions<float>;
template struct Positions<double>;
template void add_blocks<float>(Call&, const AddBlocks&);
template void add_blocks<double>(Call&, const AddBlocks&);

}  // namespace gradvar::inner
