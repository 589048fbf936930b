// The reduction kernels. They read each element once, and widen it before they square it.
#pragma once

#include "cuda/each.cuh"
#include "primitives/reduce/cuda_fold.cuh"
#include "primitives/reduce/cuda_rows.cuh"
#include "primitives/reduce/snr_jobs.h"

namespace gradvar::reduce {

GRADVAR_KERNEL(reduce_fold_f16, Fold, kThreads, 3, fold<Float16, 1>)
GRADVAR_KERNEL(reduce_fold_bf16, Fold, kThreads, 3, fold<Bfloat16, 1>)
GRADVAR_KERNEL(reduce_fold_f32, Fold, kThreads, 3, fold<float, 1>)
GRADVAR_KERNEL(reduce_fold_f64, Fold, kThreads, 3, fold<double, 1>)
GRADVAR_KERNEL(reduce_fold_packets_f16, Fold, kThreads, 3, fold<Float16, 8>)
GRADVAR_KERNEL(reduce_fold_packets_bf16, Fold, kThreads, 3, fold<Bfloat16, 8>)
GRADVAR_KERNEL(reduce_fold_packets_f32, Fold, kThreads, 3, fold<float, 4>)
GRADVAR_KERNEL(reduce_fold_packets_f64, Fold, kThreads, 3, fold<double, 2>)
GRADVAR_KERNEL(reduce_norms_f16, RowNorms, kThreads, 8, by_segments<segment_squares<Float16>>)
GRADVAR_KERNEL(reduce_norms_bf16, RowNorms, kThreads, 8, by_segments<segment_squares<Bfloat16>>)
GRADVAR_KERNEL(reduce_norms_f32, RowNorms, kThreads, 8, by_segments<segment_squares<float>>)
GRADVAR_KERNEL(reduce_norms_f64, RowNorms, kThreads, 8, by_segments<segment_squares<double>>)
GRADVAR_KERNEL(reduce_row_dots, RowNorms, kThreads, 4, by_segments<weighted_segment<true>>)
GRADVAR_KERNEL(reduce_scaled_norms, RowNorms, kThreads, 4, by_segments<weighted_segment<false>>)
GRADVAR_KERNEL(reduce_listed_segments, ArrayList, kThreads, 6, listed_segments)
GRADVAR_KERNEL(reduce_listed_rows, ArrayList, kThreads, 8, listed_rows)
GRADVAR_REDUCE_EACH(reduce_join_slabs, JoinSlabs)
GRADVAR_REDUCE_EACH(reduce_join_copies, JoinCopies)
GRADVAR_REDUCE_EACH(reduce_add_energies, AddEnergies)
GRADVAR_REDUCE_EACH(reduce_join_segments, JoinSegments)
GRADVAR_FOR_EACH(reduce_merge_batch, MergeBatch)
GRADVAR_FOR_EACH(reduce_merge_groups, MergeGroups)
GRADVAR_FOR_EACH(reduce_centre_groups, CentreGroups)
GRADVAR_REDUCE_EACH(reduce_group_gram, GroupGram)
GRADVAR_REDUCE_EACH(reduce_sum_state, SumState)
GRADVAR_REDUCE_EACH(reduce_finish_snr, FinishSnr)

}  // namespace gradvar::reduce
