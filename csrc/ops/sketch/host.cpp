// How a sketch's job is cut into CPU tasks.
#include <algorithm>
#include <cmath>

#include "ops/sketch/cpu.h"
#include "ops/sketch/steps.h"

namespace gradvar::sketch {
namespace {

constexpr i64 kTableBytes = 384 << 10;  // of all steps. Draws jump about in them, so they fit L2
constexpr i64 kEnoughTasks = 64;
constexpr i64 kLongestPart = 256;  // in steps, which bounds a task's time and its float32 sums

// Each patch picks all the draws again, so a run is about as long as the sketch.
std::vector<Patch> patches_of(const Job& job) {
  const int bits = std::clamp(fwht::ceil_log2(job.size), 11, 16);
  if (job.source == Source::kEntries) {
    const i64 span = padded_index(job.map, job.first + job.count - 1) + 1;
    return {{{}, {0, 0, 0, run_bits(span, bits)}, 0}};
  }
  std::vector<Patch> patches;
  for_stretches(0, job.map.columns, bits, [&](const Stretch& columns) {
    if (job.source == Source::kLookup) return patches.push_back({{}, columns, 0});
    for (i64 group = 0; group * job.group_rows < job.count; ++group) {
      for_stretches(job.first + group * job.group_rows, job.group_rows, bits,
                    [&](const Stretch& rows) { patches.push_back({rows, columns, group}); });
    }
  });
  return patches;
}

// The most positions of one sample in a vector, with which hardly more lanes stay empty than must.
int spread_for(i64 samples, i64 depth, int lanes) {
  const auto vectors = [&](int spread) {
    return ceil_div(samples, lanes / spread) * ceil_div(depth, spread);
  };
  i64 fewest = vectors(1);
  for (int spread = 2; spread <= lanes; spread *= 2) fewest = std::min(fewest, vectors(spread));
  int spread = lanes;
  while (vectors(spread) > fewest + fewest / 8) spread /= 2;
  return spread;
}

}  // namespace

template <class T>
void run_on_cpu(Call& call, const Job& job) {
  const Call::Scope scope(call);
  const std::vector<Patch> patches = patches_of(job);
  const int lanes = GRADVAR_DISPATCH(sketch_vector_bytes)() / sizeof(T);
  CpuPlan plan{job, patches.data(), nullptr, {}, 0, 0, 0, 0, 0, 0, 0, nullptr};
  auto depth = std::max<i64>(1, std::llround(std::ceil(mean_depth(job))));
  if (job.source == Source::kEntries) {
    plan.runs = runs_of(job, patches[0].columns.bits);
    depth = plan.runs.count;
  }
  // A little more than they need keeps the tables, and the sums, in different sets of the cache.
  for (const Patch& patch : patches) {
    plan.left_stride = std::max(plan.left_stride, ((1LL << patch.rows.bits) + 4) * lanes);
    plan.right_stride = std::max(plan.right_stride, ((1LL << patch.columns.bits) + 4) * lanes);
  }
  plan.sums_stride = round_up(job.size, 16) + 16;
  plan.spread = spread_for(job.samples, depth, lanes);
  plan.teams = ceil_div(job.samples, lanes / plan.spread);
  const i64 step_size = plan.left_stride + plan.right_stride, steps = ceil_div(depth, plan.spread);
  plan.steps = static_cast<int>(
      std::clamp<i64>(kTableBytes / (step_size * sizeof(T)), 1, std::min<i64>(steps, kMostSteps)));
  const i64 wholes = plan.teams * static_cast<i64>(patches.size());
  plan.parts = std::max(std::min(ceil_div(kEnoughTasks, wholes), ceil_div(steps, 2 * kMostSteps)),
                        ceil_div(steps, kLongestPart));

  const Team team = call.team(wholes * plan.parts);
  u64* draws = call.reserve<u64>(plan.sums_stride);
  plan.draws = draws, plan.turns = call.reserve<i64>(plan.teams);
  const auto scratch = call.reserve_per_thread<T>(
      team, plan.steps * step_size + lanes / plan.spread * plan.sums_stride);
  if (!call.ready()) return;
  for (i64 draw = 0; draw < plan.sums_stride; ++draw) draws[draw] = word(job.map.draws, draw);
  std::fill_n(plan.turns, plan.teams, 0);
  const auto kernel = GRADVAR_DISPATCH(sketch_task<T>);
  parallel_for(team, wholes * plan.parts, [&](i64 task, const Worker& worker) {
    kernel(plan, task, worker, own(scratch, worker));
  });
}

template void run_on_cpu<float>(Call&, const Job&);
template void run_on_cpu<double>(Call&, const Job&);

}  // namespace gradvar::sketch
