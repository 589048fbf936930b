// The exported operations on a gradvar_moments as a whole.
#include <cmath>
#include <cstring>

#include "primitives/product/steps.h"
#include "primitives/reduce/snr_jobs.h"
#include "primitives/reduce/steps.h"
#include "runtime/each.h"

namespace gradvar::reduce {

static_assert(sizeof(Snr) == sizeof(gradvar_snr));
static_assert(GRADVAR_GROUP_DOUBLES(kBuckets + 1) == kGroups * (1 + kBuckets));

Accumulator checked_accumulator(const gradvar_moments* pointer) {
  const auto& moments = checked_struct(pointer, "moments");
  const i64 parameters = moments.parameters, count = moments.count;
  GRADVAR_REQUIRE(parameters >= 1, "moments->parameters is %lld; it must be at least 1",
                  parameters);
  checked_product(parameters, sizeof(double), "moments->mean");
  GRADVAR_REQUIRE(count >= 0 && count < 1LL << 53,
                  "moments->count is %lld; it must be from 0 to 2^53", count);
  GRADVAR_REQUIRE(
      moments.squared_deviations || moments.groups,
      "moments->squared_deviations and moments->groups are both NULL; give at least one");
  Accumulator checked{
      parameters, {count, checked_pointer(moments.mean, "moments->mean"), nullptr}, {}};
  if (moments.squared_deviations) {
    checked.state.deviations =
        checked_pointer(moments.squared_deviations, "moments->squared_deviations");
  }
  if (moments.groups) {
    checked_pointer(moments.groups, "moments->groups");
    checked.groups = {moments.groups, moments.groups + kGroups, lesser(parameters, kBuckets), 0,
                      count};
  }
  return checked;
}

namespace {

void require_two_samples(i64 count) {
  GRADVAR_REQUIRE(count >= 2, "an SNR needs at least 2 samples, and count is %lld", count);
}

double* group_gram(Call& call, const Groups& groups, i64 count) {
  CentreGroups centre{{},    groups.sums, groups.buckets,
                      count, {},          call.reserve<double>((kGroups + 1) * groups.buckets)};
  for (int k = 0; k < kGroups; ++k) centre.roots[k] = std::sqrt(group_size(count, k));
  double* gram = call.reserve<double>((kGroups + 1) * kGroups);
  for_each(call, centre, groups.buckets);
  reduce_each(call, GroupGram{{}, centre.centred, groups.buckets, gram}, GroupGram::kItems,
              groups.buckets);
  return gram;
}

void finish_snr(Call& call, const gradvar_moments* moments, gradvar_snr* result,
                double* heavy_tailed) {
  const auto [parameters, state, groups] = checked_accumulator(moments);
  require_two_samples(state.count);
  checked_pointer(result, "result");
  const i64 length = lesser(parameters, 8192LL), segments = ceil_div(parameters, length);
  double* partial = call.reserve<double>(2 * segments);
  reduce_each(call, SumState{{}, state, parameters, length, partial}, segments, length);
  const double* gram = groups.sums ? group_gram(call, groups, state.count) : nullptr;
  reduce_each(call,
              FinishSnr{{},
                        partial,
                        gram,
                        groups.energies,
                        state.count,
                        parameters,
                        state.deviations != nullptr,
                        reinterpret_cast<Snr*>(result),
                        heavy_tailed},
              1, segments);
}

}  // namespace
}  // namespace gradvar::reduce

using namespace gradvar;
using namespace gradvar::reduce;

gradvar_status gradvar_moments_reset(gradvar_moments* moments, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Accumulator checked = checked_accumulator(moments);
    if (!call.ready()) return;
    moments->count = 0;
    if (moments->groups) {
      product::clear(call, moments->groups,
                     GRADVAR_GROUP_DOUBLES(checked.parameters) * sizeof(double));
    }
  });
}

gradvar_status gradvar_moments_merge(const gradvar_moments* moments, const gradvar_moments* other,
                                     const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const auto [parameters, state, groups] = checked_accumulator(moments);
    const Accumulator added = checked_accumulator(checked_pointer(other, "other"));
    GRADVAR_REQUIRE(added.parameters == parameters && (added.groups.sums || !groups.sums) &&
                        (added.state.deviations || !state.deviations),
                    "other must have the %lld parameters of moments, and every array that it has",
                    parameters);
    GRADVAR_REQUIRE(added.state.mean != state.mean,
                    "other shares its arrays with moments; copy it");
    if (added.state.count == 0) return;
    for_each(call, MergeBatch{{}, state, added.state, 1}, parameters);
    if (groups.sums) {
      for_each(call, MergeGroups{{}, groups, added.groups}, kGroups * (groups.buckets + 1));
    }
  });
}

gradvar_status gradvar_moments_snr(const gradvar_moments* moments, gradvar_snr* result,
                                   const gradvar_context* context) {
  return run(context, [&](Call& call) { finish_snr(call, moments, result, nullptr); });
}

gradvar_status gradvar_moments_summary(const gradvar_moments* moments, gradvar_summary* result,
                                       const gradvar_context* context) {
  return run(context, [&](Call& call) {
    checked_pointer(result, "result");
    GRADVAR_REQUIRE(checked_accumulator(moments).groups.sums,
                    "moments->groups is NULL, so the tails are unknown; use gradvar_moments_snr");
    finish_snr(call, moments, &result->snr, &result->heavy_tailed);
  });
}

gradvar_status gradvar_snr_from_totals(int64_t count, double squared_mean,
                                       double squared_deviations, gradvar_snr* result) {
  return guarded([&] {
    require_two_samples(count);
    GRADVAR_REQUIRE(squared_mean >= 0 && squared_deviations >= 0,
                    "squared_mean is %g and squared_deviations %g; neither may be negative or NaN",
                    squared_mean, squared_deviations);
    const Snr snr = snr_from_totals(count, squared_mean, squared_deviations);
    std::memcpy(checked_pointer(result, "result"), &snr, sizeof snr);
  });
}
