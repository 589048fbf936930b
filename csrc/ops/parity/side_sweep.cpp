#include "ops/parity/side_sweep.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gradvar::parity {
namespace {

// Fewer units per chunk give a finer step; more spend less on widening the sums.
constexpr int kChunkUnits = 96;
constexpr int kProbes = 31;

}  // namespace

template <class T>
SideSweep<T>::SideSweep(Call& call, const Network& net, Subcube cube) : net_(net), cube_(cube) {
  const int row_bits = std::min(kRowBits, cube.bits - kColumnBits);
  groups_ = 1LL << (std::min(cube.bits - kColumnBits, kPassRowBits) - row_bits);
  team_ = call.team(groups_);
  tables_.network = &net_;
  tables_.d = net.widths[0];
  tables_.rows = 1 << row_bits;
  tables_.encoding = net.encoding;

  // The weights may not be read yet, so this allows for the padding of either sign.
  const i64 units = round_up(net.widths[1], kUnitAlignment) + kUnitAlignment;
  tables_.numbers = call.reserve<int>(units);
  tables_.chunks = call.reserve<Chunk>(units / kChunkUnits + 2);
  tables_.weights = call.reserve<double>(units * tables_.d);
  tables_.middle = call.reserve<double>(units * kRows);
  for (double** table : {&tables_.biases, &tables_.magnitudes, &tables_.floors, &tables_.spans}) {
    *table = call.reserve<double>(units);
  }
  tables_.head = call.reserve<T>(units);
  tables_.head_squared = call.reserve<T>(units);
  tables_.windows = call.reserve<T>(units);
  tables_.residue_windows = call.reserve<T>(units);
  tables_.residues =
      call.reserve<Word<T>>(units * (kFieldRows + tables_.d - kColumnBits - row_bits + 1));
  tables_.low = call.reserve<T>(units * kColumns);
  tables_.levels = call.reserve<short>(units * kColumns);
  top_ = call.reserve_per_thread<double>(team_, units);
  cuts_ = call.reserve_per_thread<T>(team_, units * kRows);
  thresholds_ = call.reserve_per_thread<int>(team_, units * kRows);
  limbs_ = call.reserve_per_thread<Limb>(team_, exact_scratch_limbs<T>(net));
  reordered_ = call.reserve<T>(units * tables_.d);
  group_norms_ = call.reserve<GroupNorms>(groups_);
  unit_totals_ = call.reserve<double>(units);
  whole_rows_ = call.reserve<unsigned short>(groups_ * kRows);
  whole_row_ones_ = call.reserve<unsigned char>(groups_ * kRows);
}

// The coordinates that move p least become the columns. Most rows then lie nearly on one side.
template <class T>
bool SideSweep<T>::probe() {
  const i64 d = tables_.d, units = net_.widths[1];
  const T *weights = static_cast<const T*>(net_.weights[0]),
          *head = static_cast<const T*>(net_.weights[1]);
  T inputs[64][kProbes + 1] = {}, slopes[64][kProbes + 1] = {}, outputs[kProbes + 1] = {};
  for (u64 probe = 0; probe < kProbes; ++probe) {
    const u64 point = cube_.corner + ((probe + 1) * 0x9e3779b97f4a7c15 >> (64 - cube_.bits));
    for (i64 i = 0; i < d; ++i) inputs[i][probe] = input_value(net_.encoding, point >> i & 1);
  }
  for (i64 unit = 0; unit < units; ++unit) {
    T z[kProbes + 1], gates[kProbes + 1];
    std::fill_n(z, kProbes + 1, static_cast<const T*>(net_.biases[0])[unit]);
    for (i64 i = 0; i < d; ++i) {
      for (int p = 0; p <= kProbes; ++p) z[p] += weights[unit * d + i] * inputs[i][p];
    }
    for (int p = 0; p <= kProbes; ++p) outputs[p] += z[p] * (gates[p] = head[unit] * (z[p] > 0));
    for (i64 i = 0; i < d; ++i) {
      for (int p = 0; p <= kProbes; ++p) slopes[i][p] += weights[unit * d + i] * gates[p];
    }
  }

  double effects[64] = {};
  int order[64];
  for (i64 i = 0; i < d; ++i) {
    for (int p = 0; p < kProbes; ++p) effects[i] += lesser<double>(std::abs(slopes[i][p]), 1e300);
  }
  std::iota(order, order + d, 0);
  std::sort(order, order + cube_.bits,
            [&](int a, int b) { return std::pair(effects[a], a) < std::pair(effects[b], b); });
  for (i64 unit = 0; unit < units; ++unit) {
    for (i64 i = 0; i < d; ++i) reordered_[unit * d + i] = weights[unit * d + order[i]];
  }
  net_.weights[0] = reordered_;
  const T bias = *static_cast<const T*>(net_.biases[1]);
  return 2 * std::count_if(outputs, outputs + kProbes,
                           [&](T p) { return std::abs(p + bias) < 1; }) >
         kProbes;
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
  tabulate(weights + kColumnBits, net_.encoding, __builtin_ctz(tables_.rows), sums);
  for (int row = 0; row < tables_.rows; ++row) tables_.middle[row * units + slot] = sums[row];
  tabulate(weights, net_.encoding, kColumnBits, sums);
  const Unit<T> own{weights, tables_.biases[slot], int(d), net_.encoding};
  const Doubt doubt = doubt_of<double, T>(own);
  tables_.windows[slot] = static_cast<T>(doubt.window);
  fill_residues(residues_of(own, doubt), slot);
  for (int x = 0; x < kColumns; ++x)
    tables_.low[x * units + slot] = static_cast<T>(sums[x] - doubt.lowering);

  const auto [least, greatest] = std::minmax_element(sums, sums + kColumns);
  const double size = tables_.magnitudes[slot] = std::abs(head);
  tables_.floors[slot] = size * *least;
  tables_.spans[slot] = size * (*greatest - *least);
}

template <class T>
void SideSweep<T>::fill_residues(const Residues& residues, int slot) {
  const int row_bits = __builtin_ctz(tables_.rows);
  u64 rows[kFieldRows + 64] = {}, *next = rows + kFieldRows;
  tabulate(residues.weights, net_.encoding, kStripBits, rows);
  tabulate(residues.weights + kStripBits, net_.encoding, kColumnBits - kStripBits, rows + kStrip);
  tabulate(residues.weights + kColumnBits, net_.encoding, row_bits, rows + kStrip + kStrips);
  next = std::copy(residues.weights + kColumnBits + row_bits, residues.weights + tables_.d, next);
  *next++ = residues.bias;
  for (i64 row = 0; row < next - rows; ++row)
    tables_.residues[row * tables_.units + slot] = static_cast<Word<T>>(rows[row]);
  const bool settles = residues.bits_needed <= int{8 * sizeof(T)};
  tables_.residue_windows[slot] = settles ? tables_.windows[slot] : -1;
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
      if ((head[unit] < 0) == (sign < 0)) tables_.numbers[used++] = unit;
    }
    const int live = used;
    while (used % kUnitAlignment) tables_.numbers[used++] = -1;
    // Of even sizes, which gives the least error for their number.
    for (int at = first, left = int(ceil_div(used - first, kChunkUnits)); left > 0; --left) {
      const int count = int(round_up(ceil_div(used - at, left), kUnitAlignment));
      tables_.chunks[tables_.chunk_count++] = {at, count, std::min(count, live - at), 1.0 * sign,
                                               0};
      at += count;
    }
  }
  tables_.units = used;

  Team team = team_;
  team.progress_to = team.progress_from;
  parallel_for(team, tables_.chunk_count, [&](i64 index, const Worker&) {
    Chunk& chunk = tables_.chunks[index];
    for (int j = chunk.first; j < chunk.first + chunk.count; ++j) fill_unit(tables_.numbers[j], j);
    quantise(chunk);
  });

  // Each unit is off by at most half a step. Every float32 operation on the way adds at most 2^-24
  // of `reach`, which bounds all partial sums.
  double margin = 0, reach = 1 + std::abs(tables_.output_bias);
  for (int c = 0; c < tables_.chunk_count; ++c) {
    margin += tables_.chunks[c].live * tables_.chunks[c].step / 2;
  }
  for (i64 j = 0; j < used; ++j) {
    double inputs = std::abs(tables_.biases[j]);
    for (i64 i = 0; i < tables_.d; ++i) inputs += std::abs(tables_.weights[i * used + j]);
    reach += 4 * tables_.magnitudes[j] * inputs;
  }
  margin += (2 * tables_.chunk_count + 8) * 0x1p-24 * reach;
  tables_.margin = reach < 1e37 ? static_cast<float>(margin) : INFINITY;
  tables_.output_error =
      output_error<T>(net_, std::min(64, used / 2) + 8 + (sizeof(T) == 8) * used);
}

template <class T>
double SideSweep<T>::pass_norms(u64 corner, bool inside) {
  const auto kernel = GRADVAR_DISPATCH(sweep_group<T>);
  parallel_for(team_, groups_, [&](i64 group, const Worker& worker) {
    const SweepScratch<T> scratch{own(top_, worker), own(cuts_, worker), own(thresholds_, worker),
                                  own(limbs_, worker)};
    group_norms_[group] =
        kernel(tables_, scratch, corner + group * tables_.rows * kColumns, cube_.corner, inside);
  });
  double total = 0;
  RowList list{corner, whole_rows_, whole_row_ones_, 0};
  for (i64 group = 0; group < groups_; ++group) {
    total += group_norms_[group].sum;
    for (unsigned rows = group_norms_[group].whole_rows; rows; rows &= rows - 1) {
      whole_rows_[list.count] =
          static_cast<unsigned short>(group * tables_.rows + __builtin_ctz(rows));
      whole_row_ones_[list.count] =
          static_cast<unsigned char>(__builtin_popcount(whole_rows_[list.count]));
      ++list.count;
    }
  }
  if (list.count == 0) return total;
  team_.progress_from = team_.progress_to;
  const auto totals = GRADVAR_DISPATCH(row_totals<T>);
  parallel_for(team_, net_.widths[1],
               [&](i64 unit, const Worker&) { unit_totals_[unit] = totals(net_, unit, list); });
  return std::accumulate(unit_totals_, unit_totals_ + net_.widths[1],
                         total + list.count * kColumns);
}

template <class T>
double SideSweep<T>::norms(bool inside, double done) {
  team_.progress_from = done;
  fill_tables();
  const i64 size = groups_ * tables_.rows * kColumns, passes = (1LL << cube_.bits) / size;
  double total = 0;
  for (i64 pass = 0; pass < passes; ++pass) {
    team_.progress_from = done + (1 - done) * pass / passes;
    team_.progress_to = done + (1 - done) * (pass + 1) / passes;
    total += pass_norms(cube_.corner + pass * size, inside);
  }
  return total;
}

template class SideSweep<float>;
template class SideSweep<double>;

}  // namespace gradvar::parity
