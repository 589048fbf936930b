// Moments of an array's columns in one pass, in float64.
#include "cpu/read.h"
#include "primitives/reduce/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace reduce;

// Rows read side by side. More would save traffic to the running sums, but rows that are a power of
// two apart share a cache set, which has 8 ways.
constexpr int kStreams = 8;

struct Rows {
  const char* data;
  i64 stride, count;
  i64 ahead;  // the bytes from what is read now to what is fetched meanwhile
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
                                i64 ahead, double* buckets, V& energy) {
  constexpr int kWidth = sizeof(V) / sizeof(double);
  // The loop is bound by the adders, so this sends the subtraction to an idle multiplier instead.
  const double one = rounded(1);
  V shift[Count], sum[Count] = {}, squares[Count] = {};
  GRADVAR_UNROLL for (int v = 0; v < Count; ++v) shift[v] =
      load_as<V>(tile.shift + column + v * kWidth);
  for (i64 row = 0; row < rows; ++row, from += stride) {
    if constexpr (Count > 1) {
      GRADVAR_UNROLL for (u64 byte = 0; byte < Count * kWidth * sizeof(In); byte += 64)
          __builtin_prefetch(from + ahead + byte, 0, 2);
    }
    GRADVAR_UNROLL for (int v = 0; v < Count; ++v) {
      const V difference = read<V, In>(from + v * kWidth * sizeof(In)) * one - shift[v];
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
      const V weight = load_as<V>(tile.weight + at);
      store(buckets + at, load_as<V>(buckets + at) + weight * raw);
      added += weight * weight * (squares[v] + shift[v] * (sum[v] + raw));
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
                                        rows.ahead, buckets, energy);
  }
  for (; c + kWidth <= columns.count; c += kWidth) {
    add_columns<1, V, In, Grouped>(tile, columns.first + c, from(), rows.stride, rows.count,
                                   rows.ahead, buckets, energy);
  }
  for (; c < columns.count; ++c) {
    add_columns<1, double, In, Grouped>(tile, columns.first + c, from(), rows.stride, rows.count,
                                        rows.ahead, buckets, tail_energy);
  }
  return sum(energy) + tail_energy;
}

// Some columns of a tile, and where their groups' results go.
struct Piece {
  TileSums* tile;
  Range columns;
  i64 offset;       // in bytes, from the start of the rows
  double* buckets;  // of group 0 and the tile's column 0, or null
  double* energies;
};

struct Pieces {
  const Piece* first;
  i64 count, bucket_stride, first_group;
};

// The rows start at a multiple of kGroups in the array.
template <class In>
void add_block(const Pieces& pieces, const char* data, i64 stride, i64 count) {
  // Short rows lie close together, so any number of them can be read side by side.
  const bool narrow = magnitude(stride) <= 256, grouped = pieces.first->buckets != nullptr;
  const i64 streams = narrow ? 4 * kStreams : kStreams, groups = grouped ? kGroups : 1;
  const i64 span = streams * groups;
  // Along a long run it pays to look a little further on; after a short one come the next rows.
  const i64 ahead = pieces.count > 2 ? 1536 : grouped ? stride : streams * stride;
  for (i64 first = 0; first < count; first += span) {
    const i64 present = lesser(span, count - first);
    for (i64 k = 0; k < lesser(groups, present); ++k) {
      // Going through short rows group by group hides their order from the hardware's prefetcher.
      if (narrow && first + 2 * span <= count) {
        const char* next = data + (first + span + k * streams) * stride;
        for (i64 byte = 0; byte < streams * stride; byte += 64) __builtin_prefetch(next + byte);
      }
      const i64 group = (pieces.first_group + k) % kGroups;
      for (const Piece* piece = pieces.first; piece < pieces.first + pieces.count; ++piece) {
        const Rows rows{data + (first + k) * stride + piece->offset, groups * stride,
                        grouped ? ceil_div(present - k, kGroups) : present, ahead};
        if (grouped) {
          piece->energies[group] += add_rows<In, true>(
              *piece->tile, piece->columns, rows, piece->buckets + group * pieces.bucket_stride);
        } else {
          add_rows<In, false>(*piece->tile, piece->columns, rows, nullptr);
        }
      }
    }
  }
}

template <class T>
void add_staged(Pieces pieces, const View& view, Range rows, Range columns, T* staging) {
  Piece piece = *pieces.first;
  pieces.first = &piece;
  for (i64 c = 0; c < columns.count; c += kStagedColumns) {
    piece.columns = {c, lesser(kStagedColumns, columns.count - c)};
    const i64 stride = round_up(piece.columns.count, kLanes<T>);
    for (i64 r = 0; r < rows.count; r += kStagedRows) {
      const i64 count = lesser(kStagedRows, rows.count - r);
      read_block(view, 0, {rows.first + r, count}, {columns.first + c, piece.columns.count},
                 staging, stride);
      add_block<T>(pieces, reinterpret_cast<const char*>(staging), stride * sizeof(T), count);
    }
  }
}

void weigh(const Fold& job, Range columns, double* weights) {
  const auto first = static_cast<unsigned>(job.groups.parameter + columns.first);
  for (unsigned c = 0, count = columns.count; c < count; ++c) weights[c] = sign_of(first + c);
  for (i64 c = 0; job.scale.data && c < columns.count; ++c)
    weights[c] *= scale_at(job.scale, columns.first + c);
}

// Returns the buckets of the tile's first column.
double* start_tile(const Fold& job, i64 slab, Range columns, TileSums& tile) {
  const i64 width = job.rows.features.length, parameter = job.groups.parameter + columns.first;
  clear(tile.sum, columns.count);
  clear(tile.squares, columns.count);
  if (job.state.count) {
    __builtin_memcpy(tile.shift, job.state.mean + columns.first, columns.count * sizeof(double));
  } else {
    read_features(job.rows, 0, 0, columns, tile.shift);
  }
  if (!job.groups.sums) return nullptr;
  weigh(job, columns, tile.weight);
  if (!job.copy_sums) return job.groups.sums + parameter % kBuckets;
  double* buckets = job.copy_sums + slab * kGroups * width + columns.first;
  for (int k = 0; k < kGroups; ++k) clear(buckets + k * width, columns.count);
  return buckets;
}

void finish_tile(const Fold& job, i64 slab, Range columns, const TileSums& tile) {
  const State state = job.state;
  const i64 width = job.rows.features.length, samples = job.samples;
  if (job.slabs == 1) {
    for (i64 c = 0; c < columns.count; ++c) {
      absorb(state, columns.first + c, samples, tile.shift[c], tile.sum[c], tile.squares[c]);
    }
    return;
  }
  double* sums = job.slab_sums + 2 * slab * width + columns.first;
  __builtin_memcpy(sums, tile.sum, columns.count * sizeof(double));
  __builtin_memcpy(sums + width, tile.squares, columns.count * sizeof(double));
}

// For few rows: `Count` adjacent values of type V go to the state and the buckets at once.
template <int Count, class V, class In>
GRADVAR_INLINE void fold_few(const Fold& job, i64 column, const double* weights, double* buckets,
                             V* energies) {
  constexpr int kWidth = sizeof(V) / sizeof(double);
  const State state = job.state;
  const char* from = job.rows.data + column * sizeof(In);
  V shift[Count], weight[Count], sum[Count] = {}, squares[Count] = {};
  GRADVAR_UNROLL for (int v = 0; v < Count; ++v) {
    shift[v] = state.count ? load_as<V>(state.mean + column + v * kWidth)
                           : read<V, In>(from + v * kWidth * sizeof(In));
    weight[v] = load_as<V>(weights + v * kWidth);
  }
  for (i64 row = 0; row < job.samples; ++row, from += job.rows.sample_stride) {
    const u64 group = static_cast<u64>(job.groups.sample + row) % kGroups;
    double* const own = buckets + group * job.groups.buckets;
    V energy = energies[group];
    GRADVAR_UNROLL for (u64 byte = 0; byte < Count * kWidth * sizeof(In); byte += 64)
        prefetch<2>(from, 1024 + byte);
    GRADVAR_UNROLL for (int v = 0; v < Count; ++v) {
      const V value = read<V, In>(from + v * kWidth * sizeof(In)), difference = value - shift[v];
      sum[v] += difference;
      squares[v] += difference * difference;
      const V weighted = weight[v] * value;
      store(own + v * kWidth, load_as<V>(own + v * kWidth) + weighted);
      energy += weighted * weighted;
    }
    energies[group] = energy;
  }
  GRADVAR_UNROLL for (int v = 0; v < Count; ++v)
      absorb(state, column + v * kWidth, job.samples, shift[v], sum[v], squares[v]);
}

template <class In>
void fold_few_rows(const Fold& shared_job, Range columns, TileSums& tile, double* energies) {
  using V = Vector<double>;
  constexpr int kWidth = kLanes<double>, kCount = kRegisters / 8;
  const Fold job = shared_job;  // so that the compiler knows that stores cannot change it
  double* const buckets = job.groups.sums + (job.groups.parameter + columns.first) % kBuckets;
  weigh(job, columns, tile.weight);
  V vectors[kGroups] = {};
  i64 c = 0;
  for (; c + kCount * kWidth <= columns.count; c += kCount * kWidth)
    fold_few<kCount, V, In>(job, columns.first + c, tile.weight + c, buckets + c, vectors);
  for (; c < columns.count; ++c)
    fold_few<1, double, In>(job, columns.first + c, tile.weight + c, buckets + c, energies);
  for (int group = 0; group < kGroups; ++group) energies[group] += sum(vectors[group]);
}

}  // namespace

void fold_tiles(const Fold& job, i64 slab, i64 start, i64 count, double* energies, TileSums* tiles,
                double* staging) {
  const View& view = job.rows;
  const i64 width = view.features.length, begin = slab * job.slab_rows, first = greater(start, 0LL);
  const Range rows{begin, lesser(job.slab_rows, job.samples - begin)};
  const auto columns_of = [&](i64 tile) {
    const i64 from = greater(start + tile * kTile, 0LL);
    return Range{from, lesser(width, start + (tile + 1) * kTile) - from};
  };
  count = lesser(count, ceil_div(width - start, kTile));
  if (has_few_rows(job)) {
    return with_storage(view.dtype, [&](auto storage) {
      for (i64 i = 0; i < count; ++i)
        fold_few_rows<decltype(storage)>(job, columns_of(i), *tiles, energies + i * kGroups);
    });
  }
  Piece each[kLongestRun];
  for (i64 i = 0; i < count; ++i) {
    const Range columns = columns_of(i);
    each[i] = {tiles + i,
               {0, columns.count},
               (columns.first - first) * item_bytes(view.dtype),
               start_tile(job, slab, columns, tiles[i]),
               energies + i * kGroups};
  }
  const Pieces pieces{each, count, job.copy_sums ? width : job.groups.buckets, job.groups.sample};

  if (is_contiguous(view, view.features)) {
    with_storage(view.dtype, [&](auto storage) {
      add_block<decltype(storage)>(pieces, address_of(view, begin, 0, first), view.sample_stride,
                                   rows.count);
    });
  } else if (view.dtype == Dtype::kFloat64) {
    add_staged(pieces, samples_as_positions(view, job.samples), rows, columns_of(0), staging);
  } else {
    add_staged(pieces, samples_as_positions(view, job.samples), rows, columns_of(0),
               reinterpret_cast<float*>(staging));
  }
  for (i64 i = 0; i < count; ++i) finish_tile(job, slab, columns_of(i), tiles[i]);
}

}  // namespace gradvar::GRADVAR_ISA
