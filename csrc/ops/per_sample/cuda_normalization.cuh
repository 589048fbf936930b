// Both of a normalisation's gradients, from one read of its input and its output's gradient.
#pragma once

#include "cuda/loads.cuh"
#include "ops/per_sample/normalization_params.h"

namespace gradvar::per_sample {

// A thread has `Size` adjacent columns, at some of the positions.
template <int Size>
GRADVAR_DEVICE void normalization(const Normalization& job) {
  constexpr int kAcross = kNormalizationColumns / Size, kDown = kNormalizationThreads / kAcross;
  constexpr int kInFlight = Size == 1 ? 4 : 2;
  auto& shared = GRADVAR_SHARED(NormalizationShared);
  const i64 width = job.inputs.features.length, length = job.inputs.positions.length;
  const auto strips = static_cast<unsigned>(ceil_div(width, kNormalizationColumns));
  const i64 sample = blockIdx.x / strips, first = blockIdx.x % strips * i64{kNormalizationColumns};
  const int own = threadIdx.x % kAcross * Size;
  double weight[Size] = {}, bias[Size] = {};
  const i64 end = first + own < width ? first_slot(job.pieces, sample + 1) : 0;
  for (i64 slot = first_slot(job.pieces, sample); slot < end; ++slot) {
    const i64 piece = piece_at(job.pieces, slot);
    for (i64 position = threadIdx.x / kAcross; position < length; position += kInFlight * kDown) {
      const auto read = [&](auto& to, const View& view, i64 feature) {
        const char* from[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (view.data && position + i * kDown < length)
            from[i] = address_of(view, piece, position + i * kDown, feature);
        }
        gather(to, from, view.dtype);
      };
      double gradients[kInFlight * Size], inputs[kInFlight * Size], means[kInFlight],
          factors[kInFlight];
      read(gradients, job.grad_outputs, first + own);
      read(inputs, job.inputs, first + own);
      read(means, job.mean, 0);
      read(factors, job.inverse_deviation, 0);
#pragma unroll
      for (int i = 0; i < kInFlight * Size; ++i) {
        weight[i % Size] += gradients[i] * ((inputs[i] - means[i / Size]) * factors[i / Size]);
        bias[i % Size] += gradients[i];
      }
    }
#pragma unroll
    for (int c = 0; c < Size; ++c)
      weight[c] *= weight_at(job.pieces, slot), bias[c] *= weight_at(job.pieces, slot);
  }
#pragma unroll
  for (int i = 0; i < 2 * Size; ++i) {
    double sum = i < Size ? weight[i % Size] : bias[i % Size];
#pragma unroll
    for (int distance = kAcross; distance < kWarp; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (threadIdx.x % kWarp < kAcross)
      shared.sums[threadIdx.x / kWarp][i / Size][own + i % Size] = sum;
  }
  __syncthreads();  // the warps' sums are written
  if (threadIdx.x >= lesser<i64>(kNormalizationColumns, width - first)) return;
  double totals[2] = {};
  for (const auto& warp : shared.sums)
    totals[0] += warp[0][threadIdx.x], totals[1] += warp[1][threadIdx.x];
  put_sums(job, sample * width + first + threadIdx.x, totals[0], totals[1]);
}

}  // namespace gradvar::per_sample
