#include "primitives/product/steps.h"

#include <algorithm>

#include "primitives/product/gpu_plan.h"
#include "primitives/product/jobs.h"
#include "runtime/each.h"

namespace gradvar::product {
namespace {

// Small jobs stay on one thread: waking the others costs more than this many operations.
Team team_of(const Call& call, i64 tasks, double operations) {
  return call.team(operations < 3e4 ? 1 : tasks);
}

// The largest size up to `limit` that cuts `total` into equal parts, in multiples of `unit`.
i64 even_part(i64 total, i64 limit, i64 unit) {
  return std::min(limit, round_up(ceil_div(total, ceil_div(total, limit)), unit));
}

// Nothing if the stride or the dilation is so large that a box would be mostly unused.
std::optional<Boxes> boxes_of(const Product& job, i64 tile_columns) {
  if (!job.right.windowed || job.left.windowed) return {};
  const Axes &kernel = job.right.features, &outputs = job.right.positions;
  Boxes boxes{{}, {}, kernel.size[0] * kernel.size[1] * kernel.size[2], 0};
  i64 room = kConvDepth;
  double volume = 1;
  for (int axis = 0; axis < 3; ++axis) {
    boxes.output[axis] = even_part(outputs.size[axis], room, 1);
    room = boxes.output[axis] == outputs.size[axis] ? room / outputs.size[axis] : 1;
    boxes.input[axis] = (boxes.output[axis] - 1) * outputs.step[axis] +
                        (kernel.size[axis] - 1) * kernel.step[axis] + 1;
    volume *= static_cast<double>(boxes.input[axis]);
  }
  boxes.channels = ceil_div(tile_columns, boxes.taps) + 1;
  if (volume * boxes.channels > 1 << 20) return {};
  return boxes;
}

template <class T>
void run_on_cpu(Call& call, const Product& job) {
  const Call::Scope scope(call);
  // With few rows or little depth the work is moving memory, which is quickest in long runs.
  const bool is_light = job.target.band.rows <= 48 || is_outer(job);
  // A plain product's bits do not depend on its tiles, so a single thread may keep them large.
  const CpuPlan plan = plan_for_cpu(job, (is_light ? 4 : 2) * kTileRowBytes / sizeof(T),
                                    call.team(kEnoughTasks).threads == 1 ? kEnoughTasks : 1);
  const i64 tiles = tile_count(job, plan.tiling);
  const Team team = team_for(call, job, tiles);
  const auto scratch =
      call.reserve_per_thread<T>(team, plan.scratch + (plan.boxes ? 2 * kConvTile : 0));
  if (!call.ready() || !holds(job.target.condition)) return;
  const auto product = GRADVAR_DISPATCH(product_tile<T>);
  const auto convolution = GRADVAR_DISPATCH(convolution_tile<T>);
  parallel_for_runs(team, tiles, [&](i64 index, const Worker& worker) {
    const Tile tile = tile_at(job, plan.tiling, index);
    if (tile.rows <= 0) return;
    plan.boxes ? convolution(job, tile, *plan.boxes, own(scratch, worker))
               : product(job, tile, own(scratch, worker));
  });
}

}  // namespace

CpuPlan plan_for_cpu(const Product& job, i64 most_columns, i64 parts) {
  const i64 rows = std::min(job.target.band.rows, job.group_rows);
  const i64 columns = job.target.band.columns;
  const auto is_enough = [&](const Tiling& tiling) {
    return parts * tile_count(job, tiling) >= kEnoughTasks;
  };
  if (boxes_of(job, even_part(columns, kConvColumns, 6))) {
    Tiling tiling;
    for (const i64 width : {kConvColumns, kConvColumns / 2, kConvColumns / 4}) {
      tiling = tiling_of(job, std::min(rows, kConvRows), even_part(columns, width, 6));
      if (is_enough(tiling)) break;
    }
    const Boxes boxes = *boxes_of(job, tiling.columns);
    return {tiling, boxes, window_scratch(boxes)};
  }
  const auto cut = [&](i64 height, i64 width) {
    return tiling_of(job, even_part(rows, height, 6), even_part(columns, width, 64));
  };
  Tiling tiling = cut(kBlockRows, most_columns);
  if (!is_enough(tiling)) tiling = cut(kBlockRows, std::min(most_columns, 256LL));
  if (!is_enough(tiling)) tiling = cut(kBlockRows / 2, std::min(most_columns, 256LL));
  if (!is_enough(tiling)) tiling = cut(kBlockRows / 2, 128);
  if (job.symmetric && columns <= kLargestMirrored) tiling = tiling_of(job, columns, columns);
  return {tiling, {}, packed_scratch(tiling)};
}

Team team_for(const Call& call, const Product& job, i64 tasks) {
  const Target& target = job.target;
  return team_of(call, tasks,
                 job.pieces.per_sample * target.samples * job.left.positions.length *
                     target.band.rows * ceil_div(target.band.columns, 16));
}

template <class T>
void run(Call& call, const Product& job) {
  call.on_gpu() ? launch<T>(call, job) : run_on_cpu<T>(call, job);
}

template <class T>
void run(Call& call, Elementwise job) {
  if (!call.ready()) return;
  const Target& target = job.target;
  const i64 width = width_of(target),
            depth = static_cast<i64>(job.pieces.per_sample * samples_of(target, 0) *
                                     job.left.positions.length);
  if (call.on_gpu()) return launch<T>(call, job, depth);
  if (!holds(target.condition)) return;
  const auto run_of = GRADVAR_DISPATCH(elementwise_run<T>);
  const i64 runs = ceil_div(width, kRunWidth), items = target.outputs * runs;
  const i64 per_task = ceil_div(1 << 15, std::min(width, kRunWidth) * depth + 64);
  const i64 tasks = ceil_div(items, per_task);
  parallel_for_runs(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    for (i64 item = task * per_task; item < std::min(items, (task + 1) * per_task); ++item) {
      const i64 first = item % runs * kRunWidth;
      run_of(job, item / runs, first, std::min(kRunWidth, width - first));
    }
  });
}

template <class T>
void run(Call& call, Scatter job) {
  if (!call.ready()) return;
  const Target& target = job.target;
  if (!target.accumulate) {
    clear(call, target.data, target.outputs * width_of(target) * sizeof(T), target.condition);
  }
  const i64 workers = call.on_gpu() ? target.outputs * target.band.columns : target.outputs;
  const i64 wanted = call.on_gpu() ? 1024 * call.multiprocessors() : 8;
  for (job.parts = 1; job.parts < 256 && workers * job.parts < wanted;) job.parts *= 2;
  const i64 tasks = workers * job.parts;
  if (call.on_gpu()) return launch<T>(call, job, tasks);
  if (!holds(target.condition)) return;
  const auto scatter = GRADVAR_DISPATCH(scatter_part<T>);
  const double elements = job.lookup.pieces.per_sample * target.samples *
                          job.lookup.rows.positions.length * target.band.columns;
  parallel_for(team_of(call, tasks, elements), tasks,
               [&](i64 task, const Worker&) { scatter(job, task / job.parts, task % job.parts); });
}

void clear(Call& call, void* data, i64 bytes, Condition condition) {
  if (call.on_gpu())
    return for_each(call, Clear{static_cast<unsigned*>(data), condition}, bytes / 4);
  if (!call.ready() || !holds(condition)) return;
  constexpr i64 kPerTask = 1 << 19;
  const i64 tasks = ceil_div(bytes, kPerTask);
  parallel_for_runs(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    std::fill_n(static_cast<char*>(data) + task * kPerTask,
                std::min(kPerTask, bytes - task * kPerTask), 0);
  });
}

template void run<float>(Call&, const Product&);
template void run<double>(Call&, const Product&);
template void run<float>(Call&, Elementwise);
template void run<double>(Call&, Elementwise);
template void run<float>(Call&, Scatter);
template void run<double>(Call&, Scatter);

}  // namespace gradvar::product
