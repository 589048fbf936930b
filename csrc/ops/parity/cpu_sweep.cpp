// The hinge loss's sweep of one hidden ReLU layer.
//
// A point's output p matters only through whether |p| < 1. So p is first estimated in 16-bit fixed
// point, where relu(low + high) = max(low, -high) + high costs two instructions for a vector of
// twice as many lanes as float32 has. The estimate has a proven error bound. Only a point within
// that bound of the margin has p worked out in full, and only a point on the wanted side has |g|^2.
#include "cpu/vector.h"
#include "ops/parity/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

constexpr int kWordLanes = kLanes<int>, kWords = kColumns / 2;
constexpr int kTileVectors = kRegisters / 8;

using Estimates = float[kRows][kColumns];

// Fills a row's high and thresholds, and returns the part of p that its columns share.
template <class T>
double prepare_row(const SweepTables<T>& tables, const SweepScratch<T>& scratch, int row) {
  constexpr int kStep = kLanes<double>;
  const i64 offset = static_cast<i64>(row) * tables.units;
  const double *top = scratch.top, *middle = tables.middle + offset;
  const double *magnitudes = tables.magnitudes, *floors = tables.floors, *spans = tables.spans;
  T* const highs = scratch.high + offset;
  int* const thresholds = scratch.thresholds + offset;
  Vector<double> shared{};
  for (int c = 0; c < tables.chunk_count; ++c) {
    const Chunk chunk = tables.chunks[c];
    const double per_step = 1 / chunk.step;
    Vector<double> subtracted{};
    for (int j = chunk.first; j < chunk.first + chunk.count; j += kStep) {
      const Vector<double> high = load(top + j) + load(middle + j), span = load(spans + j);
      store(highs + j, __builtin_convertvector(high, Vector<T, kStep>));
      // |u| relu(z) = max(level, clamp(cut, 0, span)) - min(cut, span), in units of output.
      Vector<double> cut = -(load(magnitudes + j) * high) - load(floors + j);
      cut = cut < span ? cut : span;
      subtracted += cut;
      cut = cut > 0 ? cut : Vector<double>{};
      const auto level = __builtin_convertvector(cut * per_step + 0.5, Vector<int, kStep>);
      store(thresholds + j, level | level << 16);
    }
    shared -= chunk.sign * subtracted;
  }
  return tables.output_bias + sum(shared);
}

// Adds one chunk to the estimates of kTileRows rows and 2 kTileVectors vectors of columns.
template <class T>
GRADVAR_INLINE void estimate_tile(const SweepTables<T>& tables, const int* thresholds,
                                  const Chunk& chunk, int row, int word, Estimates& estimates) {
  const i64 units = tables.units;
  const short* levels[kTileVectors];
  GRADVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const int at = word + v * kWordLanes;
    levels[v] = tables.levels + 2 * (at / kPanelWords * units * kPanelWords + at % kPanelWords);
  }
  thresholds += row * units;
  Vector<unsigned short> sums[kTileRows][kTileVectors] = {};
  for (i64 j = chunk.first; j < chunk.first + chunk.count; ++j) {
    Vector<short> level[kTileVectors];
    GRADVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      level[v] = load(levels[v] + j * 2 * kPanelWords);
    }
    GRADVAR_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const auto threshold = bit_cast<Vector<short>>(splat(thresholds[r * units + j]));
      GRADVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[r][v] += bit_cast<Vector<unsigned short>>(maximum(level[v], threshold));
      }
    }
  }
  const auto scale = static_cast<float>(chunk.sign * chunk.step);
  const auto add = [&](float* to, Vector<unsigned> counts) {
    const auto value = __builtin_convertvector(bit_cast<Vector<int>>(counts), Vector<float>);
    store(to, load(to) + scale * value);
  };
  GRADVAR_UNROLL for (int r = 0; r < kTileRows; ++r) {
    GRADVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const auto pairs = bit_cast<Vector<unsigned>>(sums[r][v]);
      float* to = &estimates[row + r][word + v * kWordLanes];
      add(to, pairs & 0xffff);
      add(to + kWords, pairs >> 16);
    }
  }
}

// Sums in T run over this many units before they move to float64, whatever the layer's width.
template <class T>
constexpr int kRun = 64 * kLanes<T>;

template <class T>
GRADVAR_INLINE double output_at(const SweepTables<T>& tables, const T* high, int column) {
  const T* low = tables.low + static_cast<i64>(column) * tables.units;
  double output = tables.output_bias;
  for (int first = 0; first < tables.units; first += kRun<T>) {
    Vector<T> run{};
    for (int j = first; j < lesser(tables.units, first + kRun<T>); j += kLanes<T>) {
      const Vector<T> z = load(low + j) + load(high + j);
      run += load(tables.head + j) * (z <= 0 ? Vector<T>{} : z);
    }
    output += sum(run);
  }
  return output;
}

// Adds |g|^2 - 1 of `Count` columns of one row to the lanes of `norms`. Lanes run across units.
template <int Count, class T>
GRADVAR_INLINE void add_norms(const SweepTables<T>& tables, const T* high, int row_ones,
                              const int* columns, double* norms) {
  const T* low[Count];
  GRADVAR_UNROLL for (int c = 0; c < Count; ++c) {
    low[c] = tables.low + static_cast<i64>(columns[c]) * tables.units;
  }
  for (int first = 0; first < tables.units; first += kRun<T>) {
    Vector<T> squares[Count] = {}, gates[Count] = {}, run{};
    for (int j = first; j < lesser(tables.units, first + kRun<T>); j += kLanes<T>) {
      const Vector<T> shared = load(high + j), weight = load(tables.head_squared + j);
      GRADVAR_UNROLL for (int c = 0; c < Count; ++c) {
        const Vector<T> z = load(low[c] + j) + shared;
        const auto active = z > 0;
        squares[c] = active ? squares[c] + z * z : squares[c];
        gates[c] = active ? gates[c] + weight : gates[c];
      }
    }
    GRADVAR_UNROLL for (int c = 0; c < Count; ++c) {
      const int ones = row_ones + __builtin_popcount(columns[c]);
      run += squares[c] + gates[c] * T(input_factor(tables.encoding, tables.d, ones));
    }
    accumulate(norms, run);
  }
}

template <class T>
double sweep_row(const SweepTables<T>& tables, const T* high, const float* estimates, u64 corner,
                 u64 skipped, bool inside) {
  int columns[kColumns], count = 0;
  double total = 0;
  for (int first = 0; first < kColumns; first += 64) {
    u64 within = 0, beyond = 0;  // certainly so; an estimate that overflowed is neither
    GRADVAR_UNROLL for (int lane = 0; lane < 64; lane += kLanes<float>) {
      const auto bits = bit_cast<Bits<float>>(load(estimates + first + lane));
      const auto size = bit_cast<Vector<float>>(bits & 0x7fffffff);
      within |= less_bits(size, splat(1 - tables.margin)) << lane;
      beyond |= less_bits(splat(1 + tables.margin), size) << lane;
    }
    u64 wanted = inside ? within : beyond;
    for (u64 unsure = ~(within | beyond); unsure; unsure &= unsure - 1) {
      const int lane = __builtin_ctzll(unsure);
      const double slope = slope_squared(Loss::kHinge, output_at(tables, high, first + lane));
      total += 0 * slope;  // passes on the NaN of an overflow
      wanted |= static_cast<u64>((slope == 1) == inside) << lane;
    }
    if (corner + first == skipped) wanted &= ~1ULL;
    for (; wanted; wanted &= wanted - 1) columns[count++] = first + __builtin_ctzll(wanted);
  }
  if (count == 0) return total;

  double norms[kLanes<T>] = {};
  const int ones = __builtin_popcountll(corner);
  int done = 0;
  for (; done + 4 <= count; done += 4) add_norms<4>(tables, high, ones, columns + done, norms);
  for (; done < count; ++done) add_norms<1>(tables, high, ones, columns + done, norms);
  for (double norm : norms) total += norm;
  return total + count;
}

}  // namespace

template <class T>
double sweep_group(const SweepTables<T>& tables, const SweepScratch<T>& scratch, u64 corner,
                   u64 skipped, bool inside) {
  const i64 units = tables.units;
  constexpr int kVectors = kUnitAlignment / kLanes<double>;
  for (i64 j = 0; j < units; j += kUnitAlignment) {
    Vector<double> top[kVectors];
    GRADVAR_UNROLL for (int v = 0; v < kVectors; ++v) {
      top[v] = load(tables.biases + j + v * kLanes<double>);
    }
    for (int i = kColumnBits + __builtin_ctz(tables.rows); i < tables.d; ++i) {
      const double input = input_value(tables.encoding, corner >> i & 1);
      GRADVAR_UNROLL for (int v = 0; v < kVectors; ++v) {
        top[v] += input * load(tables.weights + i * units + j + v * kLanes<double>);
      }
    }
    GRADVAR_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(scratch.top + j + v * kLanes<double>, top[v]);
    }
  }

  alignas(64) Estimates estimates;
  for (int row = 0; row < tables.rows; ++row) {
    const auto shared = static_cast<float>(prepare_row(tables, scratch, row));
    for (float& estimate : estimates[row]) estimate = shared;
  }
  // Rows innermost: a chunk's levels for one tile of columns then stay in L1.
  for (int c = 0; c < tables.chunk_count; ++c) {
    for (int word = 0; word < kWords; word += kTileVectors * kWordLanes) {
      for (int row = 0; row < tables.rows; row += kTileRows) {
        estimate_tile(tables, scratch.thresholds, tables.chunks[c], row, word, estimates);
      }
    }
  }

  double total = 0;
  for (int row = 0; row < tables.rows; ++row) {
    total += sweep_row(tables, scratch.high + row * units, estimates[row], corner + row * kColumns,
                       skipped, inside);
  }
  return total;
}

template double sweep_group(const SweepTables<float>&, const SweepScratch<float>&, u64, u64, bool);
template double sweep_group(const SweepTables<double>&, const SweepScratch<double>&, u64, u64,
                            bool);

}  // namespace gradvar::GRADVAR_ISA
