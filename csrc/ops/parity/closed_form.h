// The sum of |g|^2 over a subcube for one hidden ReLU layer, without visiting its points.
#pragma once

#include "ops/parity/params.h"
#include "runtime/call.h"

namespace gradvar::parity {

constexpr int kMaxClosedFormBits = 50;

template <class T>
class ClosedForm {
 public:
  // Reserves the workspace.
  ClosedForm(Call& call, const Network& net, Subcube cube);

  // The sum over every point but the subcube's corner. `share` is its part of the call's progress.
  double norms(double share) const;

 private:
  const Network& net_;
  Subcube cube_;
  Team team_;
  PerThread<double> values_;
  PerThread<unsigned char> tags_;
  double* unit_totals_;
};

}  // namespace gradvar::parity
