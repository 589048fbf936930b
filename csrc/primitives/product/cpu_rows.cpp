// Gradients that are sums of rows: arrays, biases, normalisation weights and embeddings.
#include "cpu/read.h"
#include "primitives/product/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace product;

// left * right along a run, followed by a vector of zeros.
GRADVAR_INLINE void read_summands(const View& left, const View& right, i64 sample, i64 position,
                                  Range run, double* to) {
  read_features(left, sample, position, run, to);
  store(to + run.count, Vector<double>{});
  if (!right.data) return;
  alignas(64) double factors[kRunWidth];
  read_features(right, sample, position, run, factors);
  for (i64 i = 0; i < run.count; ++i) to[i] *= factors[i];
}

}  // namespace

template <class T>
void elementwise_run(const Elementwise& job, i64 output, i64 first, i64 count) {
  const Target& target = job.target;
  const Range features{target.band.first_row * target.band.columns + first, count};
  const i64 length = job.left.positions.length;
  T* to = static_cast<T*>(target.data) + output * target.band.rows * target.band.columns + first;
  const double factor = job.factor;
  if constexpr (sizeof(T) == 8) {
    if (is_scaled_copy(job)) {
      read_features(job.left, 0, 0, features, to);
      for (i64 i = 0; factor != 1 && i < count; ++i) to[i] *= factor;
      return;
    }
  }
  alignas(64) double sums[kRunWidth], summands[kRunWidth + kSlack];
  clear(sums, count);
  for_pieces(job.pieces, target, output, [&](i64 piece, double weight) {
    if (runs_along_features(job.left)) {
      for (i64 position = 0; position < length; ++position) {
        read_summands(job.left, job.right, piece, position, features, summands);
        for (i64 i = 0; i < count; ++i) sums[i] += weight * summands[i];
      }
      return;
    }
    const View left = transposed(job.left), right = transposed(job.right);
    for (i64 i = 0; i < count; ++i) {
      Vector<double> total{};
      for (i64 position = 0; position < length; position += kRunWidth) {
        const Range run{position, lesser(kRunWidth, length - position)};
        read_summands(left, right, piece, features.first + i, run, summands);
        for (i64 k = 0; k < run.count; k += kLanes<double>) total += load(summands + k);
      }
      sums[i] += weight * sum(total);
    }
  });
  if (target.accumulate) {
    for (i64 i = 0; i < count; ++i) to[i] = static_cast<T>(to[i] + factor * sums[i]);
  } else {
    for (i64 i = 0; i < count; ++i) to[i] = static_cast<T>(factor * sums[i]);
  }
}

template <class T>
void scatter_part(const Scatter& job, i64 output, i64 part) {
  const Lookup& lookup = job.lookup;
  const Target& target = job.target;
  const Band& band = target.band;
  for_pieces(lookup.pieces, target, output, [&](i64 piece, double own_weight) {
    const double weight = lookup.factor * own_weight;
    for (i64 position = 0; position < lookup.rows.positions.length; ++position) {
      const i64 index = index_at(lookup.indices, piece, position), row = index - band.first_row;
      if (index == lookup.skipped_row || row < 0 || row >= band.rows ||
          (row & (job.parts - 1)) != part)
        continue;
      T* to = static_cast<T*>(target.data) + (output * band.rows + row) * band.columns;
      for (i64 first = 0; first < band.columns; first += kRunWidth) {
        alignas(64) double values[kRunWidth];
        const i64 count = lesser(kRunWidth, band.columns - first);
        read_features(lookup.rows, piece, position, {first, count}, values);
        for (i64 i = 0; i < count; ++i) to[first + i] += static_cast<T>(weight * values[i]);
      }
    }
  });
}

template void elementwise_run<float>(const Elementwise&, i64, i64, i64);
template void elementwise_run<double>(const Elementwise&, i64, i64, i64);
template void scatter_part<float>(const Scatter&, i64, i64);
template void scatter_part<double>(const Scatter&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
