// The gradients of a LayerNorm's or an RMSNorm's parameters, from its input as it was.
#pragma once

#include "ops/per_sample/params.h"

namespace gradvar::per_sample {

// weight[n][c] = factor * the sum over positions of grad_outputs[c] * (inputs[c] - mean) *
// inverse_deviation, and bias[n][c] the same of grad_outputs[c] alone.
struct Normalization {
  View grad_outputs, inputs;
  View mean, inverse_deviation;  // of one feature; a null mean is zero
  product::Pieces pieces;
  double factor;
  void *weight, *bias;  // the bias may be null
  Dtype dtype;
};

GRADVAR_INLINE void put_sums(const Normalization& job, i64 entry, double weight, double bias) {
  write_as(job.weight, entry, job.dtype, job.factor * weight);
  if (job.bias) write_as(job.bias, entry, job.dtype, job.factor * bias);
}

// ---- CUDA: a block takes some columns of one sample

constexpr int kNormalizationThreads = 256, kNormalizationColumns = 32, kNormalizationRun = 4;

struct NormalizationShared {
  double sums[kNormalizationThreads / 32][2][kNormalizationColumns];  // [warp][weight, bias]
};

}  // namespace gradvar::per_sample
