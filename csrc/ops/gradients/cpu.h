// Vector versions of the jobs that carry real work on a CPU. Each does what the job's own
// functions do, for a range of items.
#pragma once

#include "cpu/isa.h"
#include "ops/gradients/moment_jobs.h"
#include "ops/gradients/norm_jobs.h"
#include "ops/gradients/token_jobs.h"

namespace gradvar {
namespace gradients {

constexpr int kGramSide = 4;

// gram[sample][position of a][position of b], for views of one dtype with contiguous features. An
// item is a strip of kGramSide rows. A GPU uses form::Product instead.
struct DirectGram {
  View a, b;
  void* gram;
  bool symmetric;
};

}  // namespace gradients

GRADVAR_PER_ISA(template <class T>
                void gram_strips(const gradients::DirectGram& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void gram_products(const gradients::GramProduct& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void square_samples(const gradients::SquareFactor& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void merge_rank_one_rows(const gradients::MergeRankOne& job, i64 first, i64 end))
GRADVAR_PER_ISA(void norms_of_runs(const gradients::RunNorms& job, i64 first, i64 end))
GRADVAR_PER_ISA(void merge_table_rows(const gradients::MergeRuns& job, i64 first, i64 end))
GRADVAR_PER_ISA(void add_to_groups(const gradients::GroupTokens& job, i64 first, i64 end))

}  // namespace gradvar
