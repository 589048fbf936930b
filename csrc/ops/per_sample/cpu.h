// Vector versions of the jobs that carry real work on a CPU. Each does what the job's own
// functions do, for a range of items.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/per_sample/fused_jobs.h"
#include "ops/per_sample/norm_jobs.h"
#include "ops/per_sample/normalization_params.h"
#include "ops/per_sample/token_jobs.h"
#include "primitives/product/cpu.h"

namespace gradvar {
namespace per_sample {

// The totals of a GramProduct for one product with itself, with no Gram matrix outside a core's
// cache. They count each pair of positions once. A longer sample than kMostOwnDepth gets an
// infinite scale, and so is formed instead.
struct OwnGrams {
  View factors[2];
  product::Pieces pieces;
  i64 parts;       // that share out a sample's Gram matrices
  Totals* totals;  // [sample][part]
};

constexpr i64 kMostOwnDepth = 256, kGramBytes = 2048;  // of a position's features at a time
constexpr i64 kOwnGramEntries = kMostOwnDepth * (kMostOwnDepth / 2 + product::kSlack);
constexpr i64 kOwnGramScratch = product::kAheadScratch + 2 * kOwnGramEntries +
                                (kMostOwnDepth + product::kSlack) * (kGramBytes / 4 + 16);

// The scaled norms of outer products, a tile of the scale at a time: what WeighSquares and its
// product do on a GPU. Here the left factor is squared in T, so that nothing is transposed.
struct ScaledOuter {
  View left, right;
  Scale scale;
  i64 samples;
  double* tile_norms;   // [tile][sample]
  double* scale_norms;  // [tile]: the sum of the scale's squares
};

constexpr i64 kScaleRows = 256, kScaleColumns = 256, kScaleStride = kScaleColumns + 16;

constexpr i64 kTaskArrays = 5;

// The fused product, as tasks that go through the tiles for each slab of samples in turn.
struct FusedTasks {
  Fused job;
  reduce::Groups groups;
  const Tokens* lookups;  // that the same parameter serves, as a tied table does
  i64 lookup_count;
  bool is_windowed = false;
  product::Boxes boxes = {};
  i64 tiles = 0, slab_samples = 0;
  i64 array_size = 0;  // of each of the kTaskArrays, which lie before the product's own scratch
  i64 *group_turns = nullptr, *tile_turns = nullptr;
};

}  // namespace per_sample

GRADVAR_PER_ISA(template <class T> void own_grams(const per_sample::OwnGrams& job, i64 first,
                                                  i64 end, i64 part, T* scratch))
GRADVAR_PER_ISA(template <class T>
                void lookup_gram_rows(const per_sample::LookupGram& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void gram_products(const per_sample::GramProduct& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void square_samples(const per_sample::SquareFactor& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T>
                void merge_rank_one_rows(const per_sample::MergeRankOne& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T> void fused_task(const per_sample::FusedTasks& tasks, i64 task,
                                                   double* scratch, const Worker& worker))
GRADVAR_PER_ISA(template <class T>
                void apply_scale(const per_sample::ApplyScale& job, i64 first, i64 end))
GRADVAR_PER_ISA(template <class T> void weigh_tile(const per_sample::ScaledOuter& job, i64 tile,
                                                   i64 first, i64 end, T* squares))
// An item is [sample][run of kRunWidth columns].
GRADVAR_PER_ISA(void normalization_runs(const per_sample::Normalization& job, i64 first, i64 end))
GRADVAR_PER_ISA(void norms_of_runs(const per_sample::RunNorms& job, i64 first, i64 end))
GRADVAR_PER_ISA(void merge_table_rows(const per_sample::MergeRuns& job, i64 first, i64 end))
GRADVAR_PER_ISA(void add_to_groups(const per_sample::GroupTokens& job, i64 first, i64 end))

}  // namespace gradvar
