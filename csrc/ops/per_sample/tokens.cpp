// An embedding that is used once: work goes with the tokens, not with samples times table size.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

// Only the device knows where a ragged sample's tokens lie, so those go in one round.
i64 samples_per_round(const Call& call, const Gradients& gradients) {
  const Term& term = gradients.terms[0];
  return is_ragged(term.pieces) ? gradients.samples
                                : std::max(1LL, chunk_bytes(call) / 16 / term.positions());
}

void norms_of(Call& call, const Tokens& tokens, i64 samples, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const RunNorms job{{}, tokens, call.reserve<double>(tokens.count)};
  const i64 width = tokens.lookup.rows.features.length;
  product::clear(call, job.token_norms, tokens.count * sizeof(double));
  if (call.on_gpu()) {
    reduce_each(call, job, tokens.count, width);
  } else {
    for_rows(call, job, tokens.count, width, GRADVAR_DISPATCH(norms_of_runs));
  }
  const View per_token =
      transposed(dense_rows(job.token_norms, tokens.lookup.rows.positions.length));
  product::Pieces slots = tokens.lookup.pieces;
  slots.keys = nullptr;  // the tokens' norms are in the order of their slots already
  product::run<double>(
      call, product::Elementwise{per_token,
                                 {},
                                 1,
                                 {samples, samples, nullptr, {0, 1, 1}, norms, accumulate, nullptr},
                                 1,
                                 slots});
}

}  // namespace

Tokens sorted_tokens(Call& call, const Term& term, i64 samples, Scale scale) {
  const i64 pieces = is_ragged(term.pieces) ? term.pieces.ragged_count : samples;
  const i64 count = pieces * term.positions();
  const Tokens tokens{term.lookup(), count, call.reserve<u64>(count), scale};
  sort_keys(call, TokenKeys{tokens.lookup}, tokens.keys, count);
  return tokens;
}

void token_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  for_slices(gradients, samples_per_round(call, gradients), [&](const Gradients& slice, i64 first) {
    const Call::Scope scope(call);
    norms_of(call, sorted_tokens(call, slice.terms[0], slice.samples, slice.scale), slice.samples,
             advanced(norms, first), accumulate);
  });
}

void add_token_statistics(Call& call, const Gradients& gradients, const Outputs& outputs) {
  for_slices(gradients, samples_per_round(call, gradients), [&](const Gradients& slice, i64 first) {
    const Call::Scope scope(call);
    const Outputs own = outputs.from_sample(first);
    const reduce::Groups& groups = own.groups;
    const Tokens tokens = sorted_tokens(call, slice.terms[0], slice.samples, slice.scale);
    for_each_row(call, MergeRuns{{}, tokens, slice.samples, own.state, own.held_rows},
                 own.held_rows ? own.held_count : slice.rows, slice.columns,
                 GRADVAR_DISPATCH(merge_table_rows));
    double* norms = own.norms ? own.norms : call.reserve<double>(slice.samples);
    if (own.norms || groups.sums) norms_of(call, tokens, slice.samples, norms, false);
    if (groups.sums) {
      reduce::add_energies(call, norms, slice.samples, groups);
      GroupTokens job{{}, tokens.lookup, slice.samples, 1, groups, slice.scale};
      if (call.on_gpu()) {
        while (job.owners < std::min(slice.columns, reduce::kBuckets)) job.owners *= 2;
        for_each(call, job, reduce::kGroups * job.owners);
      } else {
        for_rows(call, job, reduce::kGroups, tokens.count * slice.columns / reduce::kGroups + 1,
                 GRADVAR_DISPATCH(add_to_groups));
      }
    }
  });
}

}  // namespace gradvar::per_sample
