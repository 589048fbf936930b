#pragma once

#include "cuda/each.cuh"
#include "ops/gradients/moment_jobs.h"
#include "ops/gradients/norm_jobs.h"
#include "ops/gradients/token_jobs.h"

namespace gradvar::gradients {

GRADVAR_FOR_EACH(gradients_put_norms, PutNorms)
GRADVAR_FOR_EACH(gradients_lookup_gram, LookupGram)
GRADVAR_REDUCE_EACH(gradients_gram_product, GramProduct)
GRADVAR_REDUCE_EACH(gradients_check_norms, CheckNorms)

GRADVAR_FOR_EACH(gradients_merge_batch, MergeBatch)
GRADVAR_FOR_EACH(gradients_check_batch, CheckBatch)
GRADVAR_FOR_EACH(gradients_square_factor, SquareFactor)
GRADVAR_FOR_EACH(gradients_merge_rank_one, MergeRankOne)

GRADVAR_FOR_EACH(gradients_make_keys, MakeKeys)
GRADVAR_FOR_EACH(gradients_sort_round, SortRound)
GRADVAR_REDUCE_EACH(gradients_run_norms, RunNorms)
GRADVAR_FOR_EACH(gradients_merge_runs, MergeRuns)
GRADVAR_FOR_EACH(gradients_group_tokens, GroupTokens)

}  // namespace gradvar::gradients
