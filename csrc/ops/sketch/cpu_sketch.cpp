// One task of a sketch: it transforms a few vectors of positions, picks every draw from them, and
// so on to the end of its part.
#include "ops/sketch/cpu_tables.h"

namespace gradvar::GRADVAR_ISA {
namespace {

// The transform of one-hot factors, for up to 64 positions at once. It is a sign, the parity of
// draw & index, and parities add up over the bytes of the draw.
struct OneHots {
  GRADVAR_MEMBER OneHots(const u64* indices, int count) {
    u64 any = 0;
    for (int i = 0; i < count; ++i) any |= indices[i];
    shift = any ? __builtin_ctzll(any) : 0;
    for (bytes = 0; bytes < 8 && any >> shift >> 8 * bytes; ++bytes) {
      u64* table = tables[bytes];
      table[0] = 0;
      for (int bit = 0; bit < 8; ++bit) {
        u64 lanes = 0;
        for (int i = 0; i < count; ++i) lanes |= (indices[i] >> shift >> 8 * bytes >> bit & 1) << i;
        for (int low = 0; low < 1 << bit; ++low) table[(1 << bit) + low] = table[low] ^ lanes;
      }
    }
  }

  // Bit i is set if it is negative at position i.
  GRADVAR_MEMBER u64 negatives(u64 draw) const {
    u64 lanes = 0;
    draw >>= shift;
    for (int byte = 0; byte < bytes; ++byte, draw >>= 8) lanes ^= tables[byte][draw & 255];
    return lanes;
  }

  int shift, bytes;
  u64 tables[8][256];
};

// Adds each lane of value_of(draw) to the sums of its sample.
template <class T, class ValueOf>
GRADVAR_INLINE void pick(const CpuPlan& plan, bool is_first, T* sums, ValueOf value_of) {
  const int spread = plan.spread;
  const i64 stride = plan.sums_stride, size = plan.job.size;
  const u64* draws = plan.draws;
  for (i64 first = 0; first < size; first += kLanes<T>) {
    Vector<T> values[kLanes<T>];
    GRADVAR_UNROLL for (int i = 0; i < kLanes<T>; ++i) values[i] = value_of(draws[first + i]);
    transpose(values);
    GRADVAR_UNROLL for (int level = 0; level < __builtin_ctz(kLanes<T>); ++level) {
      if (spread >> level <= 1) break;
      const int pairs = kLanes<T> >> (level + 1);
      GRADVAR_UNROLL for (int i = 0; i < pairs; ++i) {
        values[i] = values[2 * i] + values[2 * i + 1];
      }
    }
    T* to = sums + first;
    GRADVAR_UNROLL for (int sample = 0; sample < kLanes<T>; ++sample) {
      if (sample * spread >= kLanes<T>) break;
      store(to, is_first ? values[sample] : values[sample] + load(to));
      to += stride;
    }
  }
}

// `indices` are the lanes' one-hot factors, as padded indices.
template <class T, int Steps = kMostSteps>
void pick_steps(const CpuPlan& plan, const Patch& patch, int steps, const T* left, const T* right,
                const u64* indices, bool is_first, T* sums) {
  if constexpr (Steps > 1) {
    if (steps < Steps) {
      return pick_steps<T, Steps - 1>(plan, patch, steps, left, right, indices, is_first, sums);
    }
  }
  const u64 rows = (1ULL << patch.rows.bits) - 1, columns = (1ULL << patch.columns.bits) - 1;
  const i64 left_stride = plan.left_stride, right_stride = plan.right_stride;
  if (plan.job.source == Source::kProduct) {
    const int shift = plan.job.map.column_bits;
    return pick(plan, is_first, sums, [=](u64 draw) GRADVAR_ALWAYS_INLINE {
      const T *a = left + (draw >> shift & rows) * kLanes<T>,
              *b = right + (draw & columns) * kLanes<T>;
      Vector<T> total = load(a) * load(b);
      GRADVAR_UNROLL for (int step = 1; step < Steps; ++step) {
        total += load(a + step * left_stride) * load(b + step * right_stride);
      }
      return total;
    });
  }
  const OneHots one_hots(indices, Steps * kLanes<T>);
  pick(plan, is_first, sums, [&](u64 draw) GRADVAR_ALWAYS_INLINE {
    const T* b = right + (draw & columns) * kLanes<T>;
    const u64 negatives = one_hots.negatives(draw);
    Vector<T> total = negated_where(negatives, load(b));
    GRADVAR_UNROLL for (int step = 1; step < Steps; ++step) {
      total += negated_where(negatives >> step * kLanes<T>, load(b + step * right_stride));
    }
    return total;
  });
}

GRADVAR_INLINE i64 depth_of(const CpuPlan& plan, i64 sample) {
  const Job& job = plan.job;
  if (sample >= job.samples) return 0;
  if (job.source == Source::kEntries) return plan.runs.count;
  return product::depth_of(job.pieces, sample, job.right.positions.length);
}

GRADVAR_INLINE Lane lane_at(const CpuPlan& plan, i64 sample, i64 position) {
  const Job& job = plan.job;
  if (position >= depth_of(plan, sample)) return {0, 0, 0, true};
  if (job.source == Source::kEntries) return {sample, plan.runs.first + position, 0, false};
  const product::Spot spot = spot_at(job, sample, position);
  Lane lane{spot.piece, spot.position, 0, false};
  if (job.source == Source::kLookup) {
    lane.row = index_at(job.left, lane.piece, lane.position);
    lane.is_empty = lane.row == job.skipped_row;
  }
  return lane;
}

// The draws' own signs and those of the patch's origin come last, once for all positions.
template <class T>
void add_sums(const CpuPlan& plan, const Patch& patch, const T* sums, i64 first_sample,
              i64 samples) {
  const Job& job = plan.job;
  const u64 origin = kDrawSign | patch.rows.origin << job.map.column_bits | patch.columns.origin;
  const T weight = static_cast<T>(job.weight);
  for (i64 first = 0; first < job.size; first += kStaged) {
    const i64 count = lesser<i64>(kStaged, job.size - first);
    alignas(64) T weights[kStaged];
    for (i64 i = 0; i < count; ++i) {
      weights[i] = has_odd_bits(plan.draws[first + i] & origin) ? -weight : weight;
    }
    for (i64 sample = 0; sample < samples; ++sample) {
      float* __restrict to = job.sketches + (first_sample + sample) * job.size + first;
      const T* from = sums + sample * plan.sums_stride + first;
      for (i64 i = 0; i < count; ++i) to[i] += static_cast<float>(weights[i] * from[i]);
    }
  }
}

}  // namespace

int sketch_vector_bytes() { return kVectorBytes; }

template <class T>
void sketch_task(const CpuPlan& plan, i64 task, const Worker& worker, T* scratch) {
  const Job& job = plan.job;
  const i64 team = task % plan.teams, turn = task / plan.teams, part = turn % plan.parts;
  const Patch& patch = plan.patches[turn / plan.parts];
  const i64 members = kLanes<T> / plan.spread, first_sample = team * members;
  T *left = scratch, *right = left + plan.steps * plan.left_stride,
    *sums = right + plan.steps * plan.right_stride;

  i64 depth = 0;
  for (i64 i = 0; i < members; ++i) depth = greater(depth, depth_of(plan, first_sample + i));
  const i64 all_steps = ceil_div(depth, plan.spread);
  const i64 share = round_up(ceil_div(all_steps, plan.parts), plan.steps);
  const i64 begin = part * share, end = lesser(all_steps, begin + share);
  for (i64 first = begin; first < end; first += plan.steps) {
    const auto steps = static_cast<int>(lesser<i64>(plan.steps, end - first));
    u64 indices[kMostSteps * kLanes<T>];
    for (int step = 0; step < steps; ++step) {
      Lane lanes[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) {
        const Lane& lane = lanes[i] = lane_at(plan, first_sample + i / plan.spread,
                                              (first + step) * plan.spread + i % plan.spread);
        indices[step * kLanes<T> + i] = job.source == Source::kEntries
                                            ? lane.position << patch.columns.bits
                                            : (job.first + lane.row) << job.map.column_bits;
      }
      T* table = right + step * plan.right_stride;
      job.source == Source::kEntries ? table_of_entries(plan, patch.columns.bits, lanes, table)
                                     : table_of_factor(plan, patch, false, lanes, table);
      if (job.source == Source::kProduct) {
        table_of_factor(plan, patch, true, lanes, left + step * plan.left_stride);
      }
    }
    pick_steps(plan, patch, steps, left, right, indices, first == begin, sums);
  }

  if (!wait_for_turn(plan.turns + team, turn, worker)) return;
  if (begin < end) {
    add_sums(plan, patch, sums, first_sample, lesser(members, job.samples - first_sample));
  }
  pass_turn(plan.turns + team);
}

template void sketch_task(const CpuPlan&, i64, const Worker&, float*);
template void sketch_task(const CpuPlan&, i64, const Worker&, double*);

}  // namespace gradvar::GRADVAR_ISA
