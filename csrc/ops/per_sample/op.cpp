// The exported operations on per-sample gradients.
#include <algorithm>

#include "core/internal.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"

namespace gradvar::per_sample {
namespace {

// `moments` and `norms` may be null.
Outputs checked_outputs(const Gradients& gradients, const gradvar_moments* moments, i64 offset,
                        double* norms) {
  if (norms) checked_pointer(norms, "norms");
  if (!moments) return {norms};
  auto [parameters, state, groups] = reduce::checked_accumulator(moments);
  GRADVAR_REQUIRE(
      offset >= 0 && offset <= parameters - gradients.parameters(),
      "offset %lld plus the terms' %lld parameters is outside moments->parameters, %lld", offset,
      gradients.parameters(), parameters);
  groups.parameter = offset;
  return {norms, {state.count, state.mean + offset, advanced(state.deviations, offset)}, groups};
}

// A small parameter has too few tiles to share out, so it is summed in parts first. That also keeps
// the float32 sums of very many samples short.
template <class T>
void weighted_sum(Call& call, const Gradients& gradients, const double* weights, void* sum) {
  const i64 parameters = gradients.parameters(), samples = gradients.samples;
  if (samples == 0) return product::clear(call, sum, parameters * sizeof(T));
  const i64 parts =
      std::min({samples, chunk_bytes(call) / 16 / (parameters * i64{sizeof(T)}), 256LL});
  if (parts <= 1) {
    return form_into<T>(call, gradients,
                        {samples, 1, weights, gradients.whole(), sum, false, nullptr});
  }
  T* partial = call.reserve<T>(parts * parameters);
  form_into<T>(call, gradients,
               {samples, parts, weights, gradients.whole(), partial, false, nullptr});
  product::sum_rows(call, partial, parts, parameters, 1, sum, false);
}

}  // namespace
}  // namespace gradvar::per_sample

using namespace gradvar;
using namespace gradvar::per_sample;

gradvar_status gradvar_materialize(const gradvar_term* terms, int32_t term_count, int32_t dtype,
                                   void* gradients, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, terms, term_count);
    const bool wide = is_double_dtype(dtype);
    if (all.samples == 0) return;
    checked_pointer(gradients, "gradients", wide ? 8 : 4);
    (wide ? form_into<double> : form_into<float>)(call, all,
                                                  {all.samples, all.samples, nullptr, all.whole(),
                                                   gradients, false, nullptr});
  });
}

gradvar_status gradvar_sum(const gradvar_term* terms, int32_t term_count, const double* weights,
                           int32_t dtype, void* sum, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, terms, term_count);
    const bool wide = is_double_dtype(dtype);
    if (weights) checked_pointer(weights, "weights");
    (wide ? weighted_sum<double> : weighted_sum<float>)(call, all, weights,
                                                        checked_pointer(sum, "sum", wide ? 8 : 4));
  });
}

gradvar_status gradvar_squared_norms(const gradvar_term* terms, int32_t term_count,
                                     int32_t accumulate, double* norms,
                                     const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, terms, term_count);
    if (all.samples) squared_norms(call, all, checked_pointer(norms, "norms"), accumulate);
  });
}

gradvar_status gradvar_moments_add(const gradvar_moments* moments, int64_t offset,
                                   const gradvar_term* terms, int32_t term_count,
                                   const void* batch_sum, double* norms,
                                   const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, terms, term_count);
    const Outputs outputs =
        checked_outputs(all, checked_pointer(moments, "moments"), offset, norms);
    if (batch_sum) checked_pointer(batch_sum, "batch_sum", all.is_double ? 8 : 4);
    if (all.samples) add_statistics(call, all, outputs, batch_sum);
  });
}

gradvar_status gradvar_internal_moments_add_held(const gradvar_moments* moments, int64_t offset,
                                                 int64_t place, const int64_t* rows,
                                                 int64_t row_count, const gradvar_term* terms,
                                                 int32_t term_count,
                                                 const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, terms, term_count);
    Outputs outputs = checked_outputs(all, moments, 0, nullptr);
    outputs.state.mean += place, outputs.state.deviations += place;
    outputs.groups.parameter = offset;
    outputs.held_rows = reinterpret_cast<const i64*>(rows), outputs.held_count = row_count;
    add_statistics(call, all, outputs);
  });
}

gradvar_status gradvar_fused_product(const gradvar_term* term, void* batch_sum, double* norms,
                                     const gradvar_moments* moments, int64_t offset,
                                     const gradvar_context* context) {
  return gradvar_internal_fused_product(term, 1, batch_sum, norms, 0, moments, offset, context);
}

gradvar_status gradvar_internal_fused_tiles(const gradvar_term* terms, int32_t term_count,
                                            int32_t has_sum, int32_t has_moments, int64_t* tiles,
                                            const gradvar_context* context) {
  return guarded([&] {
    Call call(context);  // which is never made ready, and so launches nothing
    *tiles = unjoined_tiles(call, checked_gradients(call, terms, term_count), has_sum, has_moments);
  });
}

gradvar_status gradvar_internal_fused_product(const gradvar_term* terms, int32_t term_count,
                                              void* batch_sum, double* norms, int64_t tiles,
                                              const gradvar_moments* moments, int64_t offset,
                                              const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const Gradients all = checked_gradients(call, checked_pointer(terms, "term"), term_count);
    GRADVAR_REQUIRE(term_count > 1 || all.only(Kind::kProduct),
                    "term->kind is %d; only GRADVAR_DENSE and GRADVAR_CONV are products, so use "
                    "gradvar_sum and gradvar_moments_add",
                    terms->kind);
    GRADVAR_REQUIRE(term_count == 1 || suits_fusing(call, all, moments),
                    "these terms are not one product with lookups, so use gradvar_sum");
    const int item = all.is_double ? 8 : 4;
    Outputs outputs = checked_outputs(all, moments, offset, norms);
    outputs.has_norms_by_tile = tiles > 0;
    outputs.sum = tiles ? batch_sum : checked_pointer(batch_sum, "batch_sum", item);
    if (all.samples == 0) return product::clear(call, batch_sum, all.parameters() * item);
    term_count == 1 && !tiles ? add_statistics(call, all, outputs) : fuse(call, all, outputs);
  });
}

gradvar_status gradvar_internal_row_totals(const gradvar_row_totals* arrays, int64_t count,
                                           const gradvar_context* context) {
  return run(context, [&](Call& call) {
    std::vector<reduce::Summed> all;
    for (const gradvar_row_totals* array = arrays; array < arrays + count; ++array) {
      check_samples(call, array->rows, "an array", 1);
      if (array->rows.shape[0] == 0) continue;
      all.push_back({view_of(array->rows, ~0u), array->rows.shape[0],
                     checked_pointer(array->totals, "totals"), array->is_linear != 0});
    }
    reduce::row_totals(call, all);
  });
}
