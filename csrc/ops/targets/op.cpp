// The exported variance over a class of targets: check the arguments, then pick the algorithms.
#include <algorithm>

#include "ops/per_sample/steps.h"
#include "ops/targets/cpu.h"
#include "ops/targets/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::targets {
namespace {

static_assert(sizeof(Estimate) == sizeof(gradvar_estimate));

// With one sample per target, as the reductions of arrays take it.
View checked_slopes(const Call& call, const gradvar_tensor* pointer, i64 samples) {
  const gradvar_tensor& slopes = *checked_pointer(pointer, "slopes");
  per_sample::check_samples(call, slopes, "slopes", 1);
  GRADVAR_REQUIRE(slopes.ndim == 2 && slopes.shape[0] >= 1 && slopes.shape[1] == samples,
                  "slopes must have shape (targets, %lld), with at least one target", samples);
  return {static_cast<const char*>(slopes.data),
          Dtype(slopes.dtype),
          false,
          slopes.strides[0],
          one_axis(1, 0),
          one_axis(samples, slopes.strides[1]),
          {},
          {},
          0};
}

// The parameters that cost less by pairs. Costs are in multiply-adds of a product, and the
// constants are what the other steps cost in those.
std::vector<const Gradients*> cheaper_by_pairs(const std::vector<Gradients>& parameters,
                                               double targets) {
  constexpr double kGramEntry = 40, kFormedEntry = 16, kStrip = 256, kBlock = 128;
  const double samples = static_cast<double>(parameters[0].samples), pairs = samples * samples / 2;
  double saving = -pairs * (targets + kGramEntry);  // <c_n, c_m> serves all of them
  std::vector<const Gradients*> chosen;
  for (const Gradients& gradients : parameters) {
    const double size = static_cast<double>(gradients.parameters());
    double forming = 0;  // for each sample
    for (const per_sample::Term& term : gradients.terms) {
      const bool scatters = term.kind == per_sample::Kind::kLookup;
      if (!is_in_place(gradients)) forming += size * (kFormedEntry + !scatters * term.mean_depth());
    }
    const double depth =
        gradients.rank_one() ? gradients.rows + gradients.columns : size + forming / kStrip;
    const double by_pairs = pairs * (depth + kGramEntry);
    const double by_sums = (samples + kGroups * kGroups) * (targets + kFormedEntry) * size +
                           samples * forming * (1 + targets / kBlock);
    if (by_pairs >= by_sums) continue;
    chosen.push_back(&gradients);
    saving += by_sums - by_pairs;
  }
  if (saving <= 0) chosen.clear();
  return chosen;
}

double* zeros(Call& call, i64 count) {
  double* data = call.reserve<double>(count);
  product::clear(call, data, count * sizeof(double));
  return data;
}

// Also stores each point's |c_n|^2 in `norms`.
template <class T>
Rows centred(Call& call, const View& slopes, i64 targets, double* norms) {
  const i64 samples = slopes.features.length;
  T* values = call.reserve<T>(checked_product(samples, targets, "slopes"));
  const Call::Scope scope(call);
  double* means = call.reserve<double>(samples);
  reduce::fold(call, slopes, targets, {0, means, norms}, {});
  View turned = transposed(slopes);
  turned.features = one_axis(targets, slopes.sample_stride);
  const Centre job{{}, turned, means, {values, kDtype<T>}};
  // A CPU's task spans enough points to read whole cache lines, however many the targets are.
  call.on_gpu()
      ? for_each(call, job, samples * targets)
      : for_rows(call, job, samples, std::min(targets, 512LL), GRADVAR_DISPATCH(centre_rows<T>));
  return {dense_rows(values, targets), samples};
}

template <class T>
void estimate(Call& call, const std::vector<Gradients>& parameters, const View& slopes, i64 targets,
              Estimate* result) {
  const i64 samples = parameters[0].samples, groups = std::min(samples, kGroups);
  double *slope_norms = call.reserve<double>(samples), *formed = zeros(call, samples);
  double *summed_norms = zeros(call, samples), *paired_norms = zeros(call, samples);
  Diagonal* diagonal = call.reserve<Diagonal>(1);
  const Tally tally{centred<T>(call, slopes, targets, slope_norms), groups,
                    zeros(call, groups * groups)};

  const auto paired = cheaper_by_pairs(parameters, static_cast<double>(targets));
  if (!paired.empty()) add_by_pairs<T>(call, paired, tally, formed);
  for (const Gradients& gradients : parameters) {
    if (std::binary_search(paired.begin(), paired.end(), &gradients)) {
      add_norms<T>(call, gradients, paired_norms);
    } else {
      add_by_sums<T>(call, gradients, tally, summed_norms);
    }
  }
  reduce_each(call, SumDiagonal{{}, slope_norms, summed_norms, paired_norms, formed, diagonal}, 1,
              samples);
  for_each(call,
           Conclude{{}, tally.products, diagonal, samples, targets, groups, kDtype<T>, result}, 1);
}

}  // namespace
}  // namespace gradvar::targets

using namespace gradvar;
using namespace gradvar::targets;

gradvar_status gradvar_target_variance(const gradvar_term* terms, const int32_t* term_counts,
                                       int32_t parameters, const gradvar_tensor* slopes,
                                       int32_t dtype, gradvar_estimate* result,
                                       const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const auto all = per_sample::checked_parameters(call, terms, term_counts, parameters);
    for (const Gradients& gradients : all) {
      GRADVAR_REQUIRE(!gradients.scale.data,
                      "gradvar_target_variance takes no scale; leave it NULL");
    }
    GRADVAR_REQUIRE(all[0].samples >= 2, "the terms have %lld samples; at least 2 are needed",
                    all[0].samples);
    const View view = checked_slopes(call, slopes, all[0].samples);
    (per_sample::is_double_dtype(dtype)
         ? estimate<double>
         : estimate<float>)(call, all, view, slopes->shape[0],
                            reinterpret_cast<Estimate*>(checked_pointer(result, "result")));
  });
}
