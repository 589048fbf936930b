#include "ops/inner/doubt.h"

#include "primitives/product/steps.h"
#include "primitives/reduce/steps.h"
#include "runtime/each.h"

namespace gradvar::inner {

Doubt::Doubt(Call& call, Dtype dtype)
    : call_(call), flag_(call.reserve<int>(1)), is_needed_(dtype == Dtype::kFloat32) {
  if (is_needed_) product::clear(call, flag_, sizeof *flag_);
}

void Doubt::watch(const Rows& factor, double multiplier) const {
  if (!is_needed_) return;
  const Call::Scope scope(call_);
  double* norms = call_.reserve<double>(factor.count);
  reduce::row_norms(call_, factor.view, factor.count, multiplier * multiplier, norms, false);
  reduce_each(call_, DoubtFactor{{}, norms, flag_}, 1, factor.count);
}

void Doubt::conclude(double* results, i64 rows, i64 columns, bool is_symmetric) const {
  if (!is_needed_) return;
  const Call::Scope scope(call_);
  double* counts = call_.reserve<double>(rows);
  reduce_each(call_, CheckResults{{}, results, columns, is_symmetric, counts}, rows, columns);
  reduce_each(call_, DoubtResults{{}, counts, flag_}, 1, rows);
  if (call_.ready() && (call_.on_gpu() || *flag_)) {
    for_each(call_, SpoilResults{{}, results, flag_}, rows * columns);
  }
}

}  // namespace gradvar::inner
