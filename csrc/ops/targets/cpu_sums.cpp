// A group's sums of c[n][h] g_n, with the gradients read where they lie.
//
// A general product would first copy them, which with few targets takes longer than its arithmetic.
// Here a small block of them stays in registers while all the targets' sums pass by.
#include "cpu/read.h"
#include "ops/targets/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace targets;

constexpr int kHeldRows = kRegisters == 32 ? 10 : 5, kHeldVectors = 2;
constexpr int kTargets = kRegisters / 8;  // at a time, to hide the latency of a multiply-add
constexpr i64 kSlopeStride = kMostBlockTargets + 16;

template <class T>
using Held = Vector<T>[kHeldRows][kHeldVectors];

template <int Targets, class T>
GRADVAR_INLINE void add_to_targets(const Held<T>& held, const T* slopes, bool adds, T* sums) {
  Vector<T> own[Targets][kHeldVectors];
  GRADVAR_UNROLL for (int r = 0; r < kHeldRows; ++r) {
    GRADVAR_UNROLL for (int h = 0; h < Targets; ++h) {
      const Vector<T> slope = splat(slopes[r * kSlopeStride + h]);
      GRADVAR_UNROLL for (int v = 0; v < kHeldVectors; ++v) own[h][v] =
          r ? own[h][v] + slope * held[r][v] : slope * held[r][v];
    }
  }
  GRADVAR_UNROLL for (int i = 0; i < Targets * kHeldVectors; ++i) {
    const Vector<T> added = own[i / kHeldVectors][i % kHeldVectors];
    store(sums + i * kLanes<T>, adds ? load(sums + i * kLanes<T>) + added : added);
  }
}

// One tile of columns, of rows that are `stride` bytes apart.
template <class T, class In>
__attribute__((noinline)) void add_tile(const char* from, i64 stride, i64 ahead, const T* factors,
                                        const T* slopes, i64 targets, bool adds, T* sums,
                                        Vector<double>* squares) {
  constexpr int kWidth = kHeldVectors * kLanes<T>;
  Held<T> held;
  GRADVAR_UNROLL for (int r = 0; r < kHeldRows; ++r, from += stride) {
    GRADVAR_UNROLL for (u64 byte = 0; byte < kWidth * sizeof(In); byte += 64)
        prefetch<2>(from, ahead + byte);
    GRADVAR_UNROLL for (int v = 0; v < kHeldVectors; ++v) held[r][v] =
        factors[r] * load_converted<T, In>(from + v * kLanes<T> * sizeof(In));
    if (!squares) continue;
    Vector<double> total = squares[r];
    GRADVAR_UNROLL for (int c = 0; c < kWidth; c += kLanes<double>) {
      const Vector<double> wide = load_converted<double, In>(from + c * sizeof(In));
      total += wide * wide;
    }
    squares[r] = total;
  }
  i64 h = 0;
  for (; h + kTargets <= targets; h += kTargets)
    add_to_targets<kTargets>(held, slopes + h, adds, sums + h * kWidth);
  for (; h < targets; ++h) add_to_targets<1>(held, slopes + h, adds, sums + h * kWidth);
}

// The rows of up to kHeldRows samples of a group, from `first` on, each times its factor.
template <class T, class In>
void add_rows(const GroupSums& job, i64 first, i64 present, const T* factors, const T* slopes,
              bool adds, T* sums, Vector<double>* squares) {
  constexpr i64 kWidth = kHeldVectors * kLanes<T>, kAhead = 512 / sizeof(In);
  static_assert(kColumnUnit % kWidth == 0);
  const i64 targets = job.slopes.features.length, width = job.rows.features.length;
  const i64 stride = kGroups * job.rows.sample_stride;
  for (i64 column = 0; column < round_up(width, kColumnUnit); column += kWidth) {
    const char* from = address_of(job.rows, first, 0, lesser(column, width - 1));
    const i64 ahead = column + kAhead < width  // or else the start of the next rows
                          ? kAhead * sizeof(In)
                          : kHeldRows * stride + greater(kAhead - width, -column) * i64{sizeof(In)};
    const auto add = [&](const char* rows, i64 bytes) {
      add_tile<T, In>(rows, bytes, ahead, factors, slopes, targets, adds, sums + column * targets,
                      squares);
    };
    if (present == kHeldRows && column + kWidth <= width) {
      add(from, stride);
      continue;
    }
    In edge[kHeldRows][kWidth] = {};
    for (i64 r = 0; r < present && column < width; ++r) {
      column + kWidth <= width
          ? __builtin_memcpy(edge[r], from + r * stride, sizeof edge[r])
          : __builtin_memcpy(edge[r], from + r * stride, (width - column) * sizeof(In));
    }
    add(reinterpret_cast<const char*>(edge), sizeof edge[0]);
  }
}

template <class T, class In>
void sum_group(const GroupSums& job, i64 group) {
  constexpr i64 kStep = kHeldRows * kGroups;
  const i64 targets = job.slopes.features.length,
            lines = job.left.data ? job.left.features.length : 1;
  const i64 line_size = targets * round_up(job.rows.features.length, kColumnUnit);
  T* const sums = static_cast<T*>(job.sums) + group * lines * line_size;
  for (i64 first = group; first < job.samples; first += kStep) {
    const i64 present = ceil_div(lesser(kStep, job.samples - first), kGroups);
    const auto sample = [&](i64 r) { return first + lesser(r, present - 1) * kGroups; };
    alignas(64) T slopes[kHeldRows][kSlopeStride];
    for (i64 r = 0; r < kHeldRows; ++r) {
      const char* own = address_of(job.slopes, sample(r), 0, 0);
      convert<T>(own, sizeof(T), targets, slopes[r]);
      for (i64 byte = 0; byte < targets * i64{sizeof(T)}; byte += 64)
        prefetch<2>(own, byte + kStep * job.slopes.sample_stride);
    }
    Vector<double> squares[kHeldRows] = {};
    for (i64 line = 0; line < lines; ++line) {
      T factors[kHeldRows];
      for (i64 r = 0; r < kHeldRows; ++r)
        factors[r] = static_cast<T>(job.factor *
                                    (job.left.data ? value_at(job.left, sample(r), 0, line) : 1));
      add_rows<T, In>(job, first, present, factors, slopes[0], job.adds || first > group,
                      sums + line * line_size, job.norms ? squares : nullptr);
    }
    for (i64 r = 0; job.norms && r < present; ++r)
      job.norms[sample(r)] += job.factor * job.factor * sum(squares[r]);
  }
}

}  // namespace

template <class T>
void sum_groups(const GroupSums& job, i64 first, i64 end) {
  with_storage(job.rows.dtype, [&](auto storage) {
    for (i64 group = first; group < end; ++group) sum_group<T, decltype(storage)>(job, group);
  });
}

template void sum_groups<float>(const GroupSums&, i64, i64);
template void sum_groups<double>(const GroupSums&, i64, i64);

}  // namespace gradvar::GRADVAR_ISA
