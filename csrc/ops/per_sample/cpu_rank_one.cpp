// Moments of a dense layer without a sequence axis, from sums and sums of squares.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace per_sample;

constexpr i64 kRun = 512;

// merge_from_factors for adjacent columns of one row, into means and deviations.
void moments_from_factors(const MergeRankOne& job, i64 row, Range columns, double* means,
                          double* deviations) {
  alignas(64) double shift[kRun], values[kRun];
  clear(means, columns.count);
  clear(deviations, columns.count);
  for (i64 n = 0; n < job.samples; ++n) {
    const double left = value_at(job.left, n, 0, row);
    double* products = n ? values : shift;
    read_features(job.right, n, 0, columns, products);
    for (i64 c = 0; c < columns.count; ++c) products[c] *= left;
    if (n == 0) continue;
    for (i64 c = 0; c < columns.count; ++c) {
      const double difference = values[c] - shift[c];
      means[c] += difference;
      deviations[c] += difference * difference;
    }
  }
  for (i64 c = 0; c < columns.count; ++c) {
    const double step = means[c] / static_cast<double>(job.samples),
                 left = deviations[c] - means[c] * step;
    means[c] = job.factor * (shift[c] + step);
    deviations[c] = job.factor * job.factor * (left < 0 ? 0 : left);
  }
}

template <class Sum, class T>
void merge_run(const MergeRankOne& job, i64 row, Range columns) {
  const i64 item = row * job.band.columns + columns.first, samples = job.samples;
  const Sum* sums = static_cast<const Sum*>(job.sums) + item;
  const T* raws = static_cast<const T*>(job.squares) + item;
  const double floor = trusted_floor(job), ratio = trusted_ratio(job), per_sample = 1.0 / samples;
  const double sums_factor = job.sums_factor, squares_factor = job.factor * job.factor;
  alignas(64) double means[kRun], deviations[kRun];
  i64 doubtful = 0;
  for (i64 c = 0; c < columns.count; ++c) {
    const double sum = sums_factor * sums[c], raw = raws[c], squares = squares_factor * raw;
    const double mean = sum * per_sample, left = squares - sum * mean;
    const bool trusted = (raw >= floor) & (raw < infinity()) & (squares <= ratio * left);
    means[c] = mean;
    deviations[c] = trusted ? left : -1;
    doubtful += !trusted;
  }
  // Redoing the whole run with vectors costs about as much as one entry in 12 without.
  if (12 * doubtful > columns.count) {
    moments_from_factors(job, job.band.first_row + row, columns, means, deviations);
    doubtful = 0;
  }
  const reduce::State state = job.state;
  if (!doubtful) {
    for (i64 c = 0; c < columns.count; ++c)
      merge(state, item + c, samples, means[c], deviations[c]);
    return;
  }
  for (i64 c = 0; c < columns.count; ++c) {
    if (deviations[c] < 0) {
      merge_from_factors(job, item + c);
    } else {
      merge(state, item + c, samples, means[c], deviations[c]);
    }
  }
}

}  // namespace

template <class T>
void square_samples(const SquareFactor& job, i64 first, i64 end) {
  const i64 width = job.factor.features.length;
  int tiny = 0, huge = 0;
  for (i64 sample = first; sample < end; ++sample) {
    T* to = static_cast<T*>(job.squares) + sample * width;
    read_features(job.factor, sample, 0, {0, width}, to);
    for (i64 i = 0; i < width; ++i) {
      const T size = magnitude(to[i]);
      tiny |= (size != 0) & (size < kTiny<T>);
      huge |= size > kHuge<T>;
      to[i] = size * size;
    }
  }
  if (tiny) raise_flag(&job.extremes->tiny);
  if (huge) raise_flag(&job.extremes->huge);
}

template <class T>
void merge_rank_one_rows(const MergeRankOne& job, i64 first, i64 end) {
  const auto merge_of =
      job.sums_dtype == Dtype::kFloat32 ? merge_run<float, T> : merge_run<double, T>;
  for (i64 row = first; row < end; ++row) {
    for (i64 column = 0; column < job.band.columns; column += kRun) {
      merge_of(job, row, {column, lesser(kRun, job.band.columns - column)});
    }
  }
}

template void square_samples<float>(const SquareFactor&, i64, i64);
template void square_samples<double>(const SquareFactor&, i64, i64);
template void merge_rank_one_rows<float>(const MergeRankOne&, i64, i64);
template void merge_rank_one_rows<double>(const MergeRankOne&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
