// Squared norms of an array's rows, or their inner products with a vector, in float64.
#include "cpu/read.h"
#include "primitives/reduce/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace reduce;

template <bool IsLinear, class Value>
GRADVAR_INLINE Value summand(Value value) {
  return IsLinear ? value : value * value;
}

// `Factor` is the type of the scale's entries, or void if there is none.
template <class In, class Factor, bool IsLinear>
GRADVAR_INLINE double sum_of_run(const char* from, Scale scale, i64 count) {
  constexpr int kWidth = kLanes<double>, kChains = 8;
  const auto vector_at = [&](i64 at) {
    Vector<double> values = load_converted<double, In>(from + at * sizeof(In));
    if constexpr (!__is_same(Factor, void)) {
      values *= load_converted<double, Factor>(static_cast<const char*>(scale.data) +
                                               at * sizeof(Factor));
    }
    return values;
  };
  Vector<double> sums[kChains] = {};
  i64 i = 0;
  for (; i + kChains * kWidth <= count; i += kChains * kWidth) {
    GRADVAR_UNROLL for (int k = 0; k < kChains; ++k) {
      const Vector<double> values = vector_at(i + k * kWidth);
      sums[k] += summand<IsLinear>(values);
    }
  }
  if (i) {
    GRADVAR_UNROLL for (int k = 1; k < kChains; ++k) sums[0] += sums[k];
  }
  for (; i + kWidth <= count; i += kWidth) {
    const Vector<double> values = vector_at(i);
    sums[0] += summand<IsLinear>(values);
  }
  double total = sum(sums[0]);
  for (; i < count; ++i) {
    const double value = scale_at(scale, i) * value_of(raw_at<In>(from + i * sizeof(In)));
    total += summand<IsLinear>(value);
  }
  return total;
}

template <class In, class Factor, bool IsLinear>
void norms_of(const RowNorms& job, i64 segment, Range rows, double* staging) {
  const View& view = job.rows;
  const i64 begin = segment * job.segment_length;
  const i64 end = lesser(view.features.length, begin + job.segment_length);
  constexpr i64 kRun = 1024;

  if (is_contiguous(view, view.features)) {
    for (i64 row = rows.first; row < rows.first + rows.count; ++row) {
      const char* from = view.data + (row * view.sample_stride + begin * i64{sizeof(In)});
      const Scale scale = __is_same(Factor, void) ? Scale{} : scale_of(job, row, begin);
      put_segment(job, row, segment, sum_of_run<In, Factor, IsLinear>(from, scale, end - begin));
    }
  } else if (runs_along_features(samples_as_positions(view, rows.count))) {
    for (i64 row = rows.first; row < rows.first + rows.count; ++row) {
      double total = 0;
      for (i64 first = begin; first < end; first += kRun) {
        const i64 count = lesser(kRun, end - first);
        read_run<In>(view, view.features, {row * view.sample_stride, {}}, first, count, staging);
        total += sum_of_run<double, Factor, IsLinear>(reinterpret_cast<const char*>(staging),
                                                      from_parameter(job.scale, first), count);
      }
      put_segment(job, row, segment, total);
    }
  } else {  // rows are nearer to each other than their own elements are, so lanes run across rows
    for (i64 first = rows.first; first < rows.first + rows.count; first += kRun) {
      const i64 count = lesser(kRun, rows.first + rows.count - first);
      double totals[kRun];
      clear(totals, count);
      for (i64 feature = begin; feature < end; ++feature) {
        convert<In>(address_of(view, first, 0, feature), view.sample_stride, count, staging);
        const double scale = scale_at(job.scale, feature);
        for (i64 i = 0; i < count; ++i) totals[i] += summand<IsLinear>(scale * staging[i]);
      }
      for (i64 i = 0; i < count; ++i) put_segment(job, first + i, segment, totals[i]);
    }
  }
}

}  // namespace

void norms_of_rows(const RowNorms& job, i64 segment, i64 first, i64 count, double* staging) {
  with_storage(job.rows.dtype, [&](auto storage) {
    using In = decltype(storage);
    const bool is_wide = job.scale.dtype == Dtype::kFloat64;
    const auto scaled = is_wide ? norms_of<In, double, false> : norms_of<In, float, false>;
    const auto linear = !job.scale.data ? norms_of<In, void, true>
                        : is_wide       ? norms_of<In, double, true>
                                        : norms_of<In, float, true>;
    const auto chosen = job.is_linear    ? linear
                        : job.scale.data ? scaled
                                         : norms_of<In, void, false>;
    chosen(job, segment, {first, count}, staging);
  });
}

}  // namespace gradvar::GRADVAR_ISA
