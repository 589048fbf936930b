// The spectrum: rows of b g over the cube are formed, transformed and squared, a batch at a time.
#include <algorithm>
#include <cmath>

#include "ops/fwht/steps.h"
#include "ops/parity/cpu.h"
#include "ops/parity/steps.h"
#include "primitives/product/steps.h"
#include "runtime/each.h"

namespace gradvar::parity {
namespace {

template <class T>
class Spectrum {
 public:
  Spectrum(Call& call, const Network& net, const SpectrumPlan& plan, double* spectrum)
      : call_(call),
        net_(net),
        plan_(plan),
        spectrum_(spectrum),
        d_(net.widths[0]),
        held_(static_cast<T*>(plan.factors)),
        batch_(call.reserve<T>(plan.batch << d_)) {
    rows_ = net.widths[1];
    for (int layer = 1; layer < net.layers && !is_one_relu_layer(net); ++layer) {
      rows_ += (net.widths[layer] + 1LL) * net.widths[layer + 1];
    }
  }

  // One transform per hidden unit, and one for the output's bias.
  void add_relu_layer() {
    if (plan_.shard == 0) tabulate({}, {first_delta_row(net_, 1), 1, held_});
    for (i64 first = 0; first < net_.widths[1]; first += plan_.batch) {
      const i64 count = std::min(plan_.batch, net_.widths[1] - first);
      if (!takes(count)) continue;
      const Units<T> units{static_cast<const T*>(net_.weights[0]) + first * d_,
                           static_cast<const T*>(net_.biases[0]) + first,
                           static_cast<const T*>(net_.weights[1]) + first};
      over_rows(MaskRows<T>{d_, net_.encoding, units, held_, batch_}, count,
                GRADVAR_DISPATCH(mask_runs<T>));
      add_rows(batch_, count, RowKind::kReluMask, units);
    }
    // Last of all, since the transform overwrites the slopes.
    if (plan_.shard == plan_.shards - 1) add_rows(held_, 1, RowKind::kParameter);
  }

  // One transform per unit.
  void add_first_layer() {
    for (i64 first = 0; first < net_.widths[1]; first += plan_.held) {
      const i64 units = std::min(plan_.held, net_.widths[1] - first);
      if (!takes(units)) continue;
      tabulate({}, {first, units, held_});
      for (i64 unit = 0; unit < units; unit += plan_.batch) {
        add_rows(row(unit), std::min(plan_.batch, units - unit), RowKind::kFirstLayer);
      }
    }
  }

  // One transform per parameter. The network is evaluated again for each block of the matrix, so
  // blocks are as square as the held rows allow.
  void add_layer(int layer) {
    const i64 all_units = net_.widths[layer + 1], all_inputs = net_.widths[layer] + 1;
    const i64 most_inputs = std::min(all_inputs, std::max(plan_.held / 2, plan_.held - all_units));
    const i64 most_units = plan_.held - most_inputs;
    for (i64 unit = 0; unit < all_units; unit += most_units) {
      for (i64 input = 0; input < all_inputs; input += most_inputs) {
        const i64 units = std::min(most_units, all_units - unit);
        const i64 inputs = std::min(most_inputs, all_inputs - input);
        if (!takes(units * inputs)) continue;
        tabulate({first_input_row(net_, layer) + input, inputs, row(units)},
                 {first_delta_row(net_, layer) + unit, units, held_});
        for (i64 pair = 0; pair < units * inputs; pair += plan_.batch) {
          const i64 count = std::min(plan_.batch, units * inputs - pair);
          over_rows(ProductRows<T>{d_, held_, row(units), pair, inputs, batch_}, count,
                    GRADVAR_DISPATCH(product_runs<T>));
          add_rows(batch_, count, RowKind::kParameter);
        }
      }
    }
  }

 private:
  T* row(i64 index) const { return held_ + (index << d_); }

  // Whether the next `count` rows are this shard's.
  bool takes(i64 count) {
    const double place = static_cast<double>(passed_) / rows_ * plan_.shards;
    passed_ += count;
    if (static_cast<i64>(place) != plan_.shard) return false;
    call_.report_as(place - plan_.shard);
    return true;
  }

  void tabulate(const Rows& inputs, const Rows& deltas) {
    const Call::Scope scope(call_);
    const Tap tap{1LL << d_, inputs, deltas, nullptr, std::ldexp(1.0, -d_), false, plan_.centred};
    evaluate<T>(call_, net_, {nullptr, 0, 1LL << d_}, {nullptr, 1, nullptr, tap});
  }

  template <class Job>
  void over_rows(const Job& job, i64 rows, void (*kernel)(const Job&, i64, i64)) {
    if (d_ < kLeastRunBits) return for_each(call_, job, rows << d_);
    for_each_row(call_, job, (rows << d_) / run_length(d_), run_length(d_), kernel);
  }

  void add_rows(T* rows, i64 count, RowKind kind, const Units<T>& units = {}) {
    const Call::Scope scope(call_);
    fwht::transform_rows(call_, rows, count, d_);
    over_rows(AddSquares<T>{d_, net_.encoding, kind, units, rows, count, spectrum_}, 1,
              GRADVAR_DISPATCH(square_runs<T>));
  }

  Call& call_;
  const Network& net_;
  const SpectrumPlan& plan_;
  double* spectrum_;
  int d_;
  T *held_, *batch_;
  i64 rows_, passed_ = 0;  // to transform, over all shards
};

}  // namespace

template <class T>
void add_spectrum(Call& call, const Network& net, const SpectrumPlan& plan, double* spectrum) {
  call.report_as(0);
  if (plan.shard == 0) product::clear(call, spectrum, sizeof(double) << net.widths[0]);
  Spectrum<T> steps(call, net, plan, spectrum);
  if (is_one_relu_layer(net)) return steps.add_relu_layer();
  steps.add_first_layer();
  for (int layer = 1; layer < net.layers; ++layer) steps.add_layer(layer);
}

template void add_spectrum<float>(Call&, const Network&, const SpectrumPlan&, double*);
template void add_spectrum<double>(Call&, const Network&, const SpectrumPlan&, double*);

}  // namespace gradvar::parity
