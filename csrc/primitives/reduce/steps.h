// Reductions of arrays, on the call's device.
#pragma once

#include "primitives/reduce/params.h"
#include "runtime/call.h"

namespace gradvar::reduce {

// A conditional fold keeps no groups.
void fold(Call& call, const View& rows, i64 samples, State state, Groups groups,
          Condition condition = nullptr, Scale scale = {});

void row_norms(Call& call, const View& rows, i64 samples, double factor, double* norms,
               bool accumulate, Scale scale = {});

// Each row's inner product with the first row of a dense table. Contiguous rows may each name
// another.
void row_dots(Call& call, const View& rows, i64 samples, double factor, double* dots,
              bool accumulate, Scale table, const i64* table_rows = nullptr);

// totals[n] = the sum of the squares of row n, or of its entries.
struct Summed {
  View rows;
  i64 samples;
  double* totals;
  bool is_linear;
};

// On a GPU, arrays with contiguous rows share their launches.
void row_totals(Call& call, const std::vector<Summed>& arrays);

// Adds per-sample squared norms to their groups' energies.
void add_energies(Call& call, const double* norms, i64 samples, const Groups& groups);

// The arrays of a gradvar_moments, checked.
struct Accumulator {
  i64 parameters;
  State state;
  Groups groups;
};
Accumulator checked_accumulator(const gradvar_moments* moments);

}  // namespace gradvar::reduce
