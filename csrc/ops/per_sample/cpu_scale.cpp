// The steps that a scale adds.
#include "cpu/product.h"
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

namespace {

// to[r * stride + c] = from[r][c]^2, with zeros up to whole vectors. Returns their sum in float64.
template <class T, class In>
double pack_squares(const In* from, i64 from_stride, i64 rows, i64 columns, T* to, i64 stride) {
  Vector<double> totals[2] = {};
  for (i64 r = 0; r < rows; ++r, from += from_stride, to += stride) {
    for (i64 c = 0; c < columns; c += kLanes<T>) {
      In edge[kLanes<T>];
      const char* own = reinterpret_cast<const char*>(from + c);
      if (columns - c < kLanes<T>) {
        for (i64 i = 0; i < kLanes<T>; ++i) edge[i] = c + i < columns ? from[c + i] : 0;
        own = reinterpret_cast<const char*>(edge);
      }
      prefetch<2>(from + c, 8 * from_stride * sizeof(In));
      const Vector<T> values = load_converted<T, In>(own);
      store(to + c, values * values);
      GRADVAR_UNROLL for (int half = 0; half < int{8 / sizeof(T)}; ++half) {
        const auto wide = load_converted<double, In>(own + half * kLanes<double> * sizeof(In));
        totals[half] += wide * wide;
      }
    }
  }
  return sum(totals[0] + totals[1]);
}

// Meanwhile this asks for the same features of the sample that is a strip further on.
template <class T>
GRADVAR_INLINE void read_squares(const View& view, i64 sample, Range features, T* to) {
  i64 done = 0;
  with_storage(view.dtype, [&](auto storage) {
    using In = decltype(storage);
    if (!is_contiguous(view, view.features)) return;
    const char* from = address_of(view, sample, 0, features.first);
    for (; done + kLanes<T> <= features.count; done += kLanes<T>, from += kLanes<T> * sizeof(In)) {
      prefetch<2>(from, kProductRows * view.sample_stride);
      const Vector<T> values = load_converted<T, In>(from);
      store(to + done, values * values);
    }
  });
  if (done == features.count) return;
  read_features(view, sample, 0, {features.first + done, features.count - done}, to + done);
  for (; done < features.count; ++done) to[done] *= to[done];
}

// totals[r] gains the sum over c of right[r][c] (the sum over k of left[r][k] squares[k][c]).
template <class T, int Vectors = kProductVectors>
__attribute__((noinline)) void weigh_strip(const T (&left)[kProductRows][kScaleRows],
                                           const T* squares, i64 depth, const double* right,
                                           i64 columns, Vector<double> (&totals)[kProductRows]) {
  for (; columns > (Vectors - 1) * kLanes<T>; columns -= Vectors * kLanes<T>) {
    Vector<T> sums[kProductRows][Vectors] = {};
    _Pragma("GCC unroll 4") for (i64 k = 0; k < depth; ++k)
        multiply_step<T>(sums, [&](int r) { return left[r][k]; }, squares + k * kScaleStride);
    for_tile<Vectors>([&](int r, int v) {
      const double* own = right + r * kScaleStride + v * kLanes<T>;
      if constexpr (sizeof(T) == 8) {
        totals[r] += load(own) * sums[r][v];
      } else {
        const Widened wide = widen_halves(sums[r][v]);
        totals[r] += load(own) * wide.low;
        totals[r] += load(own + kLanes<double>) * wide.high;
      }
    });
    squares += Vectors * kLanes<T>, right += Vectors * kLanes<T>;
  }
  if constexpr (Vectors > 1) {
    if (columns > 0) weigh_strip<T, Vectors - 1>(left, squares, depth, right, columns, totals);
  }
}

}  // namespace

template <class T>
void weigh_tile(const ScaledOuter& job, i64 tile, i64 first, i64 end, T* squares) {
  const i64 width = job.right.features.length, across = ceil_div(width, kScaleColumns);
  const i64 row = tile / across * kScaleRows, column = tile % across * kScaleColumns;
  const Range rows{row, lesser(kScaleRows, job.left.features.length - row)};
  const Range columns{column, lesser(kScaleColumns, width - column)};
  const auto pack = [&](const auto* scale) {
    return pack_squares(scale + row * width + column, width, rows.count, columns.count, squares,
                        kScaleStride);
  };
  const double norm = job.scale.dtype == Dtype::kFloat64
                          ? pack(static_cast<const double*>(job.scale.data))
                          : pack(static_cast<const float*>(job.scale.data));
  if (first == 0) job.scale_norms[tile] = norm;
  for (; first < end; first += kProductRows) {
    alignas(64) T left[kProductRows][kScaleRows];
    alignas(64) double right[kProductRows][kScaleStride];
    for (int r = 0; r < kProductRows; ++r) {
      const i64 sample = lesser(first + r, end - 1);
      read_squares(job.left, sample, rows, left[r]);
      read_squares(job.right, sample, columns, right[r]);
      store(right[r] + columns.count, Vector<double>{});
      store(right[r] + columns.count + kLanes<double>, Vector<double>{});
    }
    Vector<double> totals[kProductRows] = {};
    weigh_strip<T>(left, squares, rows.count, right[0], columns.count, totals);
    for (i64 r = 0; r < lesser<i64>(kProductRows, end - first); ++r)
      job.tile_norms[tile * job.samples + first + r] = sum(totals[r]);
  }
}

template void apply_scale<float>(const ApplyScale&, i64, i64);
template void apply_scale<double>(const ApplyScale&, i64, i64);
template void weigh_tile(const ScaledOuter&, i64, i64, i64, float*);
template void weigh_tile(const ScaledOuter&, i64, i64, i64, double*);

}  // namespace gradvar::GRADVAR_ISA
