// Any network: a tile of points goes forward and backward through every layer while it is in cache.
//
// Matrices are [unit][point], so lanes run across points and no sum is horizontal. No per-sample
// gradient is formed: a layer adds |delta|^2 (|input|^2 + 1).
//
// Weights and taps are of type W. The last hidden layer and the way back are in T, and the layers
// before it in F. With kinks F is float64: a bound on float32's error grows by the root of the
// width with each layer, and would soon leave every point in doubt.
#include "ops/parity/cpu.h"
#include "ops/parity/cpu_activations.h"
#include "ops/parity/cpu_doubts.h"

namespace gradvar::GRADVAR_ISA {
namespace {

template <class W, class T, class F>
class Tile {
 public:
  static constexpr int kPoints = kProductColumns<T>;

  Tile(const LayersJob<W>& job, const LayersScratch& scratch, const Worker& worker)
      : job_(job),
        net_(*job.network),
        last_(net_.layers - 1),
        matrices_(static_cast<F*>(scratch.matrices)),
        slopes_(reinterpret_cast<T*>(matrices_ + (kParts + 1LL) * job.widest * kPart)),
        folded_(scratch.column),
        live_(scratch.live),
        worker_(worker),
        doubts_(job, scratch, slopes_) {}

  // Fills output and norm, or else the job's tap, for the points from `first` on. False if the call
  // was cancelled.
  bool evaluate(i64 first, double task_fraction) {
    first_ = first, task_fraction_ = task_fraction;
    if (!forward()) return false;
    if (has_kinks(net_) && !doubts_.settle(first, squares_[last_], output,
                                           [&] { return keep_going(worker_, task_fraction_); })) {
      return false;
    }
    return backward();
  }

  double output[kPoints], norm[kPoints];

 private:
  // A matrix of F has this many points.
  static constexpr int kPart = kProductColumns<F>, kParts = kPoints / kPart;
  static_assert(kRowSlack >= kProductRows - 1);

  const W* weights(int layer) const { return static_cast<const W*>(net_.weights[layer]); }
  const W* biases(int layer) const { return static_cast<const W*>(net_.biases[layer]); }

  // A ReLU unit that is inactive at all of a tile's points takes no part in its products. Among
  // consecutive points that is a quarter of them or so.
  u64* live_of(int layer) const { return live_ + first_delta_row(net_, layer) / 64 + layer; }

  bool forward() {
    const i64 matrix = i64{job_.widest} * kPart;
    F *values[kParts], *spare = matrices_ + kParts * matrix;
    fold_shared_coordinates();
    for (int part = 0; part < kParts; ++part) {
      values[part] = matrices_ + part * matrix;
      load_inputs(net_, job_.points, first_ + part * kPart, varying_, values[part],
                  squares_[0] + part * kPart);
      keep_inputs(0, 0, varying_, part * kPart, values[part]);
    }
    for (double& each : output) each = *biases(last_);
    for (u64 *word = live_, *end = live_of(last_); word < end; ++word) *word = 0;
    const bool has_doubts = has_kinks(net_);
    if (has_doubts) doubts_.start_tile();
    for (int layer = 0; layer < last_ - (kParts > 1); ++layer) {
      const double window = has_doubts ? doubts_.start_layer(layer, squares_[layer]) : -1;
      for (int part = 0; part < kParts; ++part) {
        if (!hidden_layer<F>(layer, part * kPart, values[part], spare, window)) return false;
        F* const used = values[part];
        values[part] = spare, spare = used;
      }
    }
    if constexpr (kParts > 1) {
      T* const narrow = reinterpret_cast<T*>(spare);
      for (i64 i = 0; i < net_.widths[last_ - 1]; ++i) {
        GRADVAR_UNROLL for (int p = 0; p < kPoints; p += kLanes<F>) {
          const Vector<F> wide = load(values[p / kPart] + i * kPart + p % kPart);
          store(narrow + i * kPoints + p, __builtin_convertvector(wide, Vector<T, kLanes<F>>));
        }
      }
      for (int part = 0; part < kParts; ++part) wide_inputs_[part] = values[part];
      const double window = doubts_.start_narrow_layer(squares_[last_ - 1], wide_inputs_);
      return hidden_layer<T>(last_ - 1, 0, narrow, nullptr, window);
    }
    for (i64 i = 0; last_ == 0 && i < net_.widths[0]; ++i) {
      for (int p = 0; p < kPart; ++p) output[p] += 1.0 * weights(0)[i] * values[0][i * kPart + p];
    }
    return true;
  }

  // Consecutive points differ only in their lowest few coordinates, and the others go into the
  // first layer's biases.
  void fold_shared_coordinates() {
    const i64 d = net_.widths[0], units = net_.widths[1];
    const Points& points = job_.points;
    const bool tapped = job_.tap.inputs.count > 0 && job_.tap.inputs.first < d;
    const bool folds = !points.listed && last_ >= kParts && points.count >= kPoints && !tapped;
    varying_ = folds ? __builtin_ctz(kPoints) : static_cast<int>(d);
    if (varying_ == d) return;
    double* const folded = folded_;
    for (i64 unit = 0; unit < units; ++unit) folded[unit] = biases(0)[unit];
    for (i64 i = varying_; i < d; ++i) {
      const double input = input_value(net_.encoding, (points.first + first_) >> i & 1);
      const W* column = weights(0) + i;
      for (i64 unit = 0; input != 0 && unit < units; ++unit)
        folded[unit] += input * column[unit * d];
    }
  }

  // For the points from `at` on. The last hidden layer's values go into the output and not to
  // `next`.
  template <class V>
  bool hidden_layer(int layer, int at, const V* inputs, V* next, double window) {
    const i64 units = net_.widths[layer + 1], depth = net_.widths[layer];
    const double* folded = layer == 0 && varying_ < depth ? folded_ : nullptr;
    const W* bias = biases(layer);
    for (int p = at; p < at + kProductColumns<V>; ++p) squares_[layer + 1][p] = 0;
    for (i64 first = 0; first < units; first += kUnitRun) {
      const i64 end = lesser(units, first + kUnitRun);
      alignas(64) V unkept[kUnitRun * kProductColumns<V>];
      V* const z = layer == last_ - 1 ? unkept : next + first * kProductColumns<V>;
      Units run;
      for (i64 unit = first; unit < end; ++unit) run.numbers[run.count++] = static_cast<int>(unit);
      const u64* live = layer ? live_of(layer - 1) : nullptr;
      folded ? multiply_rows(weights(layer), folded, run, depth, varying_, live, inputs, z)
             : multiply_rows(weights(layer), bias, run, depth, depth, live, inputs, z);
      switch (net_.activation) {
        case Activation::kRelu:
          activate_run<Activation::kRelu>(layer, first, end, at, z, window);
          break;
        case Activation::kTanh:
          activate_run<Activation::kTanh>(layer, first, end, at, z, window);
          break;
        case Activation::kSigmoid:
          activate_run<Activation::kSigmoid>(layer, first, end, at, z, window);
          break;
        default:
          activate_run<Activation::kGelu>(layer, first, end, at, z, window);
      }
      keep_inputs(layer + 1, first, end, at, z);
      if (!poll(depth)) return false;
    }
    return true;
  }

  // Turns the pre-activations of some units into their values.
  template <Activation Kind, class V>
  __attribute__((noinline)) void activate_run(int layer, i64 first, i64 end, int at, V* z,
                                              double window) {
    if constexpr (sizeof(W) == sizeof(F) || Kind == Activation::kRelu) {  // only that is widened
      T* slopes = slopes_ + (first_delta_row(net_, layer) + first) * kPoints + at;
      const W* head = layer == last_ - 1 ? weights(last_) : nullptr;
      const Vector<V> windows = splat(static_cast<V>(window));
      ColumnSums<V> squares, outputs;
      constexpr u64 kAllLanes = (1 << kLanes<V>)-1;
      u64 doubted[kUnitRun], doubted_units = 0, live = 0;
      for (int r = 0; r < end - first; ++r, z += kProductColumns<V>, slopes += kPoints) {
        Vector<V> sums[kProductVectors];
        GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) sums[v] = load(z + v * kLanes<V>);
        bool is_live = true;
        if constexpr (Kind == Activation::kRelu) {
          Vector<V> nearest = sizes_of<V>(sums[0]), highest = sums[0];
          GRADVAR_UNROLL for (int v = 1; v < kProductVectors; ++v) {
            nearest = nearest_inactive<V>(nearest, sizes_of<V>(sums[v]));
            highest = highest > sums[v] ? highest : sums[v];
          }
          is_live = lanes_in_doubt(highest, Vector<V>{}) != kAllLanes;
          if (__builtin_expect(lanes_in_doubt(nearest, windows), 0)) {
            doubted[r] = 0, doubted_units |= 1ULL << r, is_live = true;
            GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) doubted[r] |=
                lanes_in_doubt(sizes_of<V>(sums[v]), windows) << v * kLanes<V>;
          }
        }
        live |= u64{is_live} << r;
        const V weight = head ? head[first + r] : 0;
        GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) {
          const auto [value, slope] = activate<Kind, V>(sums[v]);
          store(z + v * kLanes<V>, value);
          store(slopes + v * kLanes<V>, __builtin_convertvector(slope, Vector<T, kLanes<V>>));
          squares.of[v] += value * value;
          outputs.of[v] += weight * value;
        }
      }
      squares.add_to(squares_[layer + 1] + at);
      if (head) outputs.add_to(output + at);
      u64* const words = live_of(layer) + first / 64;
      words[0] |= live << first % 64;
      if (first % 64 + end - first > 64) words[1] |= live >> (64 - first % 64);
      for (; doubted_units; doubted_units &= doubted_units - 1) {
        const int r = __builtin_ctzll(doubted_units);
        doubts_.add(layer, first + r, doubted[r] << at);
      }
    }
  }

  // Each layer's slopes become its deltas.
  bool backward() {
    const Tap& tap = job_.tap;
    for (int p = 0; p < kPoints; ++p) norm[p] = squares_[last_][p] + 1;
    T point_weights[kPoints];
    if (tap.stride) {
      for (int p = 0; p < kPoints; ++p) {
        const i64 point = lesser(first_ + p, job_.points.count - 1);
        point_weights[p] = static_cast<T>(weight_of(tap, net_.loss, job_.points, point, output[p]));
      }
      keep<T>(tap.deltas, first_delta_row(net_, last_), 1, 0,
              [&](i64, int p) { return load(point_weights + p); });
    }
    const W* head = weights(last_);
    for (int layer = last_ - 1; layer >= 0; --layer) {
      const i64 units = net_.widths[layer + 1], depth = net_.widths[layer + 2];
      const i64 start = first_delta_row(net_, layer);
      if (tap.stride && tap.deltas.first >= start + units) break;
      T* const slopes = slopes_ + start * kPoints;
      const bool is_top = layer == last_ - 1;
      const u64* live = live_of(layer);
      for (int next = 0; next < units;) {
        Units run;
        while (next < units && run.count < kUnitRun) {
          const int word = next / 64;
          u64 left = live[word] >> next % 64 << next % 64;
          for (; left && run.count < kUnitRun; left &= left - 1)
            run.numbers[run.count++] = 64 * word + __builtin_ctzll(left);
          next = 64 * word + (left ? __builtin_ctzll(left) : 64);
        }
        alignas(64) T sums[kUnitRun * kPoints];
        if (!is_top) {
          multiply_rows(job_.transposed[layer + 1], static_cast<W*>(nullptr), run, depth, depth,
                        live_of(layer + 1), slopes + units * kPoints, sums);
          if (!poll(depth)) return false;
        }
        ColumnSums<T> squares;
        for (int r = 0; r < run.count; ++r) {
          T* const row = slopes + i64{run.numbers[r]} * kPoints;
          const Vector<T> weight = splat<T>(is_top ? head[run.numbers[r]] : 0);
          GRADVAR_UNROLL for (int p = 0; p < kPoints; p += kLanes<T>) {
            const Vector<T> delta =
                load(row + p) * (is_top ? weight : load(sums + r * kPoints + p));
            if (layer || tap.stride) store(row + p, delta);
            squares.of[p / kLanes<T>] += delta * delta;
          }
        }
        T deltas[kPoints];
        store(deltas, squares);
        for (int p = 0; p < kPoints; ++p) norm[p] += deltas[p] * (squares_[layer][p] + 1);
      }
      keep<T>(tap.deltas, start, units, 0, [&](i64 unit, int p) {
        return load(slopes + unit * kPoints + p) * load(point_weights + p);
      });
    }
    return true;
  }

  // After a run of units: one tile of a very large network takes too long to leave Ctrl-C waiting.
  bool poll(i64 depth) {
    if ((unpolled_ += depth) < 1 << 14) return true;
    unpolled_ = 0;
    return keep_going(worker_, task_fraction_);
  }

  // Writes value(unit, p) to row start + unit of a table, for the rows that the tap asks for and a
  // matrix's worth of points from `at` on.
  template <class V, class Value>
  void keep(const Rows& rows, i64 start, i64 units, int at, Value value) const {
    if (!job_.tap.stride) return;
    const i64 end = lesser(start + units, rows.first + rows.count), first = first_ + at,
              left = job_.points.count - first;
    for (i64 row = greater(start, rows.first); row < end && left > 0; ++row) {
      W* to = static_cast<W*>(rows.data) + (row - rows.first) * job_.tap.stride + first;
      if (left >= kProductColumns<V>) {
        GRADVAR_UNROLL for (int p = 0; p < kProductColumns<V>; p += kLanes<V>)
            store(to + p, __builtin_convertvector(value(row - start, p), Vector<W, kLanes<V>>));
      } else {
        for (int p = 0; p < left; ++p)
          to[p] = static_cast<W>(value(row - start, p - p % kLanes<V>)[p % kLanes<V>]);
      }
    }
  }

  // A layer's inputs from `first` to before `end`, and with the first of them its row of ones.
  template <class V>
  void keep_inputs(int layer, i64 first, i64 end, int at, const V* values) const {
    if (!job_.tap.stride) return;
    const i64 start = first_input_row(net_, layer);
    keep<V>(job_.tap.inputs, start + first, end - first, at,
            [=](i64 unit, int p) { return load(values + unit * kProductColumns<V> + p); });
    keep<V>(job_.tap.inputs, start + net_.widths[layer], first == 0, at,
            [](i64, int) { return splat(V(1)); });
  }

  const LayersJob<W>& job_;
  const Network& net_;
  const int last_;
  F* const matrices_;
  T* const slopes_;  // of each hidden layer in turn
  double* const folded_;
  u64* const live_;
  const Worker& worker_;
  Doubts<W, T> doubts_;
  const F* wide_inputs_[kParts] = {};
  i64 first_ = 0, unpolled_ = 0;
  int varying_ = 0;  // the coordinates that are not folded
  double task_fraction_ = 0;
  double squares_[kMaxLayers][kPoints];  // |input of the layer|^2
};

template <class W, class T, class F>
Sums evaluate_tiles(const LayersJob<W>& job, const LayersScratch& scratch, i64 begin, i64 end,
                    const Worker& worker) {
  constexpr int kPoints = Tile<W, T, F>::kPoints;
  static_assert(kLargestTile % kPoints == 0 && kPoints * sizeof(T) <= kTileBytes);
  const Network& net = *job.network;
  Tile<W, T, F> tile(job, scratch, worker);
  Sums sums{0, 0};
  for (i64 first = begin; first < end; first += kPoints) {
    const double fraction = static_cast<double>(first - begin) / (end - begin);
    if (first % (16 * kLargestTile) == 0 && !keep_going(worker, fraction)) break;
    if (!tile.evaluate(first, fraction)) break;
    if (job.tap.stride) continue;
    Sums part{0, 0};
    for (int p = 0; p < lesser<i64>(kPoints, end - first); ++p) {
      const double signal = slope_squared(net.loss, tile.output[p]) * tile.norm[p];
      if (job.summands) job.summands[first + p] = {signal, tile.norm[p]};
      part.norm += tile.norm[p];
      if (job.points.first + first + p != 0) part.signal += signal;
    }
    sums = {sums.signal + part.signal, sums.norm + part.norm};
  }
  return sums;
}

}  // namespace

template <class T>
Sums evaluate_layers(const LayersJob<T>& job, const LayersScratch& scratch, i64 begin, i64 end,
                     const Worker& worker) {
  const auto evaluate = !has_kinks(*job.network) ? evaluate_tiles<T, T, T>
                        : job.narrows            ? evaluate_tiles<T, T, double>
                                                 : evaluate_tiles<T, double, double>;
  return evaluate(job, scratch, begin, end, worker);
}

template Sums evaluate_layers(const LayersJob<float>&, const LayersScratch&, i64, i64,
                              const Worker&);
template Sums evaluate_layers(const LayersJob<double>&, const LayersScratch&, i64, i64,
                              const Worker&);

}  // namespace gradvar::GRADVAR_ISA
