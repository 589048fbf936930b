#pragma once

#include "cuda/each.cuh"
#include "ops/inner/jobs.h"

namespace gradvar::inner {

GRADVAR_FOR_EACH(inner_join_planes, JoinPlanes)
GRADVAR_FOR_EACH(inner_add_gram, AddGram)
GRADVAR_FOR_EACH(inner_label_positions, LabelPositions)
GRADVAR_FOR_EACH(inner_gather_factor, GatherFactor)
GRADVAR_FOR_EACH(inner_lookup_pairs, LookupPairs)
GRADVAR_FOR_EACH(inner_add_blocks, AddBlocks)
GRADVAR_FOR_EACH(inner_add_mirror, AddMirror)
GRADVAR_REDUCE_EACH(inner_doubt_factor, DoubtFactor)
GRADVAR_REDUCE_EACH(inner_check_results, CheckResults)
GRADVAR_REDUCE_EACH(inner_doubt_results, DoubtResults)
GRADVAR_FOR_EACH(inner_spoil_results, SpoilResults)

}  // namespace gradvar::inner
