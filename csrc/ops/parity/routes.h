// The ways to evaluate a checked problem. Each reserves its workspace and then runs or plans.
#pragma once

#include "core/call.h"
#include "ops/parity/params.h"

namespace gradvar::parity {

// Either `result` takes the two sums times `scale`, or `terms` takes each point's own.
struct Output {
  double* result;
  double scale;
  Sums* terms;
};

struct LayerSizes {
  explicit LayerSizes(const Network& net) {
    for (int layer = 0; layer < net.layers; ++layer) {
      widest = greater(widest, net.widths[layer]);
      hidden_units += layer > 0 ? net.widths[layer] : 0;
    }
  }
  // Two layers of values, and the slopes of all hidden layers.
  i64 scratch_rows() const { return 2 * widest + hidden_units; }

  int widest = 0;
  i64 hidden_units = 0;
};

template <class T>
void run_relu(Call& call, const Network& net, Subcube cube, const Output& output);
template <class T>
void run_layers(Call& call, const Network& net, const Points& points, const Output& output);

template <class T>
void plan_relu(Call& call, const Network& net, Subcube cube, const Output& output);
template <class T>
void plan_layers(Call& call, const Network& net, const Points& points, const Output& output);

}  // namespace gradvar::parity
