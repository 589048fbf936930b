// |g|^2 at the points of one group that the sweep has marked.
#pragma once

#include "ops/parity/cpu.h"
#include "ops/parity/cpu_kinks.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

using Marks = u64[kRows][kColumns / 64];

// Writes the entries whose bit is set, of 16, and returns how many. There is room for all 16.
GRADVAR_INLINE int append_marked(unsigned marks, const unsigned* entries, unsigned added,
                                 unsigned* to) {
#if defined(__AVX512F__)
  store(to, _mm512_maskz_compress_epi32(marks, bit_cast<__m512i>(load(entries) + added)));
#else
  for (unsigned left = marks; left; left &= left - 1) *to++ = entries[__builtin_ctz(left)] + added;
#endif
  return __builtin_popcount(marks);
}

template <class T>
class Wanted {
 public:
  static constexpr int kMost = 96;  // additions in T before they move to float64

  Wanted(const SweepTables<T>& tables, const T* cuts, u64 corner)
      : tables_(tables), cuts_(cuts), corner_(corner) {}

  // Of the marked points in some rows. A strip of columns at a time keeps its part of `low` in L1.
  double total(const Marks& marks, unsigned rows) {
    // A listed point has its offset, and above that how many of its bits are set.
    const auto listed = [](unsigned offset) { return offset | __builtin_popcount(offset) << 16; };
    unsigned columns[16];
    GRADVAR_UNROLL for (int column = 0; column < 16; ++column) columns[column] = listed(column);
    int count = 0;
    for (int first = 0; first < kColumns; first += kStrip) {
      for (unsigned left = rows; left; left &= left - 1) {
        const int row = __builtin_ctz(left);
        const u64 strip = marks[row][first / 64] >> first % 64;
        GRADVAR_UNROLL for (int at = 0; at < kStrip; at += 16) {
          count += append_marked(strip >> at & 0xffff, columns, listed(row * kColumns + first + at),
                                 listed_ + count);
        }
        if (count > kMost - kStrip) flush(count), count = 0;
      }
    }
    if (count) flush(count);
    for (double norm : norms_) rest_ += norm;
    return rest_;
  }

 private:
  __attribute__((noinline)) void flush(int count) {
    count_ = count;
    const unsigned units = tables_.units;
    const int least = input_factor(tables_.encoding, tables_.d, __builtin_popcountll(corner_));
    const int step = input_factor(tables_.encoding, 0, 1) - input_factor(tables_.encoding, 0, 0);
    for (int p = 0; p < round_up(count, 16); ++p) {  // on vectors
      lows_[p] = listed_[p] % kColumns * units;
      rows_[p] = listed_[p] / kColumns % kRows * units;
      factors_[p] = static_cast<T>(least + step * static_cast<int>(listed_[p] >> 16));
    }
    constexpr int kVectors = kRegisters / 8;
    int j = 0;
    for (; j + kVectors * kLanes<T> <= tables_.units; j += kVectors * kLanes<T>)
      add_units<kVectors>(j);
    if (kVectors > 2 && j + 2 * kLanes<T> <= tables_.units) add_units<2>(j), j += 2 * kLanes<T>;
    if (j < tables_.units) add_units<1>(j);
    rest_ += count_;  // the output's bias
  }

  unsigned offset_of(int p) const { return listed_[p] & 0xffff; }

  // Lanes run across units.
  template <int Vectors>
  GRADVAR_MEMBER void add_units(i64 first) {
    Vector<T> squares[Vectors] = {}, factors[Vectors] = {}, nearest[Vectors], run{};
    GRADVAR_UNROLL for (auto& each : nearest) each = splat(static_cast<T>(infinity()));
    for (int p = 0; p < count_; ++p) {
      const T *low = tables_.low + first + lows_[p], *cuts = cuts_ + first + rows_[p];
      const Vector<T> factor = splat(factors_[p]);
      GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Vector<T> y = load(cuts + v * kLanes<T>) - load(low + v * kLanes<T>);
        const auto active = y < 0;
        squares[v] = active ? squares[v] + y * y : squares[v];
        factors[v] = active ? factors[v] + factor : factors[v];
        nearest[v] = nearest_inactive<T>(nearest[v], y);
      }
    }
    u64 doubted = 0;
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
      const i64 j = first + v * kLanes<T>;
      run += squares[v] + factors[v] * load(tables_.head_squared + j);
      doubted |= lanes_in_doubt(nearest[v], load(tables_.windows + j)) << v * kLanes<T>;
    }
    accumulate(norms_, run);
    if (doubted) add_missed<Vectors>(first, doubted);
  }

  // Where a unit is active by too little to be seen.
  template <int Vectors>
  __attribute__((noinline)) void add_missed(i64 first, u64 doubted) {
    using Signed = decltype(Vector<T>{} < 0);
    const i64 units = tables_.units;
    const Word<T>* const residues = tables_.residues + first;
    Bits<T> shared[Vectors] = {}, ends[Vectors];
    u64 unsettled = 0;
    Vector<T> factors[Vectors] = {}, run{};
    const Word<T>* row = residues + kFieldRows * units;
    for (int i = kColumnBits + __builtin_ctz(tables_.rows); i <= tables_.d; ++i, row += units) {
      const int input = i < tables_.d ? input_value(tables_.encoding, corner_ >> i & 1) : 1;
      GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) shared[v] +=
          static_cast<Word<T>>(input) * load(row + v * kLanes<T>);
    }
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vector<T> windows = load(tables_.residue_windows + first + v * kLanes<T>);
      ends[v] = windows > 0 ? bit_cast<Bits<T>>(windows) + 1 : Bits<T>{};
      unsettled |= lanes_in_doubt(windows, Vector<T>{}) << v * kLanes<T>;
    }
    for (int p = 0; p < count_; ++p) {
      const unsigned offset = offset_of(p);
      const Word<T>*in_strip = residues + offset % kStrip * units,
            *of_strip = residues + (kStrip + offset / kStrip % kStrips) * units,
            *of_row = residues + (kStrip + kStrips + offset / kColumns) * units;
      const T *low = tables_.low + first + lows_[p], *cuts = cuts_ + first + rows_[p];
      const Vector<T> factor = splat(factors_[p]);
      GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) {
        const int at = v * kLanes<T>;
        const Vector<T> y = load(cuts + at) - load(low + at);
        const auto z = load(in_strip + at) + load(of_strip + at) + load(of_row + at) + shared[v];
        // As unsigned integers, negative numbers come after the others.
        const auto near_z = bit_cast<Bits<T>>(y) < ends[v] ? z : Bits<T>{};
        factors[v] = bit_cast<Signed>(near_z) > 0 ? factors[v] + factor : factors[v];
      }
    }
    GRADVAR_UNROLL for (int v = 0; v < Vectors; ++v) run +=
        factors[v] * load(tables_.head_squared + first + v * kLanes<T>);
    accumulate(norms_, run);
    for (doubted &= unsettled; doubted; doubted &= doubted - 1)
      add_missed_one_by_one(first + __builtin_ctzll(doubted));
  }

  // For weights that span too many bits for their residues.
  void add_missed_one_by_one(i64 j) {
    const Unit<T> unit = first_layer_unit<T>(*tables_.network, tables_.numbers[j]);
    for (int p = 0; p < count_; ++p) {
      const T y = cuts_[rows_[p] + j] - tables_.low[lows_[p] + j];
      if (y >= 0 && y <= tables_.windows[j] &&
          is_active(unit, reach_of(unit), bits_of(corner_ + offset_of(p)))) {
        rest_ += 1.0 * tables_.head_squared[j] * factors_[p];
      }
    }
  }

  const SweepTables<T>& tables_;
  const T* cuts_;
  u64 corner_;
  unsigned listed_[kMost] = {}, lows_[kMost], rows_[kMost];  // the last two in their tables
  T factors_[kMost];
  int count_ = 0;
  double norms_[kLanes<T>] = {}, rest_ = 0;
};

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
