// How the fused product is cut into launches, and which way to the norms is the quickest on a GPU.
#include "primitives/product/gpu_plan.h"

#include <algorithm>
#include <cstring>

#include "ops/per_sample/gpu_plan.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using product::kByteTime, product::kLaunchTime;

template <class T, int Room>
void fill(Call& call, Listed<T, Room>& list, const std::vector<T>& entries) {
  list.count = static_cast<int>(entries.size());
  std::copy_n(entries.begin(), std::min(Room, list.count), list.first);
  const i64 words = std::max(list.count - Room, 0) * sizeof(T) / sizeof(unsigned);
  unsigned* others = call.reserve<unsigned>(words);
  list.others = reinterpret_cast<const T*>(others);
  for (i64 first = 0, count; first < words; first += count) {
    Upload job{{}, {}, advanced(others, first)};
    count = std::min<i64>(words - first, std::size(job.words));
    std::memcpy(job.words, reinterpret_cast<const char*>(&entries[Room]) + 4 * first, 4 * count);
    for_each(call, job, count);
  }
}

Lookups lookups_of(Call& call, const Gradients& gradients) {
  std::vector<Tokens> tokens;
  for (const Term& term : gradients.terms) {
    if (term.kind == Kind::kLookup) tokens.push_back(sorted_tokens(call, term, gradients.samples));
  }
  Lookups lookups{};
  fill(call, lookups, tokens);
  return lookups;
}

// For kernels that take one sample at a time.
template <class T>
product::Reading reading_by_sample(const Call& call, product::Product job) {
  job.target.outputs = job.target.samples;
  return product::reading_of<T>(call, job);
}

int tiles_of(const product::Product& job, const product::Tiling& tiling) {
  GRADVAR_REQUIRE(tile_count(job, tiling) < 1LL << 30,
                  "a parameter of %lld entries is too large for a GPU", width_of(job.target));
  return static_cast<int>(tile_count(job, tiling));
}

double* tile_norms_for(Call& call, const Outputs& outputs, i64 samples, i64 tiles) {
  return outputs.has_norms_by_tile ? outputs.norms : call.reserve<double>(samples * tiles);
}

void join_tiles(Call& call, const double* tile_norms, i64 samples, i64 tiles, double* norms,
                bool accumulate, Doubts doubts = {}) {
  reduce_each(call, JoinTiles{{}, tile_norms, 1, tiles, 1, norms, accumulate, doubts}, samples,
              tiles);
}

// Norms and a sum need nothing from one sample to the next, so these have full-sized tiles, and
// share the samples out as well.
template <class T>
void norms_and_sum(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  const i64 samples = gradients.samples, parameters = gradients.parameters();
  NormsParameters job{};
  job.product = gradients.first_product().product(
      {samples, 1, nullptr, gradients.whole(), outputs.sum, outputs.adds_to_sum, nullptr});
  job.tiling = tiling_of(job.product, product::kSide<T>, product::kSide<T>);
  job.reading = reading_by_sample<T>(call, job.product);
  job.lookups = lookups_of(call, gradients);
  job.scale = gradients.scale;
  job.tiles = tiles_of(job.product, job.tiling);
  const i64 enough = 32 * call.multiprocessors();
  i64 slabs = std::min(samples, ceil_div(enough, job.tiles));
  if (outputs.sum) {
    const i64 room = chunk_bytes(call) / (parameters * sizeof(T));
    slabs = std::max(1LL, std::min({samples, ceil_div(enough / 8, job.tiles), room}));
  }
  job.samples = static_cast<int>(samples);
  job.slab_samples = static_cast<int>(ceil_div(samples, slabs));
  slabs = ceil_div(samples, job.slab_samples);
  job.tile_norms = tile_norms_for(call, outputs, samples, job.tiles);
  const bool has_parts = outputs.sum && slabs > 1;
  T* sums = has_parts ? call.reserve<T>(slabs * parameters) : nullptr;
  if (has_parts) job.product.target.data = sums, job.product.target.accumulate = false;

  Kernel chosen = product::engine_kernel<T>(PerSampleJob::kSource, "per_sample_norms", job.reading);
  if (job.lookups.count && chosen.name == "per_sample_norms_f32") chosen.name += "_tied";
  call.launch(chosen, job.tiles * slabs, job);
  if (has_parts)
    product::sum_rows(call, sums, slabs, parameters, 1, outputs.sum, outputs.adds_to_sum);
  if (outputs.has_norms_by_tile) return;
  join_tiles(call, job.tile_norms, samples, job.tiles, outputs.norms, outputs.adds_to_norms);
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
    const i64 tiles = tiles_of(job.product, job.tiling);
    job.tile_norms = tile_norms_for(call, outputs, gradients.samples, tiles);
    T* group_sums = groups ? call.reserve<T>(groups * width) : nullptr;
    int* redo = sizeof(T) == 4 ? call.reserve<int>(tiles) : nullptr;
    const auto launch = [&](auto type) {
      using In = decltype(type);
      const product::Reading reading = reading_by_sample<In>(call, job.product);
      call.launch(product::engine_kernel<In, kFusedSide>(PerSampleJob::kSource, "per_sample_fused",
                                                         reading),
                  tiles, FusedParameters{job, reading, lookups, group_sums, redo});
    };
    if (sizeof(T) == 4) launch(float{});
    launch(double{});
    if (outputs.has_norms_by_tile) return;
    join_tiles(call, job.tile_norms, gradients.samples, tiles, outputs.norms,
               outputs.adds_to_norms || band.first_row > 0);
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
    (gradients.is_double ? norms_and_sum<double> : norms_and_sum<float>)(call, gradients, outputs);
  }
}

i64 unjoined_tiles(const Call& call, const Gradients& gradients, bool has_sum, bool has_moments) {
  if (!call.on_gpu() || !gradients.samples || gradients.rank_one() ||
      !suits_fusing(call, gradients, has_moments) ||
      gradients.samples > samples_per_fusing(call, gradients, has_moments) ||
      (!has_moments && prefers_grams(call, gradients, has_sum))) {
    return 0;
  }
  const product::Product job = fused_job(gradients, gradients.whole(), {}).product;
  const i64 side = has_moments           ? kFusedSide
                   : gradients.is_double ? product::kSide<double>
                                         : product::kSide<float>;
  return tiles_of(job, tiling_of(job, side, side));
}

void redo_norms_on_gpu(Call& call, const Gradients& gradients, Doubts doubts, double* norms,
                       bool accumulate) {
  const Call::Scope scope(call);
  const i64 samples = gradients.samples;
  const product::Target target{samples, 1, nullptr, gradients.whole(), nullptr, false, nullptr};
  std::vector<PlannedProduct> products;
  for (const Term& term : gradients.terms) {
    if (term.kind != Kind::kProduct) continue;
    products.push_back(
        {term.product(target), reading_by_sample<double>(call, term.product(target))});
  }
  RedoParameters job{};
  fill(call, job.products, products);
  product::Product& shape = job.products.first[0].product;
  shape.target = target, shape.group_rows = gradients.rows;
  job.lookups = lookups_of(call, gradients);
  job.tiling = tiling_of(shape, product::kSide<double>, product::kSide<double>);
  job.scale = gradients.scale;
  job.doubts = doubts;
  job.tiles = tiles_of(shape, job.tiling);
  job.parts = static_cast<int>(
      std::min<i64>(job.tiles, std::max(4LL, 32 * call.multiprocessors() / samples)));
  job.part_norms = call.reserve<double>(samples * job.parts);
  call.launch(product::engine_kernel<double>(PerSampleJob::kSource, "per_sample_redo", {}),
              samples * job.parts, job);
  join_tiles(call, job.part_norms, samples, job.parts, norms, accumulate, doubts);
}

}  // namespace gradvar::per_sample
