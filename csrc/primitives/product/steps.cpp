#include "primitives/product/steps.h"

#include <algorithm>
#include <optional>

#include "cuda/alignment.h"
#include "primitives/product/cpu.h"
#include "primitives/product/jobs.h"
#include "runtime/each.h"

namespace gradvar::product {
namespace {

template <class T>
Kernel kernel(const std::string& stem, size_t shared_bytes) {
  return {Clear::kSource, stem + (sizeof(T) == 4 ? "_f32" : "_f64"), kThreads, shared_bytes};
}

// Small jobs stay on one thread: waking the others costs more than this many operations.
Team team_for(const Call& call, i64 tasks, double operations) {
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
  const Target& target = job.target;
  const i64 rows = std::min(target.band.rows, job.group_rows), columns = target.band.columns;
  const i64 conv_columns = even_part(columns, kConvColumns, 48);
  const std::optional<Boxes> boxes = boxes_of(job, conv_columns);
  Tiling tiling = boxes ? tiling_of(job, kConvRows, conv_columns)
                        : tiling_of(job, even_part(rows, kBlockRows, 48),
                                    even_part(columns, kBlockColumns, 64));
  if (job.symmetric && columns <= kBlockColumns) tiling = tiling_of(job, columns, columns);
  const i64 tiles = tile_count(job, tiling);
  const double vectors = job.pieces.per_sample * target.samples * job.left.positions.length *
                         target.band.rows * ceil_div(columns, 16);
  const Team team = team_for(call, tiles, vectors);
  const auto scratch = call.reserve_per_thread<T>(
      team, boxes ? kConvFixedScratch + boxes->channels * input_volume(*boxes) : kProductScratch);
  if (!call.ready() || !holds(target.condition)) return;
  const auto product = GRADVAR_DISPATCH(product_tile<T>);
  const auto convolution = GRADVAR_DISPATCH(convolution_tile<T>);
  // Runs of adjacent tiles keep two threads from faulting in the same huge page of the output.
  const i64 run = std::max<i64>(1, tiles / (16 * team.threads));
  parallel_for(team, ceil_div(tiles, run), [&](i64 task, const Worker& worker) {
    for (i64 index = task * run; index < std::min(tiles, (task + 1) * run) && keep_going(worker, 0);
         ++index) {
      const Tile tile = tile_at(job, tiling, index);
      if (tile.rows <= 0) continue;
      boxes ? convolution(job, tile, *boxes, own(scratch, worker))
            : product(job, tile, own(scratch, worker));
    }
  });
}

Loading loading_of(const View& view, int run, bool tiles_hold_whole_runs) {
  const bool along_features = runs_along_features(view);
  if (view.windowed) return along_features ? Loading::kWindowFeatures : Loading::kWindowPositions;
  if (tiles_hold_whole_runs && has_runs(view, view.features, view.positions, run))
    return Loading::kRunsOfFeatures;
  if (has_runs(view, view.positions, view.features, run)) return Loading::kRunsOfPositions;
  return along_features ? Loading::kFeatures : Loading::kPositions;
}

i64 width_of(const Target& target) { return target.band.rows * target.band.columns; }

}  // namespace

template <class T>
void run(Call& call, const Product& job) {
  if (!call.on_gpu()) return run_on_cpu<T>(call, job);
  const Tiling tiling = tiling_of(job, kSide<T>, kSide<T>);
  const bool single = job.left.positions.length == 1 && job.target.outputs == job.target.samples &&
                      !job.left.windowed && !is_ragged(job.pieces);
  // A run of features must not cross the edge of a band or a group.
  constexpr int kRun = 16 / sizeof(T);
  const Band& band = job.target.band;
  const bool whole_rows =
      band.first_row % kRun == 0 && band.rows % kRun == 0 && job.group_rows % kRun == 0;
  const ProductParameters parameters{job,
                                     tiling,
                                     {loading_of(job.left, kRun, whole_rows),
                                      loading_of(job.right, kRun, band.columns % kRun == 0)}};
  call.launch(single ? kernel<T>("product_outer", sizeof(OuterShared<T>))
                     : kernel<T>("product_matrix", sizeof(ProductShared<T>)),
              tile_count(job, tiling), parameters);
}

template <class T>
void run(Call& call, Elementwise job) {
  if (!call.ready()) return;
  const Target& target = job.target;
  const i64 width = width_of(target),
            depth = static_cast<i64>(job.pieces.per_sample * samples_of(target, 0) *
                                     job.left.positions.length);
  if (call.on_gpu()) {
    if (is_scaled_copy(job)) {
      return call.launch(kernel<T>("product_copy", 0), ceil_div(width, kInFlight * kThreads), job);
    }
    // Across features a warp's reads must stay adjacent, which leaves 8 parts to a block.
    const int most = runs_along_features(job.left) && width >= 32 ? kThreads / 32 : kThreads;
    for (job.parts = 1; job.parts < most && 16 * job.parts <= depth;) job.parts *= 2;
    const i64 blocks = ceil_div(target.outputs * width, kThreads / job.parts);
    return call.launch(kernel<T>("product_elementwise", sizeof(ElementwiseShared)),
                       grid_for(call, blocks), job);
  }
  if (!holds(target.condition)) return;
  const auto run_of = GRADVAR_DISPATCH(elementwise_run<T>);
  const i64 runs = ceil_div(width, kRunWidth), items = target.outputs * runs;
  const i64 per_task = ceil_div(1 << 16, std::min(width, kRunWidth) * depth + 64);
  const i64 tasks = ceil_div(items, per_task);
  parallel_for(call.team(tasks), tasks, [&](i64 task, const Worker&) {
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
  if (call.on_gpu()) {
    return call.launch(kernel<T>("product_scatter", 0), grid_for(call, ceil_div(tasks, kThreads)),
                       job);
  }
  if (!holds(target.condition)) return;
  const auto scatter = GRADVAR_DISPATCH(scatter_part<T>);
  const double elements = job.lookup.pieces.per_sample * target.samples *
                          job.lookup.rows.positions.length * target.band.columns;
  parallel_for(team_for(call, tasks, elements), tasks,
               [&](i64 task, const Worker&) { scatter(job, task / job.parts, task % job.parts); });
}

void clear(Call& call, void* data, i64 bytes, Condition condition) {
  if (call.on_gpu())
    return for_each(call, Clear{static_cast<unsigned*>(data), condition}, bytes / 4);
  if (!call.ready() || !holds(condition)) return;
  constexpr i64 kPerTask = 1 << 19;
  const i64 tasks = ceil_div(bytes, kPerTask);
  parallel_for(call.team(tasks), tasks, [&](i64 task, const Worker&) {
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
