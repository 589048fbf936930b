// Vector versions of the jobs that carry real work on a CPU. Each does what the job's own
// functions do, for a range of items.
#pragma once

#include "cpu/isa.h"
#include "ops/per_sample/moment_jobs.h"
#include "ops/per_sample/norm_jobs.h"
#include "ops/per_sample/token_jobs.h"

namespace gradvar {
namespace per_sample {

constexpr int kGramSide = 4;

// gram[sample][position of a][position of b], for views of one dtype with contiguous features. An
// item is a strip of kGramSide rows. A GPU uses product::Product instead.
struct DirectGram {
  View a, b;
  void* gram;
  bool symmetric;
};

}  // namespace per_sample

GRADVAR_PER_ISA(template <class T>
                void gram_strips(const per_sample::DirectGram& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void gram_products(const per_sample::GramProduct& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void square_samples(const per_sample::SquareFactor& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void merge_rank_one_rows(const per_sample::MergeRankOne& job, i64 first, i64 end))
GRADVAR_PER_ISA(void norms_of_pairs(const per_sample::PairNorms& job, i64 first, i64 end))
GRADVAR_PER_ISA(void norms_of_runs(const per_sample::RunNorms& job, i64 first, i64 end))
GRADVAR_PER_ISA(void merge_table_rows(const per_sample::MergeRuns& job, i64 first, i64 end))
GRADVAR_PER_ISA(void add_to_groups(const per_sample::GroupTokens& job, i64 first, i64 end))

}  // namespace gradvar
