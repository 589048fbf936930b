// Puts a tile of the blocked path on the true side of every kink. Values have no jump there, so
// only slopes and outputs are corrected.
//
// What float32 leaves in doubt is done again in float64, a unit and a point at a time. What float64
// leaves is marked among the slopes, and settled exactly once the outputs are known.
#pragma once

#include "ops/parity/cpu_exact.h"
#include "ops/parity/cpu_kinks.h"
#include "ops/parity/cpu_tiles.h"

namespace gradvar::GRADVAR_ISA {
namespace {

// Slopes are of type T, in rows of kPoints.
template <class W, class T>
class Doubts {
 public:
  static constexpr int kPoints = kProductColumns<T>, kPart = kProductColumns<double>;

  Doubts(const LayersJob<W>& job, const LayersScratch& scratch, T* slopes)
      : net_(*job.network),
        last_(net_.layers - 1),
        points_(job.points),
        slopes_(slopes),
        column_(scratch.column),
        exact_(net_, scratch.limbs) {
    for (int layer = 0; layer < last_; ++layer) first_rows_[layer] = first_delta_row(net_, layer);
  }

  void start_tile() {
    wide_ = {};
    for (int layer = 0; layer <= last_; ++layer) doubted_[layer] = 0;
  }

  // Before a hidden layer whose inputs have these squared norms. Returns the largest size of a
  // pre-activation in doubt, and -1 if there is none.
  double start_layer(int layer, const double* squares) {
    narrow_ = wide_;
    error_ = next_error(wide_, net_, layer, largest(squares));
    return error_ > 0 ? error_ : -1;
  }

  // The same for the last hidden layer in float32, from inputs in parts of kPart points.
  double start_narrow_layer(const double* squares, const double* const* inputs) {
    start_layer(last_ - 1, squares);
    inputs_ = inputs;
    column_point_ = -1;
    const double roundings = roundings_of_product(net_.widths[last_ - 1]) + 3;
    const double error = next_error<float>(narrow_, net_, last_ - 1, largest(squares), roundings);
    return error > 0 ? error : -1;
  }

  // Takes the points at which a unit is in doubt, after its slopes are written.
  __attribute__((noinline)) void add(int layer, i64 unit, u64 points) {
    T* const slopes = slopes_of(layer, unit);
    for (; points; points &= points - 1) {
      const int p = __builtin_ctzll(points);
      if (sizeof(T) == 4 && layer == last_ - 1) {
        const double z = wide_value(unit, p);
        slopes[p] = z > 0;
        if (!(magnitude(z) <= error_ && error_ > 0)) continue;
      }
      slopes[p] = kInDoubt;
      doubted_[layer] |= 1ULL << p;
    }
  }

  // `squares` are of the last layer's inputs. False if keep_going() was.
  template <class KeepGoing>
  bool settle(i64 first, const double* squares, double* outputs, KeepGoing keep_going) {
    if (net_.loss == Loss::kHinge) doubt_outputs(squares, outputs);
    const i64 present = lesser<i64>(kPoints, points_.count - first);
    u64 left = ~0ULL >> (64 - present);
    // Deep doubts come first, so that points which need the same layers go together.
    int batch[kBatch], count = 0, top = 0;
    for (int layer = last_; layer >= 0; --layer) {
      for (u64 points = doubted_[layer] & left; points; points &= points - 1) {
        if (count == 0) top = layer;
        batch[count++] = __builtin_ctzll(points);
        if (count < kBatch) continue;
        settle_exactly(first, batch, count, top, outputs);
        count = 0;
        if (!keep_going()) return false;
      }
      left &= ~doubted_[layer];
    }
    if (count) settle_exactly(first, batch, count, top, outputs);
    return true;
  }

 private:
  static constexpr int kBatch = ExactPoints<W>::kMost;
  static constexpr T kInDoubt = 2;

  static double largest(const double* squares) {
    Vector<double> lanes{};
    GRADVAR_UNROLL for (int p = 0; p < kPoints; p += kLanes<double>) lanes =
        load(squares + p) > lanes ? load(squares + p) : lanes;
    double most = 0;
    for (int lane = 0; lane < kLanes<double>; ++lane) most = greater(most, lanes[lane]);
    return most;
  }

  T* slopes_of(int layer, i64 unit) const {
    return slopes_ + (first_rows_[layer] + unit) * kPoints;
  }

  // A pre-activation of the last hidden layer, in float64.
  double wide_value(i64 unit, int p) {
    constexpr int kStep = kLanes<double>;
    const i64 depth = net_.widths[last_ - 1];
    if (p != column_point_) {
      const double* inputs = inputs_[p / kPart] + p % kPart;
      for (i64 i = 0; i < depth; ++i) column_[i] = inputs[i * kPart];
      column_point_ = p;
    }
    const W* weights = static_cast<const W*>(net_.weights[last_ - 1]) + unit * depth;
    Vector<double> even{}, odd{};
    i64 i = 0;
    for (; i + 2 * kStep <= depth; i += 2 * kStep) {
      even += load_wide(weights + i) * load(column_ + i);
      odd += load_wide(weights + i + kStep) * load(column_ + i + kStep);
    }
    double z = static_cast<const W*>(net_.biases[last_ - 1])[unit];
    for (; i < depth; ++i) z += weights[i] * column_[i];
    return z + sum(even + odd);
  }

  void doubt_outputs(const double* squares, double* outputs) {
    const double most = largest(squares);
    const i64 units = net_.widths[last_];
    ErrorBound bound = sizeof(T) == 4 ? narrow_ : wide_;
    const double error = sizeof(T) == 4
                             ? next_error<float>(bound, net_, last_, most + 1e-30, kUnitRun + 3)
                             : next_error(bound, net_, last_, most);
    for (int p = 0; p < kPoints; ++p) {
      if (settle_output(net_, outputs[p], error)) continue;
      if (sizeof(T) == 4) {
        double output = *static_cast<const W*>(net_.biases[last_]), own_squares = 0;
        for (i64 unit = 0; unit < units; ++unit) {
          if (slopes_of(last_ - 1, unit)[p] == 0) continue;
          const double value = greater(wide_value(unit, p), 0.0);
          output += static_cast<const W*>(net_.weights[last_])[unit] * value;
          own_squares += value * value;
        }
        outputs[p] = output;
        bound = wide_;
        if (settle_output(net_, outputs[p], next_error(bound, net_, last_, own_squares))) continue;
      }
      doubted_[last_] |= 1ULL << p;
    }
  }

  __attribute__((noinline)) void settle_exactly(i64 first, const int* batch, int count, int top,
                                                double* outputs) {
    double own[kBatch];
    for (int lane = 0; lane < count; ++lane) own[lane] = outputs[batch[lane]];
    exact_.evaluate(
        count, top,
        [&](int lane, int i) {
          return coordinate(points_, net_.widths[0], first + batch[lane], i);
        },
        own,
        [&](int layer, i64 unit) {
          T most = 0;
          for (int lane = 0; lane < count; ++lane)
            most = greater(most, slopes_of(layer, unit)[batch[lane]]);
          return layer < top ? most > 0 : most == kInDoubt;
        },
        [&](int layer, i64 unit, int lane, bool is_active) {
          slopes_of(layer, unit)[batch[lane]] = is_active;
        });
    for (int lane = 0; lane < count; ++lane) outputs[batch[lane]] = own[lane];
  }

  const Network& net_;
  const int last_;
  const Points& points_;
  T* const slopes_;
  double* const column_;  // the last hidden layer's inputs at column_point_
  ExactPoints<W> exact_;
  const double* const* inputs_ = nullptr;
  int column_point_ = -1;
  ErrorBound wide_, narrow_;  // in float64, and with the last hidden layer in float32
  double error_ = 0;          // of the layer at hand, in float64
  i64 first_rows_[kMaxLayers];
  u64 doubted_[kMaxLayers];  // the points with a doubt in each layer
};

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
