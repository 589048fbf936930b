#pragma once

#include "cuda/each.cuh"
#include "ops/targets/jobs.h"

namespace gradvar::targets {

GRADVAR_FOR_EACH(targets_centre, Centre)
GRADVAR_FOR_EACH(targets_fold_pairs, FoldPairs)
GRADVAR_FOR_EACH(targets_fold_rows, FoldRows)
GRADVAR_REDUCE_EACH(targets_sum_diagonal, SumDiagonal)
GRADVAR_FOR_EACH(targets_conclude, Conclude)

}  // namespace gradvar::targets
