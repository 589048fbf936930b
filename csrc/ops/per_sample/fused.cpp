// How the fused product is cut into CPU tasks, and into launches.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using reduce::kGroups;

// Merging a slab into the results costs about as much as a product of depth 100.
constexpr double kLeastSlabDepth = 1024;
constexpr i64 kRoundSamples = 16 * kSlabSamples;  // of a CPU's call, which bounds its workspace

const Term& product_of(const Gradients& gradients) {
  return *std::find_if(gradients.terms.begin(), gradients.terms.end(),
                       [](const Term& term) { return term.kind == Kind::kProduct; });
}

Fused job_of(const Gradients& gradients, product::Band band, const Outputs& outputs) {
  const Term& term = product_of(gradients);
  const Outputs own = outputs.from_band(band, gradients.is_double);
  return {term.product({gradients.samples, 1, nullptr, band, nullptr, false, nullptr}),
          {},
          gradients.scale_of(band),
          own.sum,
          gradients.is_double ? Dtype::kFloat64 : Dtype::kFloat32,
          own.adds_to_sum,
          own.state,
          nullptr};
}

void join_tiles(Call& call, const Fused& job, i64 tiles, double* norms, bool accumulate) {
  const i64 samples = job.product.target.samples;
  const double factor = job.product.factor;
  reduce_each(call, JoinTiles{{}, job.tile_norms, samples, factor * factor, norms, accumulate},
              samples, tiles);
}

template <class T>
void run_on_cpu(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  std::vector<Tokens> lookups;
  for (const Term& term : gradients.terms) {
    if (term.kind == Kind::kLookup) lookups.push_back(sorted_tokens(call, term, gradients.samples));
  }
  FusedTasks tasks{job_of(gradients, gradients.whole(), outputs), outputs.groups, lookups.data(),
                   static_cast<i64>(lookups.size())};
  Fused& job = tasks.job;
  const i64 samples = gradients.samples;
  // Every slab starts with the same group, so that tasks come to each group's turn together.
  const i64 unit = outputs.groups.sums ? kGroups : 1;
  const auto deep_slabs =
      static_cast<i64>(samples * product_of(gradients).mean_depth() / kLeastSlabDepth);
  const i64 most_slabs = std::clamp(deep_slabs, 1LL, ceil_div(samples, unit));
  const product::CpuPlan plan =
      product::plan_for_cpu(job.product, product::kTileRowBytes / sizeof(T), most_slabs);
  job.tiling = plan.tiling;
  tasks.is_windowed = plan.boxes.has_value();
  tasks.boxes = plan.boxes.value_or(product::Boxes{});
  tasks.tiles = tile_count(job.product, job.tiling);
  const i64 wanted = std::clamp(3 * product::kEnoughTasks / tasks.tiles, 1LL, most_slabs);
  tasks.slab_samples = std::min(kSlabSamples, round_up(ceil_div(samples, wanted), unit));
  tasks.array_size = round_up(job.tiling.rows + product::kSlack, product::kSlack) *
                     round_up(job.tiling.columns + product::kSlack, product::kSlack);
  const i64 count = tasks.tiles * ceil_div(samples, tasks.slab_samples);

  job.tile_norms = call.reserve<double>(tasks.tiles * samples);
  tasks.group_turns = call.reserve<i64>(kGroups + tasks.tiles);
  tasks.tile_turns = advanced(tasks.group_turns, kGroups);
  const Team team = product::team_for(call, job.product, count);
  const auto scratch =
      call.reserve_per_thread<double>(team, kTaskArrays * tasks.array_size + plan.scratch);
  if (call.ready()) {
    std::fill_n(tasks.group_turns, kGroups + tasks.tiles, 0);
    const auto run = GRADVAR_DISPATCH(fused_task<T>);
    parallel_for(team, count, [&](i64 task, const Worker& worker) {
      run(tasks, task, own(scratch, worker), worker);
    });
  }
  join_tiles(call, job, tasks.tiles, outputs.norms, outputs.adds_to_norms);
}

// Blocks cannot take turns at the buckets, so the groups' sums pass through a buffer.
template <class T>
void run_on_gpu(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const i64 groups = outputs.groups.sums ? std::min<i64>(kGroups, gradients.samples) : 0;
  const i64 rows =
      groups ? Chunk(call, gradients.slice(0, groups), groups, sizeof(T)).rows : gradients.rows;
  for_bands(gradients, rows, [&](product::Band band) {
    const Call::Scope scope(call);
    const i64 width = band.rows * band.columns;
    Fused job = job_of(gradients, band, outputs);
    job.tiling = tiling_of(job.product, kFusedSide, kFusedSide);
    const i64 tiles = tile_count(job.product, job.tiling);
    job.tile_norms = call.reserve<double>(tiles * gradients.samples);
    T* group_sums = groups ? call.reserve<T>(groups * width) : nullptr;
    int* redo = sizeof(T) == 4 ? call.reserve<int>(tiles) : nullptr;
    const auto launch = [&](auto type, const char* name) {
      using In = decltype(type);
      FusedParameters parameters{job, {}, group_sums, redo};
      product::choose_loadings(job.product, 16 / sizeof(In), parameters.loadings);
      call.launch({PerSampleJob::kSource, name, product::kThreads, sizeof(FusedShared<In>)}, tiles,
                  parameters);
    };
    if (sizeof(T) == 4) launch(float{}, "per_sample_fused_f32");
    launch(double{}, "per_sample_fused_f64");
    join_tiles(call, job, tiles, outputs.norms, outputs.adds_to_norms || band.first_row > 0);
    if (!groups) return;
    reduce::Groups own = outputs.from_band(band, gradients.is_double).groups;
    own.energies = nullptr;  // these rows are not samples
    reduce::fold(call, dense_rows(group_sums, width), groups,
                 {0, call.reserve<double>(width), nullptr}, own);
  });
}

}  // namespace

bool suits_fusing(const Call& call, const Gradients& gradients) {
  // On a GPU a block goes through all the samples of its tile, so a small parameter would leave
  // most of the card idle. Its gradients are formed instead, which is one product too.
  if (call.on_gpu()) {
    return gradients.only(Kind::kProduct) &&
           gradients.parameters() >= call.multiprocessors() * kFusedSide * 16;
  }
  size_t lookups = 0;
  for (const Term& term : gradients.terms) {
    lookups += term.kind == Kind::kLookup && kRoundSamples * term.positions() < 1LL << 31;
  }
  return gradients.has_product() && lookups + 1 == gradients.terms.size() &&
         (!lookups || !product_of(gradients).right.windowed);
}

void fuse(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  // Each tile keeps a norm for each sample of a round.
  const i64 tiles =
      gradients.rows / product_of(gradients).group_rows + (gradients.parameters() >> 15);
  const i64 slabs = call.on_gpu() ? 1 : chunk_bytes(call) / (8 * tiles * kSlabSamples);
  const i64 round = std::clamp(slabs * kSlabSamples, kSlabSamples, kRoundSamples);
  double* spare_norms = call.reserve<double>(std::min(round, gradients.samples));
  const auto run = call.on_gpu() ? (gradients.is_double ? run_on_gpu<double> : run_on_gpu<float>)
                                 : (gradients.is_double ? run_on_cpu<double> : run_on_cpu<float>);
  for_slices(gradients, round, [&](const Gradients& slice, i64 first) {
    Outputs own = outputs.from_sample(first);
    if (!own.norms) own.norms = spare_norms;
    run(call, slice, own);
    reduce::add_energies(call, own.norms, slice.samples, own.groups);
  });
}

}  // namespace gradvar::per_sample
