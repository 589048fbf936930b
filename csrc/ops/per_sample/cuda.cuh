#pragma once

#include "cuda/each.cuh"
#include "ops/per_sample/choice_jobs.h"
#include "ops/per_sample/cuda_fused.cuh"
#include "ops/per_sample/norm_jobs.h"
#include "ops/per_sample/token_jobs.h"

namespace gradvar::per_sample {

// Adjacent lanes read adjacent features, and every lane gets the sum.
GRADVAR_DEVICE double inner_product(const View& view, const product::Pieces& pieces, i64 first,
                                    int i, int j) {
  const int length = static_cast<int>(view.positions.length);
  const char* a = address_of(view, piece_at(pieces, first + i / length), i % length, 0);
  const char* b = address_of(view, piece_at(pieces, first + j / length), j % length, 0);
  double sum = 0;
  for (i64 feature = threadIdx.x % kWarp; feature < view.features.length; feature += kWarp) {
    const i64 offset = offset_of(view.features, feature);
    sum += read_as<double>(a + offset, view.dtype) * read_as<double>(b + offset, view.dtype);
  }
  return warp_sum(sum) * weight_at(pieces, first + i / length);
}

// A block takes a sample, and each of its warps a pair of positions at a time.
GRADVAR_DEVICE void pair_norms(const PairNorms& job) {
  auto& shared = GRADVAR_SHARED(PairShared);
  for (i64 sample = blockIdx.x; sample < job.samples; sample += gridDim.x) {
    const i64 first = first_slot(job.pieces, sample);
    const i64 depth = depth_of(job.pieces, sample, job.left.positions.length);
    double norm = 0, scale = depth <= kMostPaired ? 0 : infinity();
    for (int i = 0; i < depth && depth <= kMostPaired; ++i) {
      for (int j = threadIdx.x / kWarp; j <= i; j += kPairThreads / kWarp) {
        const double left = inner_product(job.left, job.pieces, first, i, j);
        const double pair =
            (i == j ? 1 : 2) * left * inner_product(job.right, job.pieces, first, i, j);
        if (threadIdx.x % kWarp == 0) norm += pair, scale += magnitude(pair);
      }
    }
    norm = block_sum(norm, shared.scratch);
    scale = block_sum(scale, shared.scratch);
    if (threadIdx.x == 0) put_pairs(job, sample, norm, scale);
  }
}

GRADVAR_KERNEL(per_sample_pair_norms, PairNorms, kPairThreads, 4, pair_norms)
GRADVAR_FOR_EACH(per_sample_put_norms, PutNorms)
GRADVAR_FOR_EACH(per_sample_apply_scale, ApplyScale)
GRADVAR_REDUCE_EACH(per_sample_weigh_squares, WeighSquares)
GRADVAR_FOR_EACH(per_sample_bound_underflow, BoundUnderflow)
GRADVAR_FOR_EACH(per_sample_lookup_gram, LookupGram)
GRADVAR_REDUCE_EACH(per_sample_gram_product, GramProduct)
GRADVAR_REDUCE_EACH(per_sample_check_norms, CheckNorms)

GRADVAR_KERNEL(per_sample_fused_f32, FusedParameters, product::kThreads, 1, fused<float>)
GRADVAR_KERNEL(per_sample_fused_f64, FusedParameters, product::kThreads, 1, fused<double>)
GRADVAR_REDUCE_EACH(per_sample_join_tiles, JoinTiles)

GRADVAR_FOR_EACH(per_sample_check_batch, CheckBatch)
GRADVAR_FOR_EACH(per_sample_square_factor, SquareFactor)
GRADVAR_FOR_EACH(per_sample_merge_rank_one, MergeRankOne)

GRADVAR_FOR_EACH(per_sample_take_rows, TakeRows)
GRADVAR_FOR_EACH(per_sample_clip_weights, ClipWeights)

GRADVAR_FOR_EACH(per_sample_sort_round, SortRound)
GRADVAR_FOR_EACH(per_sample_key_pieces, KeyPieces)
GRADVAR_FOR_EACH(per_sample_find_starts, FindStarts)

GRADVAR_FOR_EACH(per_sample_make_keys, MakeKeys)
GRADVAR_REDUCE_EACH(per_sample_run_norms, RunNorms)
GRADVAR_FOR_EACH(per_sample_merge_runs, MergeRuns)
GRADVAR_FOR_EACH(per_sample_group_tokens, GroupTokens)

}  // namespace gradvar::per_sample
