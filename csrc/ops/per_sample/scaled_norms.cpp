// Norms of a dense layer without a sequence axis, whose gradients are multiplied by a scale.
#include <algorithm>
#include <numeric>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/gpu_plan.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

// A scaled outer product's norm takes one matrix product, of the squares of a factor and of the
// scale. These two also give the scale's own norm.
template <class T>
void weigh_on_gpu(Call& call, const Gradients& gradients, double* norms, double* scale_norm) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const i64 columns = gradients.columns, samples = gradients.samples;
  const i64 rows = std::clamp<i64>(chunk_bytes(call) / sizeof(T) / 8 / columns, 64, 1024);
  const auto scale_rows = [&](product::Band band, i64 width) {
    const Scale scale = gradients.scale_of(band);
    return scale.dtype == Dtype::kFloat64
               ? dense_rows(static_cast<const double*>(scale.data), width)
               : dense_rows(static_cast<const float*>(scale.data), width);
  };
  Extremes* unused = call.reserve<Extremes>(1);
  reduce::row_norms(call, scale_rows(gradients.whole(), gradients.parameters()), 1, 1, scale_norm,
                    false);
  const View inputs =
      samples_as_positions(squares_of<T>(call, term.right, samples, unused), samples);
  for_bands(gradients, rows, [&](product::Band band) {
    const Call::Scope band_scope(call);
    const View scales = squares_of<T>(call, scale_rows(band, columns), band.rows, unused);
    product::Product gram =
        gram_job<T>(call, term, inputs, samples_as_positions(scales, band.rows), 1);
    gram.planes = 1;
    const void* sums = gram.target.data = call.reserve<T>(samples * band.rows);
    product::run<T>(call, gram);
    reduce_each(
        call, WeighSquares{{}, term.left, sums, kDtype<T>, band, term.factor * term.factor, norms},
        samples, band.rows);
  });
}

i64 scale_tiles(const Gradients& gradients) {
  return ceil_div(gradients.rows, kScaleRows) * ceil_div(gradients.columns, kScaleColumns);
}

template <class T>
void weigh_on_cpu(Call& call, const Gradients& gradients, double* norms, double* scale_norm) {
  const Call::Scope scope(call);
  const Term& term = gradients.terms[0];
  const i64 tiles = scale_tiles(gradients), samples = gradients.samples;
  const ScaledOuter job{term.left,
                        term.right,
                        gradients.scale,
                        samples,
                        call.reserve<double>(tiles * samples),
                        call.reserve<double>(tiles)};
  // Each part of the samples squares the scale again.
  const i64 part =
      round_up(std::max(ceil_div(samples, ceil_div(product::kEnoughTasks, tiles)), 96LL), 6);
  const i64 tasks = tiles * ceil_div(samples, part);
  const Team team = call.team(tasks);
  const auto squares = call.reserve_per_thread<T>(team, kScaleRows * kScaleStride);
  if (!call.ready()) return;
  const auto weigh = GRADVAR_DISPATCH(weigh_tile<T>);
  parallel_for(team, tasks, [&](i64 task, const Worker& worker) {
    const i64 first = task / tiles * part;
    weigh(job, task % tiles, first, std::min(samples, first + part), own(squares, worker));
  });
  *scale_norm = std::accumulate(job.scale_norms, job.scale_norms + tiles, 0.0);
  reduce_each(call,
              JoinTiles{{}, job.tile_norms, samples, 1, term.factor * term.factor, norms, false},
              samples, tiles);
}

template <class T>
void norms_in(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  const Call::Scope scope(call);
  const i64 per_sample = call.on_gpu() ? gradients.columns * sizeof(T) : 8 * scale_tiles(gradients);
  const i64 samples =
      std::min(gradients.samples, std::clamp(chunk_bytes(call) / per_sample, 64LL, 1024LL));
  double *own = call.reserve<double>(samples), *wide = call.reserve<double>(samples),
         *narrow = call.reserve<double>(samples), *scale_norm = call.reserve<double>(1);
  for_slices(gradients, samples, [&](const Gradients& slice, i64 first) {
    const Term& term = slice.terms[0];
    (call.on_gpu() ? weigh_on_gpu<T> : weigh_on_cpu<T>)(call, slice, own, scale_norm);
    reduce::row_norms(call, call.on_gpu() ? term.left : term.right, slice.samples,
                      term.factor * term.factor, wide, false);
    reduce::row_norms(call, call.on_gpu() ? term.right : term.left, slice.samples, 1, narrow,
                      false);
    const double least = sizeof(T) == 4 ? 1e-32 : 1e-302;
    for_each(
        call,
        BoundUnderflow{
            {}, own, narrow, scale_norm, least, static_cast<double>(gradients.parameters()), wide},
        slice.samples);
    put_checked(call, slice, own, wide, advanced(norms, first), accumulate);
  });
}

}  // namespace

void scaled_rank_one_norms(Call& call, const Gradients& gradients, double* norms, bool accumulate) {
  (gradients.is_double ? norms_in<double> : norms_in<float>)(call, gradients, norms, accumulate);
}

}  // namespace gradvar::per_sample
