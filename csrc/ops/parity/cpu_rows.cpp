// One hidden ReLU unit's part of |g|^2, summed over whole rows of the sweep without visiting them.
//
// In a row, the unit is active at the columns whose part of z lies above one cut. So the columns
// are sorted once, with sums over each tail of them, and a row costs a look-up.
#include "cpu/vector.h"
#include "ops/parity/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace parity;

struct Column {
  double value;
  u64 residue;
  int ones;
};

// Each coordinate doubles the list, by a merge from the top down. Residues order the values that
// are within `window` of each other.
template <class T>
void sort_columns(const T* weights, const u64* residues, double window, Encoding encoding,
                  Column* columns) {
  columns[-1] = {-infinity(), 0, 0};
  columns[0] = {0, 0, 0};
  for (int i = 0; i < kColumnBits; ++i) {
    const bool rises = input_value(encoding, true) * weights[i] >= 0;
    const double low = input_value(encoding, !rises) * weights[i],
                 high = input_value(encoding, rises) * weights[i];
    const u64 low_residue = input_value(encoding, !rises) * residues[i],
              high_residue = input_value(encoding, rises) * residues[i];
    for (int a = (1 << i) - 1, b = a; a >= 0;) {
      const double lower = columns[a].value + low, upper = columns[b].value + high;
      const u64 of_lower = columns[a].residue + low_residue,
                of_upper = columns[b].residue + high_residue;
      const int takes_upper = magnitude(upper - lower) <= window
                                  ? static_cast<i64>(of_upper - of_lower) >= 0
                                  : upper >= lower;
      columns[a + b + 1] = {greater(lower, upper), takes_upper ? of_upper : of_lower,
                            columns[takes_upper ? b : a].ones + (takes_upper == rises)};
      b -= takes_upper;
      a -= 1 - takes_upper;
    }
  }
}

// Between two knots, a row's total is constant + gap (slope + gap count), where the gap reaches
// from the cut up to `origin`. So all three parts are positive, and nothing cancels.
struct Piece {
  double origin, constant, slope, count;
};

class Pieces {
 public:
  // A set bit adds `per_one` to the total of a point where the unit is active.
  Pieces(const Column* columns, double per_one) : least_(columns[0].value) {
    const double top = columns[kColumns - 1].value;
    scale_ = (kBuckets - 1) / greater(top - least_, 1e-300);
    int k = kEnd;
    knots_[k] = infinity(), residues_[k] = 0;
    Piece piece = pieces_[k] = {top, 0, 0, 0};
    for (int i = kColumns - 1; i >= 0; --i) {
      const double value = lesser(columns[i].value, piece.origin), step = piece.origin - value;
      k -= value != knots_[k] || columns[i].residue != residues_[k];
      residues_[k] = columns[i].residue;
      piece = {
          value,
          piece.constant + step * (piece.slope + step * piece.count) + per_one * columns[i].ones,
          piece.slope + 2 * step * piece.count, piece.count + 1};
      pieces_[k] = piece;
      knots_[k] = value;
    }
    knots_[k - 1] = -infinity();
    // Each knot fills on from where the last one ended, in whole vectors.
    for (int filled = 0; k <= kEnd; ++k) {
      const int end = k < kEnd ? bucket(knots_[k]) + 1 : kBuckets;
      do store(firsts_ + filled, splat(static_cast<short>(k)));
      while ((filled += kLanes<short>) < end);
      filled = end;
    }
  }

  int bucket(double value) const {
    return static_cast<int>(lesser(greater((value - least_) * scale_, 0.0), kBuckets - 1.0));
  }

  // The first knot above the cut, unless the bucket holds several below it.
  i64 guess(double cut, int bucket) const {
    return firsts_[bucket] + (knots_[firsts_[bucket]] <= cut);
  }
  double knot(i64 k) const { return knots_[k]; }

  // From the first knot above the cut, goes on down past those that are above it in truth.
  i64 settled(i64 k, double cut, u64 residue, double window) const {
    while (cut - knots_[k - 1] <= window && static_cast<i64>(residues_[k - 1] - residue) > 0) --k;
    return k;
  }
  const Piece& piece(i64 k) const { return pieces_[k]; }

 private:
  static constexpr int kEnd = kColumns + 1, kBuckets = 8192;

  double knots_[kEnd + 1], least_, scale_;
  u64 residues_[kEnd + 1];
  Piece pieces_[kEnd + 1];
  short firsts_[kBuckets + kLanes<short>];
};

// The sum of |x|^2 + 1 over the row's points where the unit is active by too little to be seen, for
// weights that span too many bits for their residues.
template <class T>
__attribute__((noinline)) double missed_factors(const Unit<T>& unit, const Doubt& doubt, u64 corner,
                                                double cut) {
  double columns[kColumns], total = 0;
  tabulate(unit.weights, unit.encoding, kColumnBits, columns);
  for (int x = 0; x < kColumns; ++x) {
    const double y = cut - columns[x];
    if (y >= 0 && y <= doubt.window && is_active(unit, doubt.reach, bits_of(corner + x))) {
      total += input_factor(unit.encoding, unit.d, __builtin_popcountll(corner + x));
    }
  }
  return total;
}

}  // namespace

template <class T>
double row_totals(const Network& net, i64 index, const RowList& list) {
  constexpr int kHalf = kPassRowBits / 2, kPassBits = kColumnBits + kPassRowBits, kBatch = 256;
  const Unit<T> unit = first_layer_unit<T>(net, index);
  const Doubt doubt = doubt_of<double, double>(unit);
  if (!(doubt.reach < 1e300)) return not_a_number();  // the end markers need finite sums

  // In a cube smaller than a pass, the corner may have bits set among those of a row's number.
  const u64 corner = list.corner >> kPassBits << kPassBits,
            first_row = (list.corner - corner) >> kColumnBits;
  T weights[kPassBits] = {};
  for (int i = 0; i < lesser(unit.d, kPassBits); ++i) weights[i] = unit.weights[i];
  double lower[1 << kHalf], upper[1 << kHalf];
  tabulate(weights + kColumnBits, net.encoding, kHalf, lower);
  tabulate(weights + kColumnBits + kHalf, net.encoding, kHalf, upper);
  const double fixed =
      unit.bias + partial_input(unit.weights, net.encoding, corner, kPassBits, unit.d);
  for (double& part : upper) part = doubt.lowering - fixed - part;

  Residues residues = residues_of(unit, doubt);
  const bool has_residues = residues.bits_needed < 64;
  if (!has_residues) residues = {};
  u64 lower_residues[1 << kHalf], upper_residues[1 << kHalf], fixed_residue = residues.bias;
  tabulate(residues.weights + kColumnBits, net.encoding, kHalf, lower_residues);
  tabulate(residues.weights + kColumnBits + kHalf, net.encoding, kHalf, upper_residues);
  for (int i = kPassBits; i < unit.d; ++i)
    fixed_residue += input_value(net.encoding, corner >> i & 1) * residues.weights[i];

  const double head = static_cast<const T*>(net.weights[1])[index];
  const auto factor = [&](int ones) { return input_factor(net.encoding, unit.d, ones); };
  const double per_one = head * head * (factor(1) - factor(0));
  const double least = head * head * factor(__builtin_popcountll(list.corner));
  Column columns[kColumns + 1];
  sort_columns(weights, residues.weights, has_residues ? doubt.window : -1, net.encoding,
               columns + 1);
  const Pieces pieces(columns + 1, per_one);

  double total = 0;
  for (i64 first = 0; first < list.count; first += kBatch) {
    const i64 count = lesser<i64>(kBatch, list.count - first);
    double cuts[kBatch], gates[kBatch], part = 0;
    int buckets[kBatch];
    for (i64 i = 0; i < count; ++i) {
      const u64 row = first_row + list.rows[first + i];
      cuts[i] = upper[row >> kHalf] - lower[row % (1 << kHalf)];
    }
    for (i64 i = 0; i < count; ++i) {  // on vectors
      buckets[i] = pieces.bucket(cuts[i]);
      gates[i] = least + per_one * list.ones[first + i];
    }
    for (i64 i = 0; i < count; ++i) {
      const double cut = cuts[i];
      i64 k = pieces.guess(cut, buckets[i]);
      while (__builtin_expect(pieces.knot(k) <= cut, 0)) ++k;
      if (__builtin_expect(cut - pieces.knot(k - 1) <= doubt.window, 0)) {
        const u64 listed = list.rows[first + i], row = first_row + listed;
        if (has_residues) {
          const u64 shared =
              fixed_residue + upper_residues[row >> kHalf] + lower_residues[row % (1 << kHalf)];
          k = pieces.settled(k, cut, 0 - shared, doubt.window);
        } else {
          total += head * head * missed_factors(unit, doubt, list.corner + listed * kColumns, cut);
        }
      }
      const Piece& piece = pieces.piece(k);
      const double gap = piece.origin - cut;
      part += piece.constant + gates[i] * piece.count + gap * (piece.slope + gap * piece.count);
    }
    total += part;
  }
  return total;
}

template double row_totals<float>(const Network&, i64, const RowList&);
template double row_totals<double>(const Network&, i64, const RowList&);

}  // namespace gradvar::GRADVAR_ISA
