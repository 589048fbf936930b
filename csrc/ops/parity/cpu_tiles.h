// Matrices of [unit][point] with one register tile of points to a row, as the blocked path has.
#pragma once

#include "cpu/product.h"
#include "cpu/read.h"
#include "ops/parity/params.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

// A long sum is cut into runs, which keeps the bound on its error small.
constexpr i64 kDepthRun = 128;

GRADVAR_INLINE double roundings_of_product(i64 depth) {
  return static_cast<double>(lesser(depth, kDepthRun) + depth / kDepthRun);
}

// Units that go through a step together: they stay in L1, and their sums in T then move to float64.
constexpr int kUnitRun = 8 * kProductRows;

struct Units {
  int count = 0;
  int numbers[kUnitRun];
};

// Row r of z = the bias of unit r of the list + its row of `matrix` times the inputs. Inputs whose
// bit in `live` is clear are left out. Biases may be null, and z has room for whole register tiles.
template <class W, class T, class Bias>
__attribute__((noinline)) void multiply_rows(const W* matrix, const Bias* biases,
                                             const Units& units, i64 stride, i64 depth,
                                             const u64* live, const T* inputs, T* z) {
  constexpr i64 kPoints = kProductColumns<T>;
  for (int first = 0; first < units.count; first += kProductRows, z += kProductRows * kPoints) {
    const auto unit = [&](int r) { return units.numbers[lesser(first + r, units.count - 1)]; };
    for (i64 start = 0; start < depth; start += kDepthRun) {
      const i64 count = lesser(kDepthRun, depth - start);
      const T* rows[kProductRows];
      alignas(64) T wide[kProductRows][kDepthRun];
      GRADVAR_UNROLL for (int r = 0; r < kProductRows; ++r) {
        const W* row = matrix + unit(r) * stride + start;
        if constexpr (sizeof(W) == sizeof(T)) {
          rows[r] = row;
        } else {  // widening each as it is broadcast would take a port from the multiply-adds
          convert<W>(reinterpret_cast<const char*>(row), sizeof(W),
                     lesser(round_up(count, kLanes<T>), stride - start), wide[r]);
          rows[r] = wide[r];
        }
      }
      Vector<T> sums[kProductRows][kProductVectors];
      for_tile<kProductVectors>(
          [&](int r, int v) { sums[r][v] = splat(biases && !start ? T(biases[unit(r)]) : 0); });
      for (i64 from = 0; from < count; from += 64) {
        u64 left = live ? live[(start + from) / 64] : ~0ULL >> greater(from + 64 - count, 0LL);
        for (; left; left &= left - 1) {
          const i64 k = from + __builtin_ctzll(left);
          multiply_step<T>(sums, [&](int r) { return rows[r][k]; }, inputs + (start + k) * kPoints);
        }
      }
      const auto at = [=](int r, int v) { return z + r * kPoints + v * kLanes<T>; };
      if (start) for_tile<kProductVectors>([&](int r, int v) { sums[r][v] += load(at(r, v)); });
      for_tile<kProductVectors>([&](int r, int v) { store(at(r, v), sums[r][v]); });
    }
  }
}

// A sum over a run of units for each point.
template <class T>
struct ColumnSums {
  Vector<T> of[kProductVectors] = {};

  GRADVAR_MEMBER void add_to(double* totals) const {
    GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v)
        accumulate(totals + v * kLanes<T>, of[v]);
  }
};

// Coordinates 64 * word and on of a point.
GRADVAR_INLINE u64 word_of(const Points& points, int d, i64 point, int word) {
  u64 bits = points.listed ? points.listed[(point >> points.free_bits) * ceil_div(d, 64) + word]
                           : points.first + point;
  for (int k = 0; k < points.free_bits; ++k) {
    const int i = points.free[k] % 64;
    if (points.free[k] / 64 == word) bits = (bits & ~(1ULL << i)) | (u64(point) >> k & 1) << i;
  }
  return d - 64 * word < 64 ? bits & ((1ULL << d % 64) - 1) : bits;
}

// The first `count` coordinates of the points from `first` on, and each point's whole |x|^2. The
// last point also stands for those after it.
template <class T>
void load_inputs(const Network& net, const Points& points, i64 first, int count, T* inputs,
                 double* squares) {
  constexpr int kPoints = kProductColumns<T>, kBits = 8 * sizeof(T);
  const int d = net.widths[0];
  const Vector<T> set = splat<T>(input_value(net.encoding, true)),
                  clear = splat<T>(input_value(net.encoding, false));
  int ones[kPoints] = {};
  for (int start = 0; start < d; start += kBits) {
    Bits<T> words[kProductVectors];
    for (int p = 0; p < kPoints; ++p) {
      const u64 word = word_of(points, d, lesser(first + p, points.count - 1), start / 64);
      const u64 bits = word >> start % 64 & ~0ULL >> (64 - kBits);
      words[p / kLanes<T>][p % kLanes<T>] = bits;
      ones[p] += __builtin_popcountll(bits);
    }
    for (i64 i = start; i < lesser(count, start + kBits); ++i) {
      GRADVAR_UNROLL for (int v = 0; v < kProductVectors; ++v) {
        store(inputs + i * kPoints + v * kLanes<T>, words[v] >> (i - start) & 1 ? set : clear);
      }
    }
  }
  for (int p = 0; p < kPoints; ++p) squares[p] = input_factor(net.encoding, d, ones[p]) - 1;
}

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
