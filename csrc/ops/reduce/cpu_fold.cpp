// Moments of an array's columns in one pass, in float64.
#include "cpu/read.h"
#include "ops/reduce/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace reduce;

// Rows read side by side. More would save traffic to the running sums, but rows that are a power of
// two apart share a cache set, which has 8 ways.
constexpr int kStreams = 8;

struct alignas(64) TileSums {
  double shift[kTile], sum[kTile], squares[kTile], sign[kTile];
};

struct Rows {
  const char* data;
  i64 stride, count;
};

template <class V, class In>
GRADVAR_INLINE V read(const char* from) {
  if constexpr (sizeof(V) == sizeof(double)) {
    return value_of(raw_at<In>(from));
  } else {
    return load_converted<double, In>(from);
  }
}

// `Count` adjacent values of type V, a vector or a double, over some rows of one group.
template <int Count, class V, class In, bool Grouped>
GRADVAR_INLINE void add_columns(TileSums& tile, i64 column, const char* from, i64 stride, i64 rows,
                                double* buckets, V& energy) {
  constexpr int kWidth = sizeof(V) / sizeof(double);
  V shift[Count], sum[Count] = {}, squares[Count] = {};
  GRADVAR_UNROLL for (int v = 0; v < Count; ++v) shift[v] =
      load_as<V>(tile.shift + column + v * kWidth);
  for (i64 row = 0; row < rows; ++row, from += stride) {
    GRADVAR_UNROLL for (int v = 0; v < Count; ++v) {
      const V difference = read<V, In>(from + v * kWidth * sizeof(In)) - shift[v];
      sum[v] += difference;
      squares[v] += difference * difference;
    }
  }
  V added{};
  GRADVAR_UNROLL for (int v = 0; v < Count; ++v) {
    const i64 at = column + v * kWidth;
    store(tile.sum + at, load_as<V>(tile.sum + at) + sum[v]);
    store(tile.squares + at, load_as<V>(tile.squares + at) + squares[v]);
    if constexpr (Grouped) {
      const V raw = sum[v] + static_cast<double>(rows) * shift[v];
      store(buckets + at, load_as<V>(buckets + at) + load_as<V>(tile.sign + at) * raw);
      added += squares[v] + shift[v] * (sum[v] + raw);
    }
  }
  energy += added;
}

// Returns the rows' sum of squares if Grouped.
template <class In, bool Grouped>
GRADVAR_INLINE double add_rows(TileSums& tile, Range columns, Rows rows, double* buckets) {
  using V = Vector<double>;
  constexpr int kWidth = kLanes<double>, kCount = kRegisters / 8;
  V energy{};
  double tail_energy = 0;
  i64 c = 0;
  const auto from = [&] { return rows.data + c * sizeof(In); };
  for (; c + kCount * kWidth <= columns.count; c += kCount * kWidth) {
    add_columns<kCount, V, In, Grouped>(tile, columns.first + c, from(), rows.stride, rows.count,
                                        buckets, energy);
  }
  for (; c + kWidth <= columns.count; c += kWidth) {
    add_columns<1, V, In, Grouped>(tile, columns.first + c, from(), rows.stride, rows.count,
                                   buckets, energy);
  }
  for (; c < columns.count; ++c) {
    add_columns<1, double, In, Grouped>(tile, columns.first + c, from(), rows.stride, rows.count,
                                        buckets, tail_energy);
  }
  return sum(energy) + tail_energy;
}

struct GroupTargets {
  double* buckets;  // of group 0 and the tile's column 0, or null
  i64 stride, first_group;
  double* energies;
};

// The rows start at a multiple of kGroups in the array.
template <class In>
void add_block(TileSums& tile, Range columns, Rows rows, const GroupTargets& groups) {
  // Short rows lie close together, so any number of them can be read side by side.
  const bool narrow = magnitude(rows.stride) <= 256;
  const i64 streams = narrow ? 4 * kStreams : kStreams, span = streams * kGroups;
  if (!groups.buckets) {
    for (i64 row = 0; row < rows.count; row += streams) {
      add_rows<In, false>(
          tile, columns,
          {rows.data + row * rows.stride, rows.stride, lesser(streams, rows.count - row)}, nullptr);
    }
    return;
  }
  for (i64 first = 0; first < rows.count; first += span) {
    const i64 count = lesser(span, rows.count - first);
    for (i64 k = 0; k < lesser<i64>(kGroups, count); ++k) {
      // Going through short rows group by group hides their order from the hardware's prefetcher.
      if (narrow && first + 2 * span <= rows.count) {
        const char* next = rows.data + (first + span + k * streams) * rows.stride;
        for (i64 byte = 0; byte < streams * rows.stride; byte += 64)
          __builtin_prefetch(next + byte);
      }
      const i64 group = (groups.first_group + k) % kGroups;
      const Rows members{rows.data + (first + k) * rows.stride, kGroups * rows.stride,
                         ceil_div(count - k, kGroups)};
      groups.energies[group] +=
          add_rows<In, true>(tile, columns, members, groups.buckets + group * groups.stride);
    }
  }
}

template <class T>
void add_staged(TileSums& tile, const View& view, Range rows, Range columns,
                const GroupTargets& groups, T* staging) {
  for (i64 c = 0; c < columns.count; c += kStagedColumns) {
    const i64 width = lesser(kStagedColumns, columns.count - c),
              stride = round_up(width, kLanes<T>);
    for (i64 r = 0; r < rows.count; r += kStagedRows) {
      const i64 count = lesser(kStagedRows, rows.count - r);
      read_block(view, 0, {rows.first + r, count}, {columns.first + c, width}, staging, stride);
      add_block<T>(tile, {c, width},
                   {reinterpret_cast<const char*>(staging), stride * i64{sizeof(T)}, count},
                   groups);
    }
  }
}

}  // namespace

void fold_tile(const Fold& job, i64 slab, i64 first, i64 count, double* energies, double* staging) {
  const View& view = job.rows;
  const State state = job.state;
  const i64 width = view.features.length, begin = slab * job.slab_rows, samples = job.samples;
  const Range rows{begin, lesser(job.slab_rows, samples - begin)};
  TileSums tile;
  clear(tile.sum, count);
  clear(tile.squares, count);
  if (state.count) {
    __builtin_memcpy(tile.shift, state.mean + first, count * sizeof(double));
  } else {
    read_features(view, 0, 0, {first, count}, tile.shift);
  }

  GroupTargets groups{nullptr, 0, job.groups.sample, energies};
  if (job.groups.sums) {
    const i64 parameter = job.groups.parameter + first;
    for (i64 c = 0; c < count; ++c) tile.sign[c] = sign_of(parameter + c);
    groups.stride = job.copy_sums ? width : job.groups.buckets;
    groups.buckets = job.copy_sums ? job.copy_sums + slab * kGroups * width + first
                                   : job.groups.sums + parameter % kBuckets;
    for (int k = 0; job.copy_sums && k < kGroups; ++k) clear(groups.buckets + k * width, count);
  }

  if (is_contiguous(view, view.features)) {
    with_storage(view.dtype, [&](auto storage) {
      add_block<decltype(storage)>(
          tile, {0, count}, {address_of(view, begin, 0, first), view.sample_stride, rows.count},
          groups);
    });
  } else if (view.dtype == Dtype::kFloat64) {
    add_staged(tile, samples_as_positions(view, samples), rows, {first, count}, groups, staging);
  } else {
    add_staged(tile, samples_as_positions(view, samples), rows, {first, count}, groups,
               reinterpret_cast<float*>(staging));
  }

  if (job.slabs == 1) {
    for (i64 c = 0; c < count; ++c) {
      absorb(state, first + c, samples, tile.shift[c], tile.sum[c], tile.squares[c]);
    }
  } else {
    __builtin_memcpy(job.slab_sums + 2 * slab * width + first, tile.sum, count * sizeof(double));
    __builtin_memcpy(job.slab_sums + (2 * slab + 1) * width + first, tile.squares,
                     count * sizeof(double));
  }
}

}  // namespace gradvar::GRADVAR_ISA
