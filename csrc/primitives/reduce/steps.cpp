#include "primitives/reduce/steps.h"

#include <algorithm>

#include "cuda/alignment.h"
#include "primitives/reduce/cpu.h"
#include "primitives/reduce/jobs.h"
#include "runtime/each.h"

namespace gradvar::reduce {
namespace {

Kernel kernel(const std::string& stem, Dtype dtype, size_t shared_bytes) {
  constexpr const char* kSuffixes[] = {"", "_f16", "_bf16", "_f32", "_f64"};
  return {ReduceJob::kSource, stem + kSuffixes[static_cast<int>(dtype)], kThreads, shared_bytes};
}

// A slab's own results take 18 doubles per column, so it has enough rows to outweigh them.
void cut_slabs(Fold& job, i64 wanted) {
  constexpr i64 kLeastSlabRows = 256;
  job.slab_rows =
      std::max(kLeastSlabRows, round_up(ceil_div(job.samples, std::max(wanted, 1LL)), kGroups));
  job.slabs = ceil_div(job.samples, job.slab_rows);
}

// Tiles that share buckets form a lane, which one task goes through in order. Memory delivers long
// runs faster, so a task takes as many adjacent lanes as leaves work for all threads. Each lane has
// its own sums, so that choice changes no bit.
void fold_on_cpu(Call& call, const Fold& job, i64 lanes) {
  const i64 width = job.rows.features.length, lead = job.groups.parameter % kTile;
  const bool contiguous = is_contiguous(job.rows, job.rows.features);
  const Team team = call.team(job.samples * width < 1 << 15 ? 1 : job.slabs * lanes);
  const bool has_few = has_few_rows(job), is_wide = contiguous && width >= 2 * kBuckets;
  i64 run = !is_wide ? 1 : has_few ? lanes : job.samples > 4 * kGroups ? kLongestRun : 1;
  while (run > 1 && (has_few ? 1 : 2) * run * team.threads > lanes) run /= 2;
  const i64 held = has_few ? 1 : run;
  const auto staging = call.reserve_per_thread<double>(team, contiguous ? 0 : kStagingDoubles);
  TileSums* tiles = call.reserve<TileSums>(team.threads * held);
  if (!call.ready() || !holds(job.condition)) return;
  const auto fold_of = GRADVAR_DISPATCH(fold_tiles);
  parallel_for(team, job.slabs * lanes / run, [&](i64 task, const Worker& worker) {
    const i64 lane = task * run % lanes, slab = task * run / lanes;
    double* energies = job.task_energies + task * run * kGroups;
    std::fill_n(energies, run * kGroups, 0);
    for (i64 start = lane * kTile - lead; start < width; start += lanes * kTile) {
      fold_of(job, slab, start, run, energies, tiles + worker.index * held, own(staging, worker));
    }
  });
}

void fold_on_gpu(Call& call, Fold job, i64 blocks) {
  const View& rows = job.rows;
  const int item = item_bytes(rows.dtype), packet = 16 / item;
  const bool packets = has_runs(rows, rows.features, rows.positions, packet);
  while (packets && job.spread * packet < 32 && copy_width(job) % (2 * job.spread * packet) == 0) {
    job.spread *= 2;
  }
  job.packed_columns =
      rows.sample_stride == item && starts_on(rows, 16) && steps_by(rows.features, 16);
  const char* stem = packets ? "reduce_fold_packets" : "reduce_fold";
  call.launch(kernel(stem, rows.dtype, sizeof(FoldShared)), blocks, job);
}

}  // namespace

void fold(Call& call, const View& rows, i64 samples, State state, Groups groups,
          Condition condition, Scale scale) {
  const Call::Scope scope(call);
  const i64 width = rows.features.length;
  Fold job{rows, samples, state, groups,  condition, scale,
           1,    samples, 1,     nullptr, nullptr,   nullptr};
  i64 tasks, lanes = 0;
  if (call.on_gpu()) {
    const i64 copies = std::max(1LL, 768 * call.multiprocessors() / copy_width(job));
    job.strands = std::min(copies, ceil_div(width, kBuckets));
    cut_slabs(job, copies / job.strands);
    tasks = ceil_div(job.slabs * job.strands * copy_width(job), kThreads);
  } else {
    lanes = std::min(ceil_div(groups.parameter % kTile + width, kTile), kBuckets / kTile);
    cut_slabs(job, std::min(32 / lanes, samples * width >> 18));
    tasks = job.slabs * lanes;
  }
  const i64 copies = groups.sums && job.slabs * job.strands > 1 ? job.slabs * job.strands : 0;
  if (job.slabs > 1) job.slab_sums = call.reserve<double>(2 * job.slabs * width);
  if (copies) job.copy_sums = call.reserve<double>(copies * kGroups * copy_width(job));
  job.task_energies = call.reserve<double>(tasks * kGroups);

  if (call.on_gpu()) {
    fold_on_gpu(call, job, tasks);
  } else {
    fold_on_cpu(call, job, lanes);
  }
  if (job.slabs > 1) reduce_each(call, JoinSlabs{{}, job}, width, job.slabs);
  if (copies) {
    reduce_each(call, JoinCopies{{}, job.copy_sums, copy_width(job), groups},
                kGroups * copy_width(job), copies);
  }
  groups.sample = 0;  // the tasks' energies are in the order of the groups already
  add_energies(call, job.task_energies, tasks * kGroups, groups);
}

void add_energies(Call& call, const double* norms, i64 samples, const Groups& groups) {
  if (!groups.energies) return;
  reduce_each(call, AddEnergies{{}, norms, samples, groups.sample, groups.energies}, kGroups,
              ceil_div(samples, kGroups));
}

static void reduce_rows(Call& call, RowNorms job) {
  const Call::Scope scope(call);
  const View& rows = job.rows;
  const i64 samples = job.samples;
  const i64 width = rows.features.length;
  const bool across_rows =
      samples > 1 && magnitude(rows.sample_stride) < magnitude(rows.features.stride[0]);
  // Rows are cut up only as far as it takes to occupy the device.
  const i64 wanted = call.on_gpu() ? (across_rows ? 4096 : 512) * call.multiprocessors()
                     : across_rows ? 1 << 14
                                   : 256;
  const i64 shortest = call.on_gpu() ? (across_rows ? 64 : 2048) : 1 << 14;
  job.segment_length =
      std::clamp(round_up(width / ceil_div(wanted, samples), 64), shortest, 1LL << 24);
  job.segments = ceil_div(width, job.segment_length);
  if (job.segments > 1) job.partial = call.reserve<double>(samples * job.segments);

  if (call.on_gpu()) {
    while (!across_rows && job.lanes < 32 && job.lanes * 32 <= width * item_bytes(rows.dtype))
      job.lanes *= 2;
    const char* weighted = job.is_linear ? "reduce_row_dots" : "reduce_scaled_norms";
    const bool is_weighted = job.scale.data && rows.features.count == 1;
    call.launch(is_weighted ? Kernel{ReduceJob::kSource, weighted, kThreads, 0}
                            : kernel("reduce_norms", rows.dtype, 0),
                ceil_div(samples * job.segments * job.lanes, kThreads), job);
  } else {
    const i64 per_task =
        across_rows ? 1024 : ceil_div(1 << 16, std::min(width, job.segment_length));
    const i64 tasks = ceil_div(samples, per_task) * job.segments;
    const Team team = call.team(tasks);
    const auto staging = call.reserve_per_thread<double>(team, 1024);
    if (!call.ready()) return;
    const auto norms_of = GRADVAR_DISPATCH(norms_of_rows);
    parallel_for(team, tasks, [&](i64 task, const Worker& worker) {
      const i64 first = task / job.segments * per_task;
      norms_of(job, task % job.segments, first, std::min(per_task, samples - first),
               own(staging, worker));
    });
  }
  if (job.segments > 1) reduce_each(call, JoinSegments{{}, job}, samples, job.segments);
}

void row_norms(Call& call, const View& rows, i64 samples, double factor, double* norms,
               bool accumulate, Scale scale) {
  reduce_rows(call,
              {rows, samples, factor, norms, accumulate, scale, false, nullptr, 1, 0, nullptr, 1});
}

void row_totals(Call& call, const std::vector<Summed>& arrays) {
  constexpr i64 kMostSegments = 1 << 20;  // of an array, so that a list's are counted by an int
  ArrayList list{};
  const auto launch_list = [&] {
    const Call::Scope scope(call);
    list.partial = call.reserve<double>(list.ends[0]);
    const char* names[] = {"reduce_listed_segments", "reduce_listed_rows"};
    for (int stage = 0; stage < (list.ends[0] > list.ends[1] ? 2 : 1); ++stage) {
      call.launch({ReduceJob::kSource, names[stage], kThreads, 0},
                  ceil_div(list.ends[stage], kThreads / 32), list);
    }
    list = {};
  };
  for (const auto& [rows, samples, totals, is_linear] : arrays) {
    const i64 width = rows.features.length, segments = samples * ceil_div(width, kListedSegment);
    if (!call.on_gpu() || !is_contiguous(rows, rows.features) || segments > kMostSegments) {
      reduce_rows(call,
                  {rows, samples, 1, totals, false, {}, is_linear, nullptr, 1, 0, nullptr, 1});
      continue;
    }
    list.arrays[list.count++] = {rows.data, rows.sample_stride,           width,
                                 totals,    {list.ends[0], list.ends[1]}, rows.dtype,
                                 is_linear};
    list.ends[0] += static_cast<int>(segments);
    list.ends[1] += static_cast<int>(samples);
    if (list.count == kListedArrays) launch_list();
  }
  launch_list();
}

void row_dots(Call& call, const View& rows, i64 samples, double factor, double* dots,
              bool accumulate, Scale table, const i64* table_rows) {
  reduce_rows(call,
              {rows, samples, factor, dots, accumulate, table, true, table_rows, 1, 0, nullptr, 1});
}

}  // namespace gradvar::reduce
