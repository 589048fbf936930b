// The exported function for a normalisation's gradients, and its checks.
#include <algorithm>

#include "cuda/alignment.h"
#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

View checked_statistic(const Call& call, const gradvar_tensor& tensor, const char* name,
                       const gradvar_term& term) {
  check_samples(call, tensor, name, 1);
  bool agrees = tensor.ndim == term.inputs.ndim;
  for (int axis = 0; agrees && axis < tensor.ndim; ++axis) {
    agrees = tensor.shape[axis] == (term.parameter_axes >> axis & 1 ? 1 : term.inputs.shape[axis]);
  }
  GRADVAR_REQUIRE(agrees, "%s must have the shape of term->inputs, with 1 on the parameter's axes",
                  name);
  return view_of(tensor, term.parameter_axes);
}

void run_on_device(Call& call, const Normalization& job, i64 samples, double depth) {
  const i64 width = job.inputs.features.length;
  if (!call.on_gpu()) {
    const i64 entries = std::min(width, product::kRunWidth) * (static_cast<i64>(depth) + 1);
    return for_rows(call, job, samples * ceil_div(width, product::kRunWidth), entries,
                    GRADVAR_DISPATCH(normalization_runs));
  }
  const auto suits_runs = [](const View& view) {
    return has_runs(view, view.features, view.positions, kNormalizationRun);
  };
  const bool in_runs = suits_runs(job.inputs) && suits_runs(job.grad_outputs);
  call.launch({PerSampleJob::kSource,
               in_runs ? "per_sample_normalization_runs" : "per_sample_normalization",
               kNormalizationThreads, sizeof(NormalizationShared)},
              samples * ceil_div(width, kNormalizationColumns), job);
}

}  // namespace
}  // namespace gradvar::per_sample

using namespace gradvar;
using namespace gradvar::per_sample;

gradvar_status gradvar_normalization_gradients(const gradvar_term* term, const gradvar_tensor* mean,
                                               const gradvar_tensor* inverse_deviation,
                                               int32_t dtype, void* weight, void* bias,
                                               const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, checked_pointer(term, "term"), 1);
    GRADVAR_REQUIRE(term->kind == GRADVAR_SCALE && !term->scale,
                    "term must be of kind GRADVAR_SCALE, and have no scale; use "
                    "gradvar_materialize for others");
    const int item = is_double_dtype(dtype) ? 8 : 4;
    const Term& own = all.terms[0];
    const Normalization job{
        own.left,
        own.right,
        mean ? checked_statistic(call, *mean, "mean", *term) : View{},
        checked_statistic(call, *checked_pointer(inverse_deviation, "inverse_deviation"),
                          "inverse_deviation", *term),
        own.pieces,
        own.factor,
        weight,
        bias,
        Dtype(dtype)};
    if (all.samples == 0) return;
    checked_pointer(weight, "weight", item);
    if (bias) checked_pointer(bias, "bias", item);
    run_on_device(call, job, all.samples, own.mean_depth());
  });
}
