#pragma once

#include "ops/inner/matrices.h"

namespace gradvar::inner {

// Finds out, on the device, whether float32 products may have left their range. For float64 it does
// nothing.
class Doubt {
 public:
  Doubt(Call& call, Dtype dtype);

  // A factor that, with its term's multiplier, is applied to what is already a product.
  void watch(const Rows& factor, double multiplier) const;

  // Turns all the results into NaN if there is any doubt.
  void conclude(double* results, i64 rows, i64 columns, bool is_symmetric) const;

 private:
  Call& call_;
  int* flag_;
  bool is_needed_;
};

}  // namespace gradvar::inner
