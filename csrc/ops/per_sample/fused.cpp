// How the fused product is cut into rounds, and on a CPU into tasks.
#include <algorithm>

#include "ops/per_sample/cpu.h"
#include "ops/per_sample/gpu_plan.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::per_sample {
namespace {

using reduce::kGroups;

// Merging a slab into the results costs about as much as a product of depth 100.
constexpr double kLeastSlabDepth = 1024;
constexpr i64 kRoundSamples = 16 * kSlabSamples;  // this bounds the workspace

template <class T>
void run_on_cpu(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  std::vector<Tokens> lookups;
  for (const Term& term : gradients.terms) {
    if (term.kind == Kind::kLookup) lookups.push_back(sorted_tokens(call, term, gradients.samples));
  }
  FusedTasks tasks{fused_job(gradients, gradients.whole(), outputs), outputs.groups, lookups.data(),
                   static_cast<i64>(lookups.size())};
  Fused& job = tasks.job;
  const i64 samples = gradients.samples;
  // Every slab starts with the same group, so that tasks come to each group's turn together.
  const i64 unit = outputs.groups.sums ? kGroups : 1;
  const auto deep_slabs =
      static_cast<i64>(samples * gradients.first_product().mean_depth() / kLeastSlabDepth);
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
  const double factor = job.product.factor;
  reduce_each(
      call,
      JoinTiles{
          {}, job.tile_norms, samples, 1, factor * factor, outputs.norms, outputs.adds_to_norms},
      samples, tasks.tiles);
}

}  // namespace

Fused fused_job(const Gradients& gradients, product::Band band, const Outputs& outputs) {
  const Term& term = gradients.first_product();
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

bool suits_fusing(const Call& call, const Gradients& gradients, bool has_moments) {
  size_t lookups = 0;
  for (const Term& term : gradients.terms) {
    lookups += term.kind == Kind::kLookup && kRoundSamples * term.positions() < 1LL << 31;
  }
  if (!gradients.has_product() || lookups + 1 != gradients.terms.size()) return false;
  if (!call.on_gpu()) return !lookups || !gradients.first_product().right.windowed;
  // For moments a block goes through all the samples of its tile, so a small parameter would leave
  // most of the card idle. Its gradients are formed instead, which is one product too.
  return !has_moments || gradients.parameters() >= call.multiprocessors() * kFusedSide * 16;
}

// Each tile keeps a norm for each sample of a round.
i64 samples_per_fusing(const Call& call, const Gradients& gradients, bool has_moments) {
  if (call.on_gpu() && has_moments) return kSlabSamples;
  const i64 tiles = gradients.rows / gradients.first_product().group_rows +
                    (gradients.parameters() >> (call.on_gpu() ? 12 : 15));
  const i64 slabs = chunk_bytes(call) / (8 * tiles * kSlabSamples);
  return std::clamp(slabs * kSlabSamples, kSlabSamples, kRoundSamples);
}

void fuse(Call& call, const Gradients& gradients, const Outputs& outputs) {
  const Call::Scope scope(call);
  const i64 round = samples_per_fusing(call, gradients, outputs.state.mean);
  double* spare_norms = call.reserve<double>(std::min(round, gradients.samples));
  const auto run = call.on_gpu()         ? fuse_on_gpu
                   : gradients.is_double ? run_on_cpu<double>
                                         : run_on_cpu<float>;
  for_slices(gradients, round, [&](const Gradients& slice, i64 first) {
    Outputs own = outputs.from_sample(first);
    if (!own.norms) own.norms = spare_norms;
    run(call, slice, own);
    reduce::add_energies(call, own.norms, slice.samples, own.groups);
  });
}

}  // namespace gradvar::per_sample
