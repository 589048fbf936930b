// Getting strided input of any dtype into dense float32 or float64.
#pragma once

#include "core/view.h"
#include "cpu/vector.h"

namespace gradvar::GRADVAR_ISA {

template <int Lanes>
GRADVAR_INLINE Vector<float, Lanes> load_floats(const char* from, float) {
  return load_as<Vector<float, Lanes>>(from);
}

template <int Lanes>
GRADVAR_INLINE Vector<float, Lanes> load_floats(const char* from, Bfloat16) {
#ifdef __AVX2__
  if constexpr (Lanes == 8) {
    return bit_cast<__m256>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_as<__m128i>(from)), 16));
  }
#endif
  const auto bits = load_as<Vector<unsigned short, Lanes>>(from);
  return bit_cast<Vector<float, Lanes>>(__builtin_convertvector(bits, Vector<unsigned, Lanes>)
                                        << 16);
}

template <int Lanes>
GRADVAR_INLINE Vector<float, Lanes> load_floats(const char* from, Float16) {
#ifdef __AVX512F__
  if constexpr (Lanes == 16) return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from));
#endif
#ifdef __AVX2__
  if constexpr (Lanes == 8) return _mm256_cvtph_ps(load_as<__m128i>(from));
  if constexpr (Lanes == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(load_as<i64>(from)));
#endif
  Vector<float, Lanes> values{};
  for (int lane = 0; lane < Lanes; ++lane)
    values[lane] = value_of(raw_at<Float16>(from + 2 * lane));
  return values;
}

// One vector of T from adjacent elements of In.
template <class T, class In>
GRADVAR_INLINE Vector<T> load_converted(const char* from) {
  if constexpr (sizeof(In) == 8) {
    if constexpr (sizeof(T) == 8) return load_as<Vector<T>>(from);
    Vector<T> values{};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      values[lane] = static_cast<T>(raw_at<double>(from + 8 * lane));
    }
    return values;
  } else if constexpr (sizeof(T) == 8) {
    return widen(load_floats<kLanes<T>>(from, In{}));
  } else {
    return load_floats<kLanes<T>>(from, In{});
  }
}

template <class In, class T>
GRADVAR_INLINE void convert(const char* from, i64 stride, i64 count, T* to) {
  if (stride == sizeof(In) && count >= kLanes<T>) {
    // The last vector overlaps the one before it, in place of a scalar tail.
    const i64 last = count - kLanes<T>;
    for (i64 i = 0; i < last; i += kLanes<T>) {
      store(to + i, load_converted<T, In>(from + i * stride));
      asm("" : "+r"(i));  // or a plain copy becomes a string instruction, which is slow to start
    }
    return store(to + last, load_converted<T, In>(from + last * stride));
  }
  for (i64 i = 0; i < count; ++i) to[i] = static_cast<T>(value_of(raw_at<In>(from + i * stride)));
}

template <class T>
GRADVAR_INLINE void clear(T* to, i64 count) {
  __builtin_memset(to, 0, count * sizeof(T));
}

// Indices first..first + count - 1 of the axes `along`, at the place `fixed` of the other axes.
template <class In, class T>
static void read_run(const View& view, const Axes& along, const Place& fixed, i64 first, i64 count,
                     T* to) {
  const i64 stride = along.stride[0];
  if (along.count == 1) {
    return convert<In>(view.data + (fixed.offset + first * stride), stride, count, to);
  }
  for (i64 done = 0, inner = first % along.size[0], length; done < count;
       done += length, inner = 0) {
    length = lesser(count - done, along.size[0] - inner);
    const Place place = place_of(view, along, first + done);
    i64 begin = 0, end = length;  // the part that is not padding
    if (view.windowed) {
      const i64 x = fixed.at[0] + place.at[0] - view.padding[0], step = along.step[0];
      if (x < 0) begin = ceil_div(-x, step);
      if (x + (length - 1) * step >= view.extent[0])
        end = greater(0LL, ceil_div(view.extent[0] - x, step));
      if (done == 0) clear(to, count);
      if (begin >= end || !within(view, 1, fixed.at[1] + place.at[1]) ||
          !within(view, 2, fixed.at[2] + place.at[2])) {
        continue;
      }
    }
    const i64 offset = fixed.offset + place.offset - view.origin + begin * stride;
    convert<In>(view.data + offset, stride, end - begin, to + done + begin);
  }
}

template <int... Lane>
struct LaneList {};
template <int Count, int... Lane>
struct AllLanes : AllLanes<Count - 1, Count - 1, Lane...> {};
template <int... Lane>
struct AllLanes<0, Lane...> : LaneList<Lane...> {};

template <int Start, class V, int... Lane>
GRADVAR_INLINE V interleave(V a, V b, LaneList<Lane...>) {
  return __builtin_shufflevector(a, b, (Start + Lane / 2 + Lane % 2 * sizeof...(Lane))...);
}

// One square, of as many rows as a vector has lanes.
template <class V, int Side>
GRADVAR_INLINE void transpose(V (&rows)[Side]) {
  constexpr int kHalf = Side / 2;
  GRADVAR_UNROLL for (int round = 0; round < __builtin_ctz(Side); ++round) {
    V next[Side];
    GRADVAR_UNROLL for (int r = 0; r < kHalf; ++r) {
      next[2 * r] = interleave<0>(rows[r], rows[r + kHalf], AllLanes<Side>{});
      next[2 * r + 1] = interleave<kHalf>(rows[r], rows[r + kHalf], AllLanes<Side>{});
    }
    GRADVAR_UNROLL for (int r = 0; r < Side; ++r) rows[r] = next[r];
  }
}

template <class T>
GRADVAR_INLINE void transpose_square(const T* from, i64 from_stride, T* to, i64 to_stride) {
  Vector<T> rows[kLanes<T>];
  GRADVAR_UNROLL for (int r = 0; r < kLanes<T>; ++r) rows[r] = load(from + r * from_stride);
  transpose(rows);
  GRADVAR_UNROLL for (int r = 0; r < kLanes<T>; ++r) store(to + r * to_stride, rows[r]);
}

struct Range {
  i64 first, count;
};

// Adjacent features at one position of one sample.
template <class T>
static inline void read_features(const View& view, i64 sample, i64 position, Range features,
                                 T* to) {
  const Place place{sample * view.sample_stride + offset_of(view.positions, position), {}};
  with_storage(view.dtype, [&](auto storage) {
    read_run<decltype(storage)>(view, view.features, place, features.first, features.count, to);
  });
}

// read_block for a window whose runs are a few elements long. Finding a run takes divisions, which
// cost more than its elements, so each feature is found once and serves all positions.
template <class In, class T>
static void gather_window(const View& view, i64 sample, Range positions, Range features, T* to,
                          i64 stride) {
  constexpr i64 kRun = 256;
  static constexpr In kPadding{};
  const u64 start = reinterpret_cast<u64>(view.data) + sample * view.sample_stride - view.origin;
  for (i64 first = 0; first < features.count; first += kRun) {
    const i64 count = lesser(kRun, features.count - first);
    alignas(64) u64 offsets[kRun], addresses[kRun];
    alignas(64) int at[3][kRun];
    for (i64 f = 0; f < round_up(count, 16); ++f) {
      const Place place =
          place_of(view, view.features, features.first + first + lesser(f, count - 1));
      offsets[f] = place.offset;
      for (int axis = 0; axis < 3; ++axis) at[axis][f] = place.at[axis];
    }
    for (i64 p = 0; p < positions.count; ++p) {
      const Place fixed = place_of(view, view.positions, positions.first + p);
      for (i64 f = 0; f < round_up(count, 16); ++f) {
        const bool inside = within(view, 0, fixed.at[0] + at[0][f]) &
                            within(view, 1, fixed.at[1] + at[1][f]) &
                            within(view, 2, fixed.at[2] + at[2][f]);
        addresses[f] =
            inside ? start + fixed.offset + offsets[f] : reinterpret_cast<u64>(&kPadding);
      }
      T* row = to + p * stride + first;
      if (count % kLanes<T>) store(row + count / kLanes<T> * kLanes<T>, Vector<T>{});
      for (i64 f = 0; f < count; ++f)
        row[f] = static_cast<T>(value_of(raw_at<In>(reinterpret_cast<const char*>(addresses[f]))));
    }
  }
}

// to[p * stride + f] = one sample's elements at these positions and features. Each row is filled
// up with zeros to whole vectors, and up to a vector's worth of rows past the last may be written.
template <class T>
static void read_block(const View& view, i64 sample, Range positions, Range features, T* to,
                       i64 stride) {
  with_storage(view.dtype, [&](auto storage) {
    using In = decltype(storage);
    constexpr int kSide = kLanes<T>, kRun = 256;
    if (view.windowed && positions.count >= 4 &&
        greater(view.positions.size[0], view.features.size[0]) <= 32) {
      return gather_window<In>(view, sample, positions, features, to, stride);
    }
    const auto place = [&](const Axes& axes, i64 index) {
      Place result = place_of(view, axes, index);
      result.offset += sample * view.sample_stride;
      return result;
    };
    if (runs_along_features(view) || positions.count < 4) {
      for (i64 p = 0; p < positions.count; ++p, to += stride) {
        if (features.count % kSide) store(to + features.count / kSide * kSide, Vector<T>{});
        read_run<In>(view, view.features, place(view.positions, positions.first + p),
                     features.first, features.count, to);
      }
      return;
    }
    const bool direct =
        view.dtype == kDtype<T> && is_contiguous(view, view.positions) &&
        view.features.count == 1 &&
        (reinterpret_cast<u64>(view.data) | view.sample_stride | view.features.stride[0]) %
                sizeof(T) ==
            0;
    alignas(64) T runs[kSide][kRun + kSide];
    for (i64 f = 0; f < features.count; f += kSide) {
      for (i64 p = 0; p < positions.count; p += kRun) {
        const i64 length = lesser<i64>(kRun, positions.count - p);
        if (direct && f + kSide <= features.count && length % kSide == 0) {
          const auto* from = reinterpret_cast<const T*>(
              address_of(view, sample, positions.first + p, features.first + f));
          for (i64 i = 0; i < length; i += kSide) {
            transpose_square(from + i, view.features.stride[0] / i64{sizeof(T)},
                             to + (p + i) * stride + f, stride);
          }
          continue;
        }
        for (int r = 0; r < kSide; ++r) {
          store(runs[r] + length / kSide * kSide, Vector<T>{});
          if (f + r >= features.count) {
            clear(runs[r], length);
          } else {
            read_run<In>(view, view.positions, place(view.features, features.first + f + r),
                         positions.first + p, length, runs[r]);
          }
        }
        for (i64 i = 0; i < length; i += kSide) {
          transpose_square(runs[0] + i, kRun + kSide, to + (p + i) * stride + f, stride);
        }
      }
    }
  });
}

}  // namespace gradvar::GRADVAR_ISA
