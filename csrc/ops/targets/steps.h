// With c_n the centred slopes at point n, the variance over targets is a mean over pairs of points
// of <c_n, c_m> <g_n, g_m> / H. Both algorithms add up those summands for each pair of groups of
// points, so each parameter can take the cheaper one, and the result does not show which.
#pragma once

#include "ops/inner/tiles.h"
#include "ops/per_sample/steps.h"
#include "ops/targets/jobs.h"

namespace gradvar::targets {

using namespace inner;

// What the algorithms share.
struct Tally {
  Rows centred;  // c: [sample][target]
  i64 groups;
  double* products;  // [group][group]
};

// From the inner products of all pairs of samples. The terms n = m go to diagonal[n] instead.
template <class T>
void add_by_pairs(Call& call, const std::vector<const Gradients*>& parameters, const Tally& tally,
                  double* diagonal);

// From each group's sum of c[n][h] g_n. The terms n = m are included, and norms[n] gains |g_n|^2.
template <class T>
void add_by_sums(Call& call, const Gradients& gradients, const Tally& tally, double* norms);

// The sums hold the terms n = m as precisely as T, and they must come out as precisely.
template <class T>
void add_norms(Call& call, Gradients gradients, double* norms) {
  const Call::Scope scope(call);
  gradients.is_double |= sizeof(T) == 8;
  per_sample::squared_norms(call, gradients, norms, true);
}

}  // namespace gradvar::targets
