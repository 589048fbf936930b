// Statistics of checked gradients with at least one sample, on the call's device.
#pragma once

#include "ops/per_sample/moment_jobs.h"
#include "ops/per_sample/terms.h"
#include "ops/per_sample/token_jobs.h"
#include "primitives/reduce/steps.h"

namespace gradvar::per_sample {

// Whether norms cost less from inner products of the factors than from forming the gradients.
// With `sums_anyway`, forming them would spare another product.
bool prefers_grams(const Call& call, const Gradients& gradients, bool sums_anyway = false);

void squared_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);

void scaled_rank_one_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);

// norms (+)= `found`, or where that is doubtful, a norm from float64 gradients.
void put_checked(Call& call, const Gradients& gradients, double* found, const double* scales,
                 double* norms, bool accumulate);

// Of a factor with one position, in workspace that stays reserved.
template <class T>
View squares_of(Call& call, const View& factor, i64 samples, Extremes* extremes);

// What is wanted of some gradients. Each array may be null, and starts at their first parameter.
struct Outputs {
  double* norms = nullptr;
  reduce::State state = {};
  reduce::Groups groups = {};
  void* sum = nullptr;  // of one product, without factor or scale; float64 if the gradients are
  bool adds_to_norms = false, adds_to_sum = false;  // the first excludes groups
  // For one lookup: the state has only these rows of the table. They ascend, and include all
  // tokens'.
  const i64* held_rows = nullptr;
  i64 held_count = 0;
  bool has_norms_by_tile = false;  // [sample][tile], where `unjoined_tiles` allows it

  Outputs from_sample(i64 first) const;
  Outputs from_band(product::Band band, bool is_double) const;
};

// All of them. `batch_sum` is null, or a sum like that of Outputs which the caller has already.
void add_statistics(Call& call, const Gradients& gradients, const Outputs& outputs,
                    const void* batch_sum = nullptr);

// The same from one product, with no gradient in memory.
bool suits_fusing(const Call& call, const Gradients& gradients, bool has_moments);
void fuse(Call& call, const Gradients& gradients, const Outputs& outputs);

// Its tiles, if it is the way to these statistics on a GPU and takes one launch; otherwise 0. A
// caller with many parameters can then add up all their tiles' norms in one further launch.
i64 unjoined_tiles(const Call& call, const Gradients& gradients, bool has_sum, bool has_moments);

// No key but kNoKey may repeat.
template <class Keys>
void sort_keys(Call& call, const Keys& from, u64* keys, i64 count);
product::Pieces sorted_pieces(Call& call, const View& ids, i64 pieces, i64 samples);

// Of a lookup over `samples`, in workspace that stays reserved.
Tokens sorted_tokens(Call& call, const Term& term, i64 samples, Scale scale = {});

// Norms and moments of one embedding.
void token_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate);
void add_token_statistics(Call& call, const Gradients& gradients, const Outputs& outputs);

}  // namespace gradvar::per_sample
