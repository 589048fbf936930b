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

// sums += weight * the sum over `Rows` positions of left * right, for adjacent features of one
// dtype.
template <class In, bool HasRight, int Rows>
GRADVAR_INLINE void add_positions(const Elementwise& job, i64 piece, i64 position, Range run,
                                  double weight, double* sums) {
  const char *left[Rows], *right[Rows] = {};
  GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
    left[r] = address_of(job.left, piece, position + r, run.first);
    if (HasRight) right[r] = address_of(job.right, piece, position + r, run.first);
  }
  const auto add = [&](i64 i, auto read) __attribute__((always_inline)) {
    decltype(read(left[0])) total{};
    GRADVAR_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto value = read(left[r] + i * sizeof(In));
      if constexpr (HasRight) {
        total += value * read(right[r] + i * sizeof(In));
      } else {
        total += value;
      }
    }
    store(sums + i, load_as<decltype(total)>(sums + i) + weight * total);
  };
  i64 i = 0;
  for (; i + kLanes<double> <= run.count; i += kLanes<double>)
    add(i, [](const char* from) { return load_converted<double, In>(from); });
  for (; i < run.count; ++i)
    add(i, [](const char* from) -> double { return value_of(raw_at<In>(from)); });
}

template <class In, bool HasRight>
void add_piece(const Elementwise& job, i64 piece, Range run, double weight, double* sums) {
  constexpr int kAtOnce = 4;
  const i64 length = job.left.positions.length;
  i64 position = 0;
  for (; position + kAtOnce <= length; position += kAtOnce)
    add_positions<In, HasRight, kAtOnce>(job, piece, position, run, weight, sums);
  for (; position < length; ++position)
    add_positions<In, HasRight, 1>(job, piece, position, run, weight, sums);
}

// Whether the factors can be read in place, side by side along these axes.
GRADVAR_INLINE bool is_in_place(const Elementwise& job, Axes View::* axes) {
  return is_contiguous(job.left, job.left.*axes) &&
         (!job.right.data ||
          (job.right.dtype == job.left.dtype && is_contiguous(job.right, job.right.*axes)));
}

// The sum of adjacent elements, which is a convolution's bias.
template <class In>
GRADVAR_INLINE double sum_of_run(const char* from, i64 count) {
  constexpr int kWidth = kLanes<double>;
  Vector<double> even{}, odd{};
  i64 i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    even += load_converted<double, In>(from + i * sizeof(In));
    odd += load_converted<double, In>(from + (i + kWidth) * sizeof(In));
  }
  double total = sum(even + odd);
  for (; i < count; ++i) total += value_of(raw_at<In>(from + i * sizeof(In)));
  return total;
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
      const bool is_dense =
          job.left.dtype == Dtype::kFloat64 && is_contiguous(job.left, job.left.features);
      if (!is_dense) read_features(job.left, 0, 0, features, to);
      const char* from =
          is_dense ? address_of(job.left, 0, 0, features.first) : reinterpret_cast<char*>(to);
      for (i64 i = 0; i < count; ++i) to[i] = factor * raw_at<double>(from + 8 * i);
      return;
    }
  }
  alignas(64) double sums[kRunWidth], summands[kRunWidth + kSlack];
  clear(sums, count);
  for_pieces(job.pieces, target, output, [&](i64 piece, double weight) {
    if (runs_along_features(job.left) && is_in_place(job, &View::features)) {
      return with_storage(job.left.dtype, [&](auto storage) {
        using In = decltype(storage);
        (job.right.data ? add_piece<In, true> : add_piece<In, false>)(job, piece, features, weight,
                                                                      sums);
      });
    }
    if (!runs_along_features(job.left) && !job.right.data && is_in_place(job, &View::positions)) {
      return with_storage(job.left.dtype, [&](auto storage) {
        for (i64 i = 0; i < count; ++i) {
          const char* from = address_of(job.left, piece, 0, features.first + i);
          sums[i] += weight * sum_of_run<decltype(storage)>(from, length);
        }
      });
    }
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
