#pragma once

#include "cuda/each.cuh"
#include "ops/per_sample/moment_jobs.h"
#include "ops/per_sample/norm_jobs.h"
#include "ops/per_sample/token_jobs.h"

namespace gradvar::per_sample {

GRADVAR_FOR_EACH(per_sample_put_norms, PutNorms)
GRADVAR_FOR_EACH(per_sample_lookup_gram, LookupGram)
GRADVAR_REDUCE_EACH(per_sample_gram_product, GramProduct)
GRADVAR_REDUCE_EACH(per_sample_check_norms, CheckNorms)

GRADVAR_FOR_EACH(per_sample_check_batch, CheckBatch)
GRADVAR_FOR_EACH(per_sample_square_factor, SquareFactor)
GRADVAR_FOR_EACH(per_sample_merge_rank_one, MergeRankOne)

GRADVAR_FOR_EACH(per_sample_make_keys, MakeKeys)
GRADVAR_FOR_EACH(per_sample_sort_round, SortRound)
GRADVAR_REDUCE_EACH(per_sample_run_norms, RunNorms)
GRADVAR_FOR_EACH(per_sample_merge_runs, MergeRuns)
GRADVAR_FOR_EACH(per_sample_group_tokens, GroupTokens)

}  // namespace gradvar::per_sample
