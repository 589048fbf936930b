// Statistics of checked gradients with at least one sample, on the call's device.
#pragma once

#include "ops/per_sample/terms.h"
#include "primitives/reduce/steps.h"

namespace gradvar::per_sample {

// Whether norms cost less from inner products of the factors than from forming the gradients.
bool prefers_grams(const Call& call, const Gradients& gradients);

void squared_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);

// `state` and `groups` start at the gradients' first parameter. `batch_sum` and `norms` may be
// null.
void add_moments(Call& call, const Gradients& gradients, const void* batch_sum, double* norms,
                 reduce::State state, reduce::Groups groups);

// Room for `count` keys and the padding that `sort_keys` needs after them.
i64 sortable_count(const Call& call, i64 count);
void sort_keys(Call& call, u64* keys, i64 count);
product::Pieces sorted_pieces(Call& call, const View& ids, i64 pieces, i64 samples);

// Norms and moments of one embedding.
void token_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);
void add_token_moments(Call& call, const Gradients& gradients, reduce::State state,
                       reduce::Groups groups);

}  // namespace gradvar::per_sample
