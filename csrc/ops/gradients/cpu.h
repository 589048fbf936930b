// Vector versions of the jobs that carry real work on a CPU. Each does what the job's own
// functions do, for a range of items.
#pragma once

#include "cpu/isa.h"
#include "ops/gradients/moment_jobs.h"
#include "ops/gradients/token_jobs.h"

namespace gradvar {

GRADVAR_PER_ISA(template <class T>
                void square_samples(const gradients::SquareFactor& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void merge_rank_one_rows(const gradients::MergeRankOne& job, i64 first, i64 end))
GRADVAR_PER_ISA(void norms_of_runs(const gradients::RunNorms& job, i64 first, i64 end))
GRADVAR_PER_ISA(void merge_table_rows(const gradients::MergeRuns& job, i64 first, i64 end))
GRADVAR_PER_ISA(void add_to_groups(const gradients::GroupTokens& job, i64 first, i64 end))

}  // namespace gradvar
