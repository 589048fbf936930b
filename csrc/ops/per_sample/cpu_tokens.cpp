// Norms and moments of an embedding, from its sorted tokens.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"
#include "primitives/reduce/cpu_buckets.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;

constexpr i64 kRun = 1024;

void times_scale(const Scale& scale, i64 first, i64 count, double* values) {
  for (i64 c = 0; scale.data && c < count; ++c) values[c] *= scale_at(scale, first + c);
}

// run_sum for adjacent columns. Returns the token after the run.
i64 sum_run(const Tokens& tokens, i64 start, Range columns, double* sums) {
  const View& rows = tokens.lookup.rows;
  const u64 first = tokens.keys[start];
  read_features(rows, piece_of(tokens, first), position_of(tokens, first), columns, sums);
  i64 at = start + 1;
  for (; at < tokens.count && same_run(tokens, first, tokens.keys[at]); ++at) {
    alignas(64) double values[kRun];
    read_features(rows, piece_of(tokens, tokens.keys[at]), position_of(tokens, tokens.keys[at]),
                  columns, values);
    for (i64 c = 0; c < columns.count; ++c) sums[c] += values[c];
  }
  if (const double factor = tokens.lookup.factor; factor != 1) {
    for (i64 c = 0; c < columns.count; ++c) sums[c] *= factor;
  }
  times_scale(tokens.scale, row_of(first) * rows.features.length + columns.first, columns.count,
              sums);
  return at;
}

}  // namespace

void norms_of_runs(const RunNorms& job, i64 first, i64 end) {
  const i64 width = job.tokens.lookup.rows.features.length;
  for (i64 at = first; at < end; ++at) {
    if (!starts_run(job.tokens, at)) continue;
    Vector<double> total{};
    for (i64 column = 0; column < width; column += kRun) {
      alignas(64) double sums[kRun + kLanes<double>];
      const i64 count = lesser(kRun, width - column);
      sum_run(job.tokens, at, {column, count}, sums);
      store(sums + count, Vector<double>{});
      for (i64 c = 0; c < count; c += kLanes<double>) total += load(sums + c) * load(sums + c);
    }
    job.token_norms[static_cast<unsigned>(job.tokens.keys[at])] = sum(total);
  }
}

void merge_table_rows(const MergeRuns& shared_job, i64 first, i64 end) {
  const MergeRuns job = shared_job;  // so that the compiler knows that stores cannot change it
  const Tokens& tokens = job.tokens;
  const i64 width = tokens.lookup.rows.features.length;
  for (i64 row = first, start = first_from(tokens.keys, tokens.count, table_row(job, first));
       row < end; ++row) {
    const auto in_row = [&](i64 at) {
      return at < tokens.count && row_of(tokens.keys[at]) == table_row(job, row);
    };
    if (!in_row(start)) {
      for (i64 c = 0; c < width; ++c) merge(job.state, row * width + c, job.samples, 0, 0);
      continue;
    }
    i64 at = start;
    for (i64 column = 0; column < width; column += kRun) {
      const Range columns{column, lesser(kRun, width - column)};
      alignas(64) double shift[kRun], values[kRun], sums[kRun], squares[kRun];
      at = sum_run(tokens, start, columns, shift);
      if (!in_row(at)) {  // the usual case, which then takes no division
        for (i64 c = 0; c < columns.count; ++c)
          merge_present(job, row * width + column + c, 1, shift[c], 0, 0);
        continue;
      }
      clear(sums, columns.count);
      clear(squares, columns.count);
      double present = 1;
      for (; in_row(at); ++present) {
        at = sum_run(tokens, at, columns, values);
        for (i64 c = 0; c < columns.count; ++c) {
          const double gap = values[c] - shift[c];
          sums[c] += gap;
          squares[c] += gap * gap;
        }
      }
      for (i64 c = 0; c < columns.count; ++c) {
        merge_present(job, row * width + column + c, present, shift[c], sums[c], squares[c]);
      }
    }
    start = at;
  }
}

void add_to_groups(const GroupTokens& job, i64 first, i64 end) {
  using reduce::kGroups;
  const product::Lookup& lookup = job.lookup;
  const i64 width = lookup.rows.features.length;
  const double factor = lookup.factor;
  for (i64 member = first; member < end; ++member) {
    double* sums = job.groups.sums + (job.groups.sample + member) % kGroups * job.groups.buckets;
    for_pieces(lookup.pieces, by_group(job), member, [&](i64 piece, double) {
      for (i64 position = 0; position < lookup.rows.positions.length; ++position) {
        const i64 index = index_at(lookup.indices, piece, position);
        if (index == lookup.skipped_row) continue;
        for (i64 column = 0; column < width; column += kRun) {
          const i64 count = lesser(kRun, width - column);
          alignas(64) double values[kRun];
          read_features(lookup.rows, piece, position, {column, count}, values);
          times_scale(job.scale, index * width + column, count, values);
          add_to_buckets(sums, job.groups.parameter + index * width + column, factor, values,
                         count);
        }
      }
    });
  }
}

}  // namespace gradvar::GRADVAR_ISA
