// The CPU algorithms.
#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/parity/closed_form.h"
#include "ops/parity/side_sweep.h"
#include "ops/parity/steps.h"

namespace gradvar::parity {
namespace {

struct PointValues {
  double output, norm;
};

template <class T>
PointValues relu_at(const Network& net, u64 index) {
  const int d = net.widths[0];
  const double factor = input_factor(net.encoding, d, __builtin_popcountll(index));
  PointValues point{*static_cast<const T*>(net.biases[1]), 1};
  for (i64 unit = 0; unit < net.widths[1]; ++unit) {
    const T* weights = static_cast<const T*>(net.weights[0]) + unit * d;
    const double z = static_cast<const T*>(net.biases[0])[unit] +
                     partial_input(weights, net.encoding, index, 0, d);
    const double head = static_cast<const T*>(net.weights[1])[unit];
    if (z > 0) point = {point.output + head * z, point.norm + z * z + head * head * factor};
  }
  return point;
}

// A guess from a few scattered points. A wrong one costs time only.
template <class T>
bool mostly_inside_margin(const Network& net, Subcube cube) {
  constexpr int kProbes = 31;
  int inside = 0;
  for (u64 probe = 1; probe <= kProbes; ++probe) {
    const u64 offset = probe * 0x9e3779b97f4a7c15 >> (64 - cube.bits);
    inside += std::abs(relu_at<T>(net, cube.corner + offset).output) < 1;
  }
  return 2 * inside > kProbes;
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
  if (!call.ready()) return;

  // A step of the closed form takes about as long as 1000 points of the sweep.
  const double share = hinge ? 1 / (1 + std::exp2(cube.bits / 2.0) / 1000) : 1;
  const double norms = closed_form.norms(share);
  double signal = slope_squared(net.loss, 0) * norms;
  if (hinge) {
    const bool inside = mostly_inside_margin<T>(net, cube);
    const double usual = slope_squared(net.loss, !inside), other = slope_squared(net.loss, inside);
    signal = usual * norms + (other - usual) * sweep->norms(!inside, share);
  }
  const PointValues corner = relu_at<T>(net, cube.corner);
  if (cube.corner != 0) signal += slope_squared(net.loss, corner.output) * corner.norm;
  write(output, {signal, norms + corner.norm});
}

template <class T>
void run_layers(Call& call, const Network& net, const Points& points, const Output& output) {
  constexpr i64 kMaxTasks = 4096;
  const auto kernel = GRADVAR_DISPATCH(evaluate_layers<T>);
  const i64 per_task = round_up(ceil_div(points.count, kMaxTasks), kLargestTile);
  const i64 tasks = ceil_div(points.count, per_task);
  const Team team = call.team(tasks);
  const LayerSizes sizes(net);
  LayersJob<T> job{&net, points, sizes.widest, {}, output.summands, output.tap};
  T* transposed[kMaxLayers] = {};
  for (int layer = 1; layer + 1 < net.layers; ++layer) {
    job.transposed[layer] = transposed[layer] =
        call.reserve<T>(static_cast<i64>(net.widths[layer]) * net.widths[layer + 1]);
  }
  const auto matrices = call.reserve_per_thread<T>(team, sizes.scratch_rows() * kLargestTile);
  const auto biases = call.reserve_per_thread<T>(team, net.widths[1]);
  Sums* partial = call.reserve<Sums>(tasks);
  if (!call.ready()) return;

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
    partial[task] = kernel(job, {own(matrices, worker), own(biases, worker)}, task * per_task,
                           std::min(points.count, (task + 1) * per_task), worker);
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
