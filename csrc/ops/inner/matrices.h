// Gradients as matrices with one row per sample, and the inner products of those rows.
#pragma once

#include "ops/inner/jobs.h"
#include "ops/per_sample/terms.h"

namespace gradvar::inner {

using per_sample::Gradients;

// The view has one position per sample and one axis of features, all multiplied by `factor`.
struct Rows {
  View view;
  i64 count;
  double factor = 1;

  i64 width() const { return view.features.length; }
  Rows slice(i64 first, i64 rows) const { return {from_sample(view, first), rows, factor}; }
  Rows columns(i64 first, i64 length) const;
};

// Whether `rows_of` reads the gradients where they are, without a buffer.
bool is_in_place(const Gradients& gradients);

// How many of a parameter's rows make a band of about `elements` elements; at least one.
i64 band_rows(const Gradients& gradients, i64 elements);

template <class T>
Rows rows_of(Call& call, const Gradients& gradients, product::Band band, T* buffer);

// Holds the inner products of up to `entries` pairs of rows.
template <class T>
class Gram {
 public:
  Gram(Call& call, i64 entries);

  // [row of a][row of b], without the factors. Passing one object twice saves half the work.
  Floats of(const Rows& a, const Rows& b) const;

 private:
  Call& call_;
  i64 capacity_;
  T* planes_;
};

// Runs a job with its CPU kernel.
template <class T>
void add_gram(Call& call, const AddGram& job, i64 rows);

}  // namespace gradvar::inner
