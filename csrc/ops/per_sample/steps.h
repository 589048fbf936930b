// Statistics of checked gradients with at least one sample, on the call's device.
#pragma once

#include "ops/per_sample/terms.h"
#include "primitives/reduce/steps.h"

namespace gradvar::per_sample {

// Whether norms cost less from the factors' Gram matrices than from forming the gradients.
bool prefers_grams(const Call& call, const Gradients& gradients);

void squared_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);

// `state` and `groups` start at the gradients' first parameter. `batch_sum` and `norms` may be
// null.
void add_moments(Call& call, const Gradients& gradients, const void* batch_sum, double* norms,
                 reduce::State state, reduce::Groups groups);

// The same two for one embedding.
void token_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);
void add_token_moments(Call& call, const Gradients& gradients, reduce::State state,
                       reduce::Groups groups);

}  // namespace gradvar::per_sample
