// The steps that a scale adds.
#include "cpu/read.h"
#include "ops/per_sample/cpu.h"

namespace gradvar::GRADVAR_ISA {

using namespace per_sample;

template <class T>
void apply_scale(const ApplyScale& job, i64 first, i64 end) {
  if (!holds(job.condition)) return;
  for (i64 count; first < end; first += count) {
    const Scale scale = from_parameter(job.scale, first % job.width);
    count = lesser(end - first, job.width - first % job.width);
    T* values = static_cast<T*>(job.data) + first;
    const auto times = [&](const auto* factors) {
      for (i64 i = 0; i < count; ++i) values[i] = static_cast<T>(values[i] * factors[i]);
    };
    scale.dtype == Dtype::kFloat64 ? times(static_cast<const double*>(scale.data))
                                   : times(static_cast<const float*>(scale.data));
  }
}

template <class T>
void weigh_squares(const WeighSquares& job, i64 first, i64 end) {
  constexpr i64 kRun = 512;
  for (i64 sample = first; sample < end; ++sample) {
    const T* sums = static_cast<const T*>(job.sums) + sample * job.band.rows;
    Vector<double> total{};
    for (i64 row = 0; row < job.band.rows; row += kRun) {
      alignas(64) double values[kRun + kLanes<double>];
      const i64 count = lesser(kRun, job.band.rows - row);
      read_features(job.left, sample, 0, {job.band.first_row + row, count}, values);
      for (i64 i = 0; i < count; ++i) values[i] *= values[i] * sums[row + i];
      store(values + count, Vector<double>{});
      for (i64 i = 0; i < count; i += kLanes<double>) total += load(values + i);
    }
    finish(job, sample, {{sum(total)}});
  }
}

template void apply_scale<float>(const ApplyScale&, i64, i64);
template void apply_scale<double>(const ApplyScale&, i64, i64);
template void weigh_squares<float>(const WeighSquares&, i64, i64);
template void weigh_squares<double>(const WeighSquares&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
