#include "ops/parity/side_sweep.h"

#include <algorithm>
#include <cmath>

namespace gradvar::parity {
namespace {

// Fewer units per chunk give a finer step; more spend less on widening the sums.
constexpr int kChunkUnits = 96;
constexpr i64 kMaxTasks = 4096;

// sums[x] = what the `bits` coordinates from `from` on add to a unit when they spell x.
template <class T>
void tabulate(const T* weights, Encoding encoding, int from, int bits, double* sums) {
  sums[0] = 0;
  for (int i = 0; i < bits; ++i) {
    const double weight = weights[from + i];
    for (int x = 0; x < 1 << i; ++x) {
      sums[x + (1 << i)] = sums[x] + input_value(encoding, true) * weight;
      sums[x] += input_value(encoding, false) * weight;
    }
  }
}

}  // namespace

template <class T>
SideSweep<T>::SideSweep(Call& call, const Network& net, Subcube cube) : net_(net), cube_(cube) {
  const int row_bits = std::min(kRowBits, cube.bits - kColumnBits);
  groups_ = 1LL << (cube.bits - kColumnBits - row_bits);
  tasks_ = std::min(groups_, kMaxTasks);
  team_ = call.team(tasks_);
  tables_.d = net.widths[0];
  tables_.rows = 1 << row_bits;
  tables_.encoding = net.encoding;

  // The weights may not be read yet, so this allows for the padding of either sign.
  const i64 units = round_up(net.widths[1], kUnitAlignment) + kUnitAlignment;
  units_by_slot_ = call.reserve<int>(units);
  tables_.chunks = call.reserve<Chunk>(units / kChunkUnits + 2);
  tables_.weights = call.reserve<double>(units * tables_.d);
  tables_.middle = call.reserve<double>(units * kRows);
  for (double** table : {&tables_.biases, &tables_.magnitudes, &tables_.floors, &tables_.spans}) {
    *table = call.reserve<double>(units);
  }
  tables_.head = call.reserve<T>(units);
  tables_.head_squared = call.reserve<T>(units);
  tables_.low = call.reserve<T>(units * kColumns);
  tables_.levels = call.reserve<short>(units * kColumns);
  top_ = call.reserve_per_thread<double>(team_, units);
  high_ = call.reserve_per_thread<T>(team_, units * kRows);
  thresholds_ = call.reserve_per_thread<int>(team_, units * kRows);
  task_totals_ = call.reserve<double>(tasks_);
}

// A negative `unit` is padding.
template <class T>
void SideSweep<T>::fill_unit(int unit, int slot) {
  const T zeros[64] = {};
  const i64 d = tables_.d, units = tables_.units;
  const T* weights = unit < 0 ? zeros : static_cast<const T*>(net_.weights[0]) + unit * d;
  const T head = unit < 0 ? 0 : static_cast<const T*>(net_.weights[1])[unit];
  tables_.biases[slot] = unit < 0 ? 0 : static_cast<const T*>(net_.biases[0])[unit];
  tables_.head[slot] = head;
  tables_.head_squared[slot] = head * head;
  for (i64 i = 0; i < d; ++i) tables_.weights[i * units + slot] = weights[i];

  double sums[kColumns];
  tabulate(weights, net_.encoding, kColumnBits, __builtin_ctz(tables_.rows), sums);
  for (int row = 0; row < tables_.rows; ++row) tables_.middle[row * units + slot] = sums[row];
  tabulate(weights, net_.encoding, 0, kColumnBits, sums);
  for (int x = 0; x < kColumns; ++x) tables_.low[x * units + slot] = static_cast<T>(sums[x]);

  const auto [least, greatest] = std::minmax_element(sums, sums + kColumns);
  const double size = tables_.magnitudes[slot] = std::abs(head);
  tables_.floors[slot] = size * *least;
  tables_.spans[slot] = size * (*greatest - *least);
}

// The step is as fine as lets each level fit in 15 bits and their sum in 16, rounding included.
template <class T>
void SideSweep<T>::quantise(Chunk& chunk) {
  const i64 units = tables_.units;
  double total = 0, widest = 0;
  for (int j = chunk.first; j < chunk.first + chunk.count; ++j) {
    total += tables_.spans[j];
    widest = std::max(widest, tables_.spans[j]);
  }
  chunk.step = std::max({total / (65535 - chunk.count), widest / 32766, 1e-30});
  const double per_step = 1 / chunk.step;
  for (int x = 0; x < kColumns; ++x) {
    const int word = x % (kColumns / 2);
    short* levels = tables_.levels +
                    2 * (word / kPanelWords * units * kPanelWords + word % kPanelWords) +
                    x / (kColumns / 2);
    for (i64 j = chunk.first; j < chunk.first + chunk.count; ++j) {
      const double level = tables_.magnitudes[j] * tables_.low[x * units + j] - tables_.floors[j];
      const double clamped = greater(lesser(level, tables_.spans[j]) * per_step, 0.0);
      levels[j * 2 * kPanelWords] = static_cast<short>(clamped + 0.5);
    }
  }
}

template <class T>
void SideSweep<T>::fill_tables() {
  const T* head = static_cast<const T*>(net_.weights[1]);
  tables_.output_bias = *static_cast<const T*>(net_.biases[1]);
  int used = 0;
  for (const int sign : {1, -1}) {
    const int first = used;
    for (int unit = 0; unit < net_.widths[1]; ++unit) {
      if ((head[unit] < 0) == (sign < 0)) units_by_slot_[used++] = unit;
    }
    while (used % kUnitAlignment) units_by_slot_[used++] = -1;
    for (int at = first; at < used; at += kChunkUnits) {
      tables_.chunks[tables_.chunk_count++] = {at, std::min(kChunkUnits, used - at), 1.0 * sign, 0};
    }
  }
  tables_.units = used;

  Team team = team_;
  team.progress_to = team.progress_from;
  parallel_for(team, tables_.chunk_count, [&](i64 index, const Worker&) {
    Chunk& chunk = tables_.chunks[index];
    for (int j = chunk.first; j < chunk.first + chunk.count; ++j) fill_unit(units_by_slot_[j], j);
    quantise(chunk);
  });

  // Each unit is off by at most half a step. Every float32 operation on the way adds at most 2^-24
  // of `reach`, which bounds all partial sums.
  double margin = 0, reach = 1 + std::abs(tables_.output_bias);
  for (int c = 0; c < tables_.chunk_count; ++c) {
    margin += tables_.chunks[c].count * tables_.chunks[c].step / 2;
  }
  for (i64 j = 0; j < used; ++j) {
    double inputs = std::abs(tables_.biases[j]);
    for (i64 i = 0; i < tables_.d; ++i) inputs += std::abs(tables_.weights[i * used + j]);
    reach += 4 * tables_.magnitudes[j] * inputs;
  }
  margin += (2 * tables_.chunk_count + 8) * 0x1p-24 * reach;
  tables_.margin = reach < 1e37 ? static_cast<float>(margin) : INFINITY;
}

template <class T>
double SideSweep<T>::norms(bool inside, double done) {
  const auto kernel = GRADVAR_DISPATCH(sweep_group<T>);
  team_.progress_from = done;
  fill_tables();
  const i64 groups_per_task = groups_ / tasks_;
  parallel_for(team_, tasks_, [&](i64 task, const Worker& worker) {
    const SweepScratch<T> scratch{own(top_, worker), own(high_, worker), own(thresholds_, worker)};
    double total = 0;
    for (i64 group = 0; group < groups_per_task; ++group) {
      const u64 corner = cube_.corner + (task * groups_per_task + group) * tables_.rows * kColumns;
      total += kernel(tables_, scratch, corner, cube_.corner, inside);
      if (!keep_going(worker, (group + 1.0) / groups_per_task)) break;
    }
    task_totals_[task] = total;
  });
  double total = 0;
  for (i64 task = 0; task < tasks_; ++task) total += task_totals_[task];
  return total;
}

template class SideSweep<float>;
template class SideSweep<double>;

}  // namespace gradvar::parity
