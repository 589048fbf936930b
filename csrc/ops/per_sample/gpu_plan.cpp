// How the fused product is cut into launches, and which way to the norms is the quickest on a GPU.
#include "primitives/product/gpu_plan.h"

#include <algorithm>

#include "ops/per_sample/gpu_plan.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using product::FmaShared, product::TensorShared, product::kByteTime, product::kLaunchTime;

Lookups lookups_of(Call& call, const Gradients& gradients) {
  Lookups lookups{};
  for (const Term& term : gradients.terms) {
    if (term.kind != Kind::kLookup) continue;
    lookups.tokens[lookups.count++] = sorted_tokens(call, term, gradients.samples);
  }
  return lookups;
}

template <class T, int Side>
Kernel kernel(const std::string& stem, const product::Reading& reading) {
  return {PerSampleJob::kSource, stem + product::suffix_of<T>(reading), product::kThreads,
          reading.operand == product::Operand::kNone
              ? sizeof(FusedShared<FmaShared<T, Side>, T, Side>)
              : sizeof(FusedShared<TensorShared<Side>, float, Side>)};
}

// Norms and a sum need nothing from one sample to the next, so these have full-sized tiles, and
// share the samples out as well.
template <class T>
void norms_and_sum(Call& call, const Gradients& gradients, const Outputs& outputs, bool has_sum,
                   Doubts doubts) {
  const Call::Scope scope(call);
  const i64 samples = gradients.samples, parameters = gradients.parameters();
  NormsParameters job{gradients.first_product().product(
      {samples, 1, nullptr, gradients.whole(), outputs.sum, outputs.adds_to_sum, nullptr})};
  job.tiling = tiling_of(job.product, product::kSide<T>, product::kSide<T>);
  job.reading = product::reading_of<T>(call, job.product);
  job.lookups = lookups_of(call, gradients);
  job.scale = gradients.scale;
  job.doubts = doubts;
  const i64 tiles = tile_count(job.product, job.tiling), enough = 32 * call.multiprocessors();
  GRADVAR_REQUIRE(tiles < 1LL << 30, "a parameter of %lld entries is too large for a GPU",
                  parameters);
  i64 parts = tiles, slabs = std::min(samples, ceil_div(enough, tiles));
  if (doubts.is_given) {  // most of these blocks return at once, so there are few
    parts = std::min(tiles, std::max(4LL, enough / samples));
    slabs = samples;
  } else if (has_sum) {
    const i64 room = chunk_bytes(call) / (parameters * sizeof(T));
    slabs = std::max(1LL, std::min({samples, ceil_div(enough / 8, tiles), room}));
  }
  job.tiles = static_cast<int>(tiles);
  job.parts = static_cast<int>(parts);
  job.samples = static_cast<int>(samples);
  job.slab_samples = static_cast<int>(ceil_div(samples, slabs));
  slabs = ceil_div(samples, job.slab_samples);
  job.part_norms = call.reserve<double>(parts * samples);
  const bool has_parts = has_sum && slabs > 1;
  T* sums = has_parts ? call.reserve<T>(slabs * parameters) : nullptr;
  if (has_parts) job.product.target.data = sums, job.product.target.accumulate = false;

  Kernel chosen = kernel<T, product::kSide<T>>("per_sample_norms", job.reading);
  if (job.lookups.count && chosen.name == "per_sample_norms_f32") chosen.name += "_tied";
  call.launch(chosen, parts * slabs, job);
  if (has_parts)
    product::sum_rows(call, sums, slabs, parameters, 1, outputs.sum, outputs.adds_to_sum);
  const double factor = job.product.factor * job.product.factor;
  reduce_each(
      call,
      JoinTiles{{}, job.part_norms, samples, factor, outputs.norms, outputs.adds_to_norms, doubts},
      samples, parts);
}

// Blocks cannot take turns at the buckets, so the groups' sums pass through a buffer.
template <class T>
void all_statistics(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope lookups_scope(call);
  const Lookups lookups = lookups_of(call, gradients);
  const i64 groups = outputs.groups.sums ? std::min<i64>(reduce::kGroups, gradients.samples) : 0;
  const i64 rows =
      groups ? Chunk(call, gradients.slice(0, groups), groups, sizeof(T)).rows : gradients.rows;
  for_bands(gradients, rows, [&](product::Band band) {
    const Call::Scope scope(call);
    const i64 width = band.rows * band.columns;
    Fused job = fused_job(gradients, band, outputs);
    job.tiling = tiling_of(job.product, kFusedSide, kFusedSide);
    const i64 tiles = tile_count(job.product, job.tiling);
    job.tile_norms = call.reserve<double>(tiles * gradients.samples);
    T* group_sums = groups ? call.reserve<T>(groups * width) : nullptr;
    int* redo = sizeof(T) == 4 ? call.reserve<int>(tiles) : nullptr;
    const auto launch = [&](auto type) {
      using In = decltype(type);
      const product::Reading reading = product::reading_of<In>(call, job.product);
      call.launch(kernel<In, kFusedSide>("per_sample_fused", reading), tiles,
                  FusedParameters{job, reading, lookups, group_sums, redo});
    };
    if (sizeof(T) == 4) launch(float{});
    launch(double{});
    join_tiles(call, job, tiles, outputs.norms, outputs.adds_to_norms || band.first_row > 0);
    if (!groups) return;
    reduce::Groups own = outputs.from_band(band, gradients.is_double).groups;
    own.energies = nullptr;  // these rows are not samples
    reduce::fold(call, dense_rows(group_sums, width), groups,
                 {0, call.reserve<double>(width), nullptr}, own);
  });
}

// The time of each way, as product::time_of counts it.
template <class T>
NormsWay quickest_way(const Call& call, const Gradients& gradients, bool sums_anyway) {
  const i64 samples = gradients.samples, multiprocessors = call.multiprocessors();
  const double byte = kByteTime * samples / multiprocessors;  // of each sample
  const auto time_of = [&](const product::Product& job) { return product::time_of<T>(call, job); };
  const bool is_fusable = suits_fusing(call, gradients, false);
  double forming = kLaunchTime + (is_fusable ? 0 : 2 * sizeof(T) * gradients.parameters() * byte);
  double grams = 2 * kLaunchTime;
  for (size_t i = 0; i < gradients.terms.size() && grams < 1e30; ++i) {
    const Term& a = gradients.terms[i];
    if (a.kind == Kind::kElementwise || a.group_rows != gradients.rows) return NormsWay::kForming;
    if (a.kind == Kind::kProduct) {
      product::Target target{samples, samples, nullptr, gradients.whole(), nullptr, false, nullptr};
      forming += time_of(a.product(target));
      target.outputs = 1;
      if (sums_anyway) forming -= time_of(a.product(target));
    }
    if (is_ragged(a.pieces)) grams = infinity();
    for (size_t j = 0; j <= i; ++j) {
      const Term& b = gradients.terms[j];
      const bool are_products = a.kind == Kind::kProduct && b.kind == Kind::kProduct;
      grams +=
          (are_products ? time_of(gram_job<T>(call, a, a.left, b.left, samples)) : kLaunchTime) +
          time_of(gram_job<T>(call, a, a.right, b.right, samples)) + 2 * kLaunchTime +
          4.0 * sizeof(T) * a.positions() * b.positions() * byte;
    }
  }
  // Pairs are in float64, so they are worth their further launches where they cost no more.
  constexpr double kPairedFeature = 12;
  const Term* term = gradients.only(Kind::kProduct);
  if (term && !term->right.windowed) {
    const double depth = term->mean_depth();
    const double pairs = kPairedFeature * depth * (depth + 1) *
                         (gradients.rows + gradients.columns + 160) * samples / multiprocessors;
    // Ragged samples are often three times as long as their mean.
    const bool fits = depth * (is_ragged(term->pieces) ? 3 : 1) <= kMostPaired;
    if (fits && pairs + 2 * kLaunchTime < std::min(forming, grams)) return NormsWay::kPairs;
  }
  return grams < forming ? NormsWay::kGrams : NormsWay::kForming;
}

}  // namespace

NormsWay quickest_on_gpu(const Call& call, const Gradients& gradients, bool sums_anyway) {
  return (gradients.is_double ? quickest_way<double> : quickest_way<float>)(call, gradients,
                                                                            sums_anyway);
}

void fuse_on_gpu(Call& call, const Gradients& gradients, const Outputs& outputs) {
  if (outputs.state.mean) {
    (gradients.is_double ? all_statistics<double> : all_statistics<float>)(call, gradients,
                                                                           outputs);
  } else {
    (gradients.is_double ? norms_and_sum<double> : norms_and_sum<float>)(call, gradients, outputs,
                                                                         outputs.sum, {});
  }
}

void redo_norms_on_gpu(Call& call, const Gradients& gradients, Doubts doubts, double* norms,
                       bool accumulate) {
  for_slices(gradients, samples_per_fusing(call, gradients, false),
             [&](const Gradients& slice, i64 first) {
               norms_and_sum<double>(
                   call, slice, {advanced(norms, first), {}, {}, nullptr, accumulate}, false,
                   {true, advanced(doubts.norms, first), advanced(doubts.scales, first)});
             });
}

}  // namespace gradvar::per_sample
