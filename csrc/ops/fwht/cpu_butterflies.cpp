// The transform on one thread. Levels always go from the lowest up, so how they are grouped into
// sweeps changes no bit of the result.
#include "cpu/read.h"
#include "ops/fwht/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace fwht;

// Half the registers hold data, and the rest signs and temporaries.
constexpr int kHeld = kRegisters / 2, kHeldLevels = ceil_log2(kHeld);
constexpr int kLineBytes = 64;
constexpr int kRunsAhead = 8 << 10, kRowsAhead = 6 * kLineBytes;  // of prefetches, in bytes

template <class T>
constexpr int kLaneLevels = ceil_log2(kLanes<T>);

// Multiplying by a sign is exact, so a level costs one shuffle and one fused multiply-add.
template <class T, int Level = 0, int... Lane>
GRADVAR_INLINE void across_lanes(Vector<T> (&values)[kHeld], unsigned levels,
                                 LaneList<Lane...> lanes) {
  if constexpr (Level < kLaneLevels<T>) {
    if (levels >> Level & 1) {
      const Vector<T> signs{(Lane >> Level & 1 ? T{-1} : T{1})...};
      GRADVAR_UNROLL for (Vector<T>& value : values) {
        value = value * signs + __builtin_shufflevector(value, value, (Lane ^ 1 << Level)...);
      }
    }
    across_lanes<T, Level + 1>(values, levels, lanes);
  }
}

// Within each run of kHeld vectors, transforms the bits of the index that are set in `levels`.
template <class T>
GRADVAR_INLINE void sweep_runs(const T* from, T* to, i64 count, unsigned levels, T scale) {
  for (i64 first = 0; first < count; first += kHeld * kLanes<T>) {
    Vector<T> values[kHeld];
    GRADVAR_UNROLL for (int i = 0; i < kHeld; ++i) values[i] = load(from + first + i * kLanes<T>);
    // This sweep has the most arithmetic, so it is the one to hide the wait for memory behind.
    GRADVAR_UNROLL for (int byte = 0; byte < kHeld * kVectorBytes; byte += kLineBytes) {
      prefetch(from + first, kRunsAhead + byte);
      if (from != to) prefetch(to + first, kRunsAhead / 4 + byte);
    }
    across_lanes<T>(values, levels, AllLanes<kLanes<T>>{});
    GRADVAR_UNROLL for (int level = 0; level < kHeldLevels; ++level) {
      if (levels >> (kLaneLevels<T> + level) & 1) butterflies(values, 1 << level);
    }
    if (scale != 1) {
      GRADVAR_UNROLL for (Vector<T>& value : values) value *= scale;
    }
    GRADVAR_UNROLL for (int i = 0; i < kHeld; ++i) store(to + first + i * kLanes<T>, values[i]);
  }
}

template <class T>
void sweep_adjacent(const T* from, T* to, i64 count, unsigned levels, T scale) {
  constexpr int kRun = kHeld * kLanes<T>;
  const i64 whole = count / kRun * kRun;
  if (levels == kRun - 1 && scale == 1) {
    sweep_runs(from, to, whole, kRun - 1, T{1});  // the usual case, compiled without branches
  } else {
    sweep_runs(from, to, whole, levels, scale);
  }
  if (whole == count) return;
  T padded[kRun] = {};
  __builtin_memcpy(padded, from + whole, (count - whole) * sizeof(T));
  sweep_adjacent(padded, padded, kRun, levels, scale);
  __builtin_memcpy(to + whole, padded, (count - whole) * sizeof(T));
}

// Groups of 2^levels rows that are `pitch` apart, of which the first `columns` are transformed.
template <class T>
struct Sweep {
  const T* from;
  T* to;
  i64 groups, pitch, columns;
  T scale;
};

template <int Levels, class V, class T>
GRADVAR_INLINE void butterfly(const T* from, T* to, i64 pitch, T scale) {
  V values[1 << Levels];
  GRADVAR_UNROLL for (V& value : values) {
    value = load_as<V>(from);
    from += pitch;
    asm("" : "+r"(from));  // or the compiler keeps a pointer per row, and runs out of registers
  }
  GRADVAR_UNROLL for (int level = 0; level < Levels; ++level) butterflies(values, 1 << level);
  if (scale != 1) {
    GRADVAR_UNROLL for (V& value : values) value *= scale;
  }
  GRADVAR_UNROLL for (const V& value : values) {
    store(to, value);
    to += pitch;
    asm("" : "+r"(to));
  }
}

// Fewer columns than a vector has lanes.
template <int Levels, class T>
void sweep_edge(const T* from, T* to, i64 pitch, i64 columns, T scale) {
  constexpr int kNarrow = 16 / sizeof(T);
  i64 i = 0;
  for (; i + kNarrow <= columns; i += kNarrow) {
    butterfly<Levels, Vector<T, kNarrow>>(from + i, to + i, pitch, scale);
  }
  for (; i < columns; ++i) butterfly<Levels, T>(from + i, to + i, pitch, scale);
}

template <class T, int Levels = kHeldLevels>
void sweep_rows(int levels, const Sweep<T>& sweep) {
  if constexpr (Levels > 1) {
    if (levels < Levels) return sweep_rows<T, Levels - 1>(levels, sweep);
  }
  auto [from, to, groups, pitch, columns, scale] = sweep;
  const bool is_far = pitch * sizeof(T) >= 64 << 10;
  // NumPy aligns to 16 bytes only, and a vector that straddles two cache lines costs double.
  const bool worth_aligning = columns >= 64 * kLanes<T>;
  const i64 head = worth_aligning ? -reinterpret_cast<u64>(to) % kVectorBytes / sizeof(T) : 0;
  const i64 tail = columns - (columns - head) % kLanes<T>;
  for (; groups > 0; --groups, from += pitch << Levels, to += pitch << Levels) {
    if (head) sweep_edge<Levels>(from, to, pitch, head, scale);
    for (i64 i = head; i < tail; i += kLanes<T>) {
      if (is_far) {
        GRADVAR_UNROLL for (int row = 0; row < 1 << Levels; ++row) {
          prefetch(from + i + row * pitch, kRowsAhead);
        }
      }
      butterfly<Levels, Vector<T>>(from + i, to + i, pitch, scale);
    }
    if (tail < columns) sweep_edge<Levels>(from + tail, to + tail, pitch, columns - tail, scale);
  }
}

// Whole groups, at most kBlockBytes of them. In place, the sweeps meet in the scratch, which is
// aligned. Otherwise they meet in `to`, because memory takes the first sweep's sequential stores
// faster than the last one's scattered ones.
template <class T>
void transform_block(const T* from, T* to, i64 count, i64 width, int levels, T scale, T* scratch) {
  if (from != to) scratch = to;
  const int room = kLaneLevels<T> + kHeldLevels - ceil_log2(width);
  if (is_power_of_two(width) && room > 0) {
    const int now = lesser(levels, room);
    const auto bits = static_cast<unsigned>((width << now) - width);
    if (now == levels) return sweep_adjacent(from, to, count, bits, scale);
    sweep_adjacent(from, scratch, count, bits, T{1});
    from = scratch, width <<= now, levels -= now;
  }
  while (levels > 0) {
    const auto now = static_cast<int>(ceil_div(levels, ceil_div(levels, kHeldLevels)));
    const bool last = now == levels;
    sweep_rows<T>(
        now, {from, last ? to : scratch, count / (width << now), width, width, last ? scale : 1});
    from = scratch, width <<= now, levels -= now;
  }
}

// Depth first, so that each sweep finds its rows in the nearest cache that can hold them.
template <class T>
void transform(const T* from, T* to, i64 groups, i64 width, int levels, T scale, T* scratch) {
  const i64 size = width << levels, bytes = size * sizeof(T);
  if (bytes <= kBlockBytes) {
    const i64 step = kBlockBytes / bytes * size, count = groups * size;
    for (i64 first = 0; first < count; first += step) {
      transform_block(from + first, to + first, lesser(step, count - first), width, levels, scale,
                      scratch);
    }
    return;
  }
  const int last = last_sweep_levels(levels, bytes);
  for (; groups > 0; --groups, from += size, to += size) {
    if (last < levels) transform(from, to, 1 << last, width, levels - last, T{1}, scratch);
    sweep_rows<T>(last, {last < levels ? to : from, to, 1, size >> last, size >> last, scale});
  }
}

template <class Body>
GRADVAR_INLINE void with_typed(const Dense& job, Body body) {
  const auto call = [&](auto scale) {
    using T = decltype(scale);
    body(static_cast<const T*>(job.from), static_cast<T*>(job.to), scale);
  };
  job.dtype == Dtype::kFloat64 ? call(job.scale) : call(static_cast<float>(job.scale));
}

}  // namespace

void fwht_groups(const Dense& job) {
  with_typed(job, [&](auto from, auto to, auto scale) {
    alignas(kLineBytes) decltype(scale) scratch[kBlockBytes / sizeof scale];
    transform(from, to, job.groups, job.width, job.levels, scale, scratch);
  });
}

void fwht_columns(const Dense& job, i64 columns) {
  with_typed(job, [&](auto from, auto to, auto scale) {
    sweep_rows<decltype(scale)>(job.levels, {from, to, 1, job.width, columns, scale});
  });
}

}  // namespace gradvar::GRADVAR_ISA
