// The CPU algorithms.
#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/parity/closed_form.h"
#include "ops/parity/exact.h"
#include "ops/parity/side_sweep.h"
#include "ops/parity/steps.h"

namespace gradvar::parity {
namespace {

template <class T>
PointValues relu_at(const Network& net, u64 index) {
  const PointValues part = hidden_part<T>(net, bits_of(index), __builtin_popcountll(index));
  return {part.output + *static_cast<const T*>(net.biases[1]), part.norm + 1};
}

// Whether float32 will do for the last hidden layer of a ReLU network and the way back. No square
// may leave its range, and the bound on its error must leave few outputs in doubt.
bool suits_float32(const Network& net) {
  const int last = net.layers - 1;
  if (last == 0) return false;
  const double depth = net.widths[last - 1];
  if (net.loss == Loss::kHinge && depth * net.widths[last] > 0x1p26) return false;
  double reach = std::sqrt(net.widths[0]);
  for (int layer = 0; layer <= last; ++layer) {
    const LayerRange& range = net.ranges[layer];
    reach =
        std::max(reach, std::sqrt(net.widths[layer + 1]) * (range.row_norm * reach + range.bias));
  }
  return reach < 1e15;
}

void write(const Output& output, Sums sums) {
  output.result[0] = sums.signal * output.scale;
  output.result[1] = sums.norm * output.scale;
}

}  // namespace

// b^2 takes at most two values. The closed form weighs every point with the commoner one, and the
// sweep corrects for the points that have the other. The two differ by a factor of 4, so the
// correction cancels two bits at most.
template <class T>
void run_relu(Call& call, const Network& net, Subcube cube, const Output& output) {
  const bool hinge = net.loss == Loss::kHinge;
  if (hinge && cube.bits < kLeastSweepBits) {
    return run_layers<T>(call, net, {nullptr, cube.corner, 1LL << cube.bits}, output);
  }
  const ClosedForm<T> closed_form(call, net, cube);
  std::optional<SideSweep<T>> sweep;
  if (hinge) sweep.emplace(call, net, cube);
  Limb* limbs = call.reserve<Limb>(hinge ? shallow_limbs<T>() : 0);
  if (!call.ready()) return;

  // A step of the closed form takes about as long as 1000 points of the sweep.
  const double share = hinge ? 1 / (1 + std::exp2(cube.bits / 2.0) / 1000) : 1;
  const double norms = closed_form.norms(share);
  double signal = slope_squared(net.loss, 0) * norms;
  if (hinge) {
    const bool inside = sweep->probe();
    const double usual = slope_squared(net.loss, !inside), other = slope_squared(net.loss, inside);
    signal = usual * norms + (other - usual) * sweep->norms(!inside, share);
  }
  const PointValues corner = relu_at<T>(net, cube.corner);
  if (cube.corner != 0) {
    const double p = settled_output<T>(net, bits_of(cube.corner), corner.output, limbs);
    signal += slope_squared(net.loss, p) * corner.norm;
  }
  write(output, {signal, norms + corner.norm});
}

template <class T>
void run_layers(Call& call, const Network& net, const Points& points, const Output& output) {
  constexpr i64 kMaxTasks = 1024;
  const auto kernel = GRADVAR_DISPATCH(evaluate_layers<T>);
  const i64 per_task = round_up(ceil_div(points.count, kMaxTasks), kLargestTile);
  const i64 tasks = ceil_div(points.count, per_task);
  const Team team = call.team(tasks);
  const int widest =
      kRowSlack + *std::max_element(net.widths, net.widths + std::max(net.layers - 1, 1));
  const i64 hidden_units = LayerSizes(net).hidden_units;
  const i64 scratch_rows = (2LL + (has_kinks(net) && sizeof(T) == 4)) * widest + hidden_units;
  LayersJob<T> job{&net, points, widest, false, {}, output.summands, output.tap};
  T* transposed[kMaxLayers] = {};
  for (int layer = 1; layer + 1 < net.layers; ++layer) {
    job.transposed[layer] = transposed[layer] =
        call.reserve<T>(static_cast<i64>(net.widths[layer]) * net.widths[layer + 1]);
  }
  const auto matrices = call.reserve_per_thread<char>(team, scratch_rows * kTileBytes);
  const auto spare_columns = call.reserve_per_thread<double>(team, std::max(widest, net.widths[1]));
  const auto live = call.reserve_per_thread<u64>(team, hidden_units / 64 + net.layers);
  const auto limbs = call.reserve_per_thread<Limb>(team, exact_scratch_limbs<T>(net));
  Sums* partial = call.reserve<Sums>(tasks);
  if (!call.ready()) return;

  job.narrows = sizeof(T) == 4 && has_kinks(net) && suits_float32(net);
  for (int layer = 1; layer + 1 < net.layers; ++layer) {
    const i64 rows = net.widths[layer + 1], columns = net.widths[layer];
    const T* weights = static_cast<const T*>(net.weights[layer]);
    for (i64 first = 0; first < rows; first += 16) {
      for (i64 column = 0; column < columns; ++column) {
        for (i64 row = first; row < std::min(rows, first + 16); ++row) {
          transposed[layer][column * rows + row] = weights[row * columns + column];
        }
      }
    }
  }
  parallel_for(team, tasks, [&](i64 task, const Worker& worker) {
    partial[task] = kernel(
        job,
        {own(matrices, worker), own(spare_columns, worker), own(live, worker), own(limbs, worker)},
        task * per_task, std::min(points.count, (task + 1) * per_task), worker);
  });
  if (!output.result) return;
  Sums sums{0, 0};
  for (i64 task = 0; task < tasks; ++task) {
    sums = {sums.signal + partial[task].signal, sums.norm + partial[task].norm};
  }
  write(output, sums);
}

template void run_relu<float>(Call&, const Network&, Subcube, const Output&);
template void run_relu<double>(Call&, const Network&, Subcube, const Output&);
template void run_layers<float>(Call&, const Network&, const Points&, const Output&);
template void run_layers<double>(Call&, const Network&, const Points&, const Output&);

}  // namespace gradvar::parity
