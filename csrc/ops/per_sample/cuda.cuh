#pragma once

#include "cuda/each.cuh"
#include "ops/per_sample/choice_jobs.h"
#include "ops/per_sample/cuda_fused.cuh"
#include "ops/per_sample/cuda_normalization.cuh"
#include "ops/per_sample/cuda_norms.cuh"
#include "ops/per_sample/cuda_sort.cuh"

namespace gradvar::per_sample {

using product::FmaEngine, product::TensorEngine, product::kThreads;
using FusedTensorEngine = TensorEngine<kFusedSide>;

// Lookups take so many registers that a second block would no longer fit a multiprocessor.
GRADVAR_KERNEL(per_sample_norms_f32, NormsParameters, kThreads, 2,
               product_norms<FmaEngine<float>, true>)
GRADVAR_KERNEL(per_sample_norms_f32_tied, NormsParameters, kThreads, 1,
               product_norms<FmaEngine<float>>)
GRADVAR_KERNEL(per_sample_norms_f64, NormsParameters, kThreads, 2, product_norms<FmaEngine<double>>)
GRADVAR_KERNEL(per_sample_norms_tensor, NormsParameters, kThreads, 1, product_norms<TensorEngine<>>)
GRADVAR_KERNEL(per_sample_pair_norms, PairNorms, kPairThreads, 4, pair_norms)
GRADVAR_FOR_EACH(per_sample_put_norms, PutNorms)
GRADVAR_FOR_EACH(per_sample_apply_scale, ApplyScale)
GRADVAR_REDUCE_EACH(per_sample_weigh_squares, WeighSquares)
GRADVAR_FOR_EACH(per_sample_bound_underflow, BoundUnderflow)
GRADVAR_FOR_EACH(per_sample_lookup_gram, LookupGram)
GRADVAR_REDUCE_EACH(per_sample_gram_parts, GramParts)
GRADVAR_REDUCE_EACH(per_sample_join_grams, JoinGrams)
GRADVAR_KERNEL(per_sample_redo_f64, RedoParameters, kThreads, 1, redo_norms)
GRADVAR_FOR_EACH(per_sample_upload, Upload)

GRADVAR_KERNEL(per_sample_fused_f32, FusedParameters, kThreads, 1,
               fused<FmaEngine<float, kFusedSide>>)
GRADVAR_KERNEL(per_sample_fused_f64, FusedParameters, kThreads, 1,
               fused<FmaEngine<double, kFusedSide>>)
GRADVAR_KERNEL(per_sample_fused_tensor, FusedParameters, FusedTensorEngine::kThreads,
               FusedTensorEngine::kResidentBlocks, fused<FusedTensorEngine>)
GRADVAR_REDUCE_EACH(per_sample_join_tiles, JoinTiles)

GRADVAR_FOR_EACH(per_sample_check_batch, CheckBatch)
GRADVAR_FOR_EACH(per_sample_square_factor, SquareFactor)
GRADVAR_FOR_EACH(per_sample_merge_rank_one, MergeRankOne)

GRADVAR_KERNEL(per_sample_normalization, Normalization, kNormalizationThreads, 2, normalization<1>)
GRADVAR_KERNEL(per_sample_normalization_runs, Normalization, kNormalizationThreads, 2,
               normalization<kNormalizationRun>)

GRADVAR_FOR_EACH(per_sample_take_rows, TakeRows)

GRADVAR_KERNEL(per_sample_sort_pieces, SortChunks<PieceKeys>, kSortThreads, 1, sort_chunks)
GRADVAR_KERNEL(per_sample_sort_tokens, SortChunks<TokenKeys>, kSortThreads, 1, sort_chunks)
GRADVAR_FOR_EACH(per_sample_merge_keys, MergeKeys)
GRADVAR_FOR_EACH(per_sample_find_starts, FindStarts)

GRADVAR_REDUCE_EACH(per_sample_run_norms, RunNorms)
GRADVAR_FOR_EACH(per_sample_merge_runs, MergeRuns)
GRADVAR_FOR_EACH(per_sample_group_tokens, GroupTokens)

}  // namespace gradvar::per_sample
