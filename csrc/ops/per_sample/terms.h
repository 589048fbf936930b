// A parameter's per-sample gradients, as the checked sum of its uses.
#pragma once

#include <vector>

#include "ops/per_sample/params.h"
#include "runtime/call.h"

namespace gradvar::per_sample {

enum class Kind { kProduct, kElementwise, kLookup };

// The fields mean what they do in product::Product and product::Elementwise. A lookup has its
// indices on the left and its rows on the right, so that every matrix term is left^T right.
struct Term {
  Kind kind;
  View left, right;
  double factor;
  i64 rows, columns, group_rows, skipped_row;
  product::Pieces pieces = {};
  bool allows_tf32 = false;

  i64 positions() const { return left.positions.length; }  // of one piece
  double mean_depth() const { return pieces.per_sample * positions(); }
  product::Lookup lookup() const { return {left, right, factor, rows, skipped_row, pieces}; }
  product::Product product(const product::Target& target) const {
    return {left, right, factor, group_rows, target, false, pieces, allows_tf32};
  }
};

struct Gradients {
  std::vector<Term> terms;
  i64 samples;
  i64 rows, columns;  // one column unless a term is a matrix
  bool is_double;     // whether any factor is float64
  Scale scale = {};

  i64 parameters() const { return rows * columns; }
  product::Band whole() const { return {0, rows, columns}; }
  Gradients slice(i64 first, i64 count) const;
  Scale scale_of(product::Band band) const {
    return from_parameter(scale, band.first_row * band.columns);
  }

  // The only term, if it is of this kind.
  const Term* only(Kind kind) const {
    return terms.size() == 1 && terms[0].kind == kind ? &terms[0] : nullptr;
  }
  // Only products are cheaper in float32; the other kernels sum in float64 anyway.
  bool has_product() const;
  const Term& first_product() const;
  // Gradients that lie in memory already, but for their factor and scale.
  const Term* stored() const;
  // One outer product per sample: a dense layer without a sequence axis.
  const Term* rank_one() const;
};

// A tensor with samples on its first axis, of which there may be none.
void check_samples(const Call& call, const gradvar_tensor& tensor, const char* name, int least_axes,
                   bool integers = false);

// Its features are the axes whose bits are set, and its positions the others but the first.
View view_of(const gradvar_tensor& tensor, unsigned feature_axes);

// Refuses any but float32 and float64.
bool is_double_dtype(int32_t dtype);

// Also sorts the pieces of ragged terms, into workspace that stays reserved.
Gradients checked_gradients(Call& call, const gradvar_term* terms, int count);

// Of `count` parameters with the same samples; the first has term_counts[0] of the terms, and so
// on.
std::vector<Gradients> checked_parameters(Call& call, const gradvar_term* terms,
                                          const int32_t* term_counts, int count);

// Writes the sum of the terms to the target, which with a scale must not accumulate.
template <class T>
void form_into(Call& call, const Gradients& gradients, product::Target target);

// Gradients pass through a buffer of this many bytes, which stays in the last-level cache of a CPU.
inline i64 chunk_bytes(const Call& call) {
  return call.on_gpu() ? i64{call.multiprocessors()} << 19 : 8 << 20;
}

// How much is formed at a time: at least `least_samples` samples if there are that many, and as
// many whole rows as then about fill the buffer.
struct Chunk {
  Chunk(const Call& call, const Gradients& gradients, i64 least_samples, i64 item_bytes);
  i64 samples, rows;
};

template <class Body>
void for_bands(const Gradients& gradients, i64 rows, Body body) {
  for (i64 first = 0; first < gradients.rows; first += rows) {
    body(product::Band{first, lesser(rows, gradients.rows - first), gradients.columns});
  }
}

// body(slice, the index of its first sample)
template <class Body>
void for_slices(const Gradients& gradients, i64 samples, Body body) {
  for (i64 first = 0; first < gradients.samples; first += samples) {
    body(gradients.slice(first, lesser(samples, gradients.samples - first)), first);
  }
}

// A band of some samples' gradients, with a dense row for each sample.
struct Formed {
  View view;
  i64 first_entry, first_sample, samples;
};

// body(formed), for all the gradients, which pass through one buffer of a Chunk's size.
template <class T, class Body>
void for_formed(Call& call, const Gradients& gradients, i64 least_samples, Body body) {
  const Call::Scope scope(call);
  const Chunk chunk(call, gradients, least_samples, sizeof(T));
  T* buffer = call.reserve<T>(chunk.samples * chunk.rows * gradients.columns);
  for_slices(gradients, chunk.samples, [&](const Gradients& slice, i64 first) {
    for_bands(gradients, chunk.rows, [&](product::Band band) {
      const i64 samples = slice.samples;
      form_into<T>(call, slice, {samples, samples, nullptr, band, buffer, false, nullptr});
      body(Formed{dense_rows(buffer, band.rows * band.columns), band.first_row * band.columns,
                  first, samples});
    });
  });
}

// Pointers into the workspace are null while it is being sized.
template <class T>
T* advanced(T* pointer, i64 count) {
  return pointer ? pointer + count : nullptr;
}

}  // namespace gradvar::per_sample
