// The steps of this operation that only a GPU takes, and what they share with the others.
#pragma once

#include "ops/per_sample/gpu_params.h"
#include "ops/per_sample/steps.h"

namespace gradvar::per_sample {

// Forming includes the fused product. Pairs are the entries of Gram matrices, one at a time.
enum class NormsWay { kForming, kGrams, kPairs };
NormsWay quickest_on_gpu(const Call& call, const Gradients& gradients, bool sums_anyway);

// For at most `samples_per_fusing` samples.
void fuse_on_gpu(Call& call, const Gradients& gradients, const Outputs& outputs);

// Takes the doubtful samples' norms from their terms in float64, with no gradient in memory, and
// the others as they are.
void redo_norms_on_gpu(Call& call, const Gradients& gradients, Doubts doubts, double* norms,
                       bool accumulate);

i64 samples_per_fusing(const Call& call, const Gradients& gradients, bool has_moments);
Fused fused_job(const Gradients& gradients, product::Band band, const Outputs& outputs);

// [plane][sample][position of a][position of b] = the inner product over features. It lacks its
// target's data.
template <class T>
product::Product gram_job(const Call& call, const Term& term, const View& a, const View& b,
                          i64 samples);

}  // namespace gradvar::per_sample
