// The hinge loss's sweep of one hidden ReLU layer.
//
// A point's output p matters only through whether |p| < 1. So p is first estimated in 16-bit fixed
// point, where relu(low + high) = max(low, -high) + high costs two instructions for a vector of
// twice as many lanes as float32 has. The estimate has a proven error bound. Only a point within
// that bound of the margin has p worked out in full, and only a point on the wanted side has |g|^2.
// A row that is mostly on that side is left to cpu_rows.cpp, less its points on the other side.
#include "ops/parity/cpu.h"
#include "ops/parity/cpu_exact.h"
#include "ops/parity/cpu_wanted.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

constexpr int kWordLanes = kLanes<int>, kWords = kColumns / 2;
constexpr int kTileVectors = kRegisters / 8;

using Estimates = float[kRows][kColumns];

// Fills a row's cuts and thresholds, and returns the part of p that its columns share.
template <class T>
double prepare_row(const SweepTables<T>& tables, const SweepScratch<T>& scratch, int row) {
  constexpr int kStep = kLanes<double>;
  const i64 offset = static_cast<i64>(row) * tables.units;
  const double *top = scratch.top, *middle = tables.middle + offset;
  const double *magnitudes = tables.magnitudes, *floors = tables.floors, *spans = tables.spans;
  T* const cuts = scratch.cuts + offset;
  int* const thresholds = scratch.thresholds + offset;
  Vector<double> shared{};
  for (int c = 0; c < tables.chunk_count; ++c) {
    const Chunk chunk = tables.chunks[c];
    const double per_step = 1 / chunk.step;
    Vector<double> subtracted{};
    for (int j = chunk.first; j < chunk.first + chunk.count; j += kStep) {
      const Vector<double> high = load(top + j) + load(middle + j), span = load(spans + j);
      store(cuts + j, __builtin_convertvector(0 - high, Vector<T, kStep>));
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
  for (i64 j = chunk.first; j < chunk.first + chunk.live; ++j) {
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

// The output in float64.
template <class T>
double careful_output(const SweepTables<T>& tables, const SweepScratch<T>& scratch, int offset) {
  const i64 units = tables.units, column = offset % kColumns, row = offset / kColumns;
  Vector<double> output{};
  for (i64 j = 0; j < units; j += kLanes<double>) {
    Vector<double> z = load(scratch.top + j) + load(tables.middle + row * units + j);
    for (int i = 0; i < kColumnBits; ++i) {
      z += 1.0 * input_value(tables.encoding, column >> i & 1) *
           load(tables.weights + i * units + j);
    }
    output += load_wide(tables.head + j) * positive_part<double>(z);
  }
  return tables.output_bias + sum(output);
}

// Marks the group's points on the wanted side, and lists those whose estimate does not tell.
template <class T>
int mark_estimates(const SweepTables<T>& tables, const Estimates& estimates, bool inside,
                   Marks& marks, unsigned short* unsure) {
  int count = 0;
  for (int first = 0; first < tables.rows * kColumns; first += 64) {
    u64 within = 0, beyond = 0;  // certainly so; an estimate that overflowed is neither
    GRADVAR_UNROLL for (int lane = 0; lane < 64; lane += kLanes<float>) {
      const auto size =
          sizes_of<float>(load(&estimates[first / kColumns][first % kColumns + lane]));
      within |= less_bits(size, splat(1 - tables.margin)) << lane;
      beyond |= less_bits(splat(1 + tables.margin), size) << lane;
    }
    marks[first / kColumns][first % kColumns / 64] = inside ? within : beyond;
    for (u64 left = ~(within | beyond); left; left &= left - 1) {
      unsure[count++] = static_cast<unsigned short>(first + __builtin_ctzll(left));
    }
  }
  return count;
}

// Marks those from their outputs in full. Returns 0, or NaN if one overflowed.
template <class T>
double mark_unsure(const SweepTables<T>& tables, const SweepScratch<T>& scratch, u64 corner,
                   bool inside, const unsigned short* unsure, int count, Marks& marks) {
  constexpr int kTogether = 4;  // to hide the latency of L2 and of a multiply-add
  const i64 units = tables.units;
  const Network& net = *tables.network;
  double overflow = 0;
  const auto mark = [&](int offset, double output) {
    overflow += 0 * output;
    const u64 is_wanted = (__builtin_fabs(output) < 1) == inside;
    marks[offset / kColumns][offset % kColumns / 64] |= is_wanted << offset % 64;
  };
  int tied[ExactPoints<T>::kMost], tie_count = 0;
  double tied_outputs[ExactPoints<T>::kMost];
  const auto settle_ties = [&] {
    ExactPoints<T>(net, scratch.limbs)
        .evaluate(
            tie_count, 1, [&](int lane, int i) -> bool { return (corner + tied[lane]) >> i & 1; },
            tied_outputs, [](int, i64) { return true; }, [](int, i64, int, bool) {});
    for (int lane = 0; lane < tie_count; ++lane) mark(tied[lane], tied_outputs[lane]);
    tie_count = 0;
  };
  for (int done = 0; done < count; done += kTogether) {
    const T *low[kTogether], *cuts[kTogether];
    double outputs[kTogether];
    GRADVAR_UNROLL for (int p = 0; p < kTogether; ++p) {
      const int offset = unsure[lesser(done + p, count - 1)];
      low[p] = tables.low + offset % kColumns * units;
      cuts[p] = scratch.cuts + offset / kColumns * units;
      outputs[p] = tables.output_bias;
    }
    for (i64 first = 0; first < units; first += kRun<T>) {
      Vector<T> runs[kTogether] = {};
      for (i64 j = first; j < lesser(units, first + kRun<T>); j += kLanes<T>) {
        GRADVAR_UNROLL for (int p = 0; p < kTogether; ++p) {
          runs[p] += load(tables.head + j) * positive_part<T>(load(low[p] + j) - load(cuts[p] + j));
        }
      }
      GRADVAR_UNROLL for (int p = 0; p < kTogether; ++p) outputs[p] += sum(runs[p]);
    }
    for (int p = 0; p < lesser(kTogether, count - done); ++p) {
      const int offset = unsure[done + p];
      double output = outputs[p];
      bool is_settled = settle_output(net, output, tables.output_error);
      if (!is_settled && sizeof(T) == 4) {
        output = careful_output(tables, scratch, offset);
        is_settled = settle_output(net, output, output_error<double>(net, net.widths[1] + 4));
      }
      if (is_settled) {
        mark(offset, output);
        continue;
      }
      tied[tie_count] = offset, tied_outputs[tie_count] = output;
      if (++tie_count == ExactPoints<T>::kMost) settle_ties();
    }
  }
  if (tie_count) settle_ties();
  return overflow;
}

}  // namespace

template <class T>
GroupNorms sweep_group(const SweepTables<T>& tables, const SweepScratch<T>& scratch, u64 corner,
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

  Marks marks;
  unsigned short unsure[kRows * kColumns];
  const int unsure_count = mark_estimates(tables, estimates, inside, marks, unsure);
  const double overflow = mark_unsure(tables, scratch, corner, inside, unsure, unsure_count, marks);
  if (corner == skipped) marks[0][0] &= ~1ULL;

  // A row's total costs about as much as 32 points. The one with the skipped point has none.
  unsigned whole_rows = 0, marked_rows = 0;
  for (int row = 0; row < tables.rows; ++row) {
    int count = 0;
    for (u64 word : marks[row]) count += __builtin_popcountll(word);
    if (count > kColumns / 2 + 16 && corner + row * kColumns != skipped) {
      whole_rows |= 1 << row;
      for (u64& word : marks[row]) word = ~word;
      count = kColumns - count;
    }
    marked_rows |= (count > 0) << row;
  }
  const auto norms_of = [&](unsigned rows) {
    return rows ? Wanted<T>(tables, scratch.cuts, corner).total(marks, rows) : 0;
  };
  return {overflow + norms_of(marked_rows & ~whole_rows) - norms_of(marked_rows & whole_rows),
          whole_rows};
}

template GroupNorms sweep_group(const SweepTables<float>&, const SweepScratch<float>&, u64, u64,
                                bool);
template GroupNorms sweep_group(const SweepTables<double>&, const SweepScratch<double>&, u64, u64,
                                bool);

}  // namespace gradvar::GRADVAR_ISA
