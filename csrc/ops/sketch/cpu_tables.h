// The transformed factors of one vector of positions: a table with a vector for each feature. With
// positions on the lanes, neither the transform nor picking a draw needs a shuffle or a gather.
#pragma once

#include "cpu/read.h"
#include "ops/fwht/cpu.h"
#include "ops/sketch/cpu.h"

namespace gradvar::GRADVAR_ISA {
namespace {

using namespace sketch;

constexpr int kStaged = 256;  // features that are turned from rows into lanes at a time

// Where a lane reads. For kEntries the position is a run, and a lookup's row is that of its term.
struct Lane {
  i64 piece, position, row;
  bool is_empty;
};

template <class T>
struct Stage {
  static constexpr int kStride = kStaged + 2 * kLanes<T>;
  alignas(64) T values[2 * kLanes<T>][kStride];  // read_block writes past its last row and column
  u64 signs[kLanes<T>][kStaged / kWordSigns];
  // Where each lane is likely to read next. So many short streams are too much for the processor's
  // own prefetching, so they are fetched during the arithmetic on this stage.
  u64 ahead[kLanes<T>] = {};
  int item_bytes = 0;
};

// For a view whose features are adjacent. In integers, because it may be past the end of the array.
template <class T>
GRADVAR_INLINE void expect(Stage<T>& stage, int lane, const View& view, i64 piece, i64 position,
                           i64 feature) {
  stage.item_bytes = item_bytes(view.dtype);
  stage.ahead[lane] = reinterpret_cast<u64>(view.data) + piece * view.sample_stride +
                      position * view.positions.stride[0] + feature * stage.item_bytes;
}

// Indices `origin` to `origin + width - 1` of one side of the matrix. Index i is feature i + shift.
template <class T>
void stage_factor(const View& view, const Stretch& stretch, i64 shift, u64 key, const Lane* lanes,
                  i64 origin, int width, Stage<T>& stage) {
  const i64 first = greater(origin, stretch.first), end = lesser(origin + width, stretch.end);
  for (int lane = 0, count; lane < kLanes<T>; lane += count) {
    const Lane& at = lanes[lane];
    count = 1;
    if (at.is_empty) {
      clear(stage.values[lane], width);
      continue;
    }
    for (const Lane* next = &at + 1;
         lane + count < kLanes<T> && !next->is_empty && next->piece == at.piece &&
         next->position == at.position + count;
         ++next) {
      ++count;
    }
    for (int row = 0; end - first < width && row < count; ++row) {
      clear(stage.values[lane + row], width);
    }
    read_block(view, at.piece, {at.position, count}, {first + shift, end - first},
               stage.values[lane] + (first - origin), Stage<T>::kStride);
  }
  for (int at = 0; at < width; at += kWordSigns) {
    const u64 signs = signs_from(key, origin + at);
    for (auto& own : stage.signs) own[at / kWordSigns] = signs;
  }
}

// The rows that a lookup has staged take their signs and scales.
template <class T>
void finish_lookups(const Job& job, const Lane* lanes, i64 origin, int width, Stage<T>& stage) {
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lanes[lane].is_empty) continue;
    const i64 row = lanes[lane].row, count = lesser<i64>(width, job.map.columns - origin);
    const u64 flip = is_negated(job.map.row_signs, job.first + row) ? ~0ULL : 0;
    for (int at = 0; at < width; at += kWordSigns) stage.signs[lane][at / kWordSigns] ^= flip;
    for (i64 i = 0; job.scale.data && i < count; ++i) {
      stage.values[lane][i] *= reduce::scale_at(job.scale, row * job.map.columns + origin + i);
    }
  }
}

// Those of kWordSigns padded indices, from a multiple of that.
GRADVAR_INLINE u64 entry_signs(const Map& map, i64 index) {
  const i64 width = 1LL << map.column_bits;
  u64 rows = signs_from(map.row_signs, index >> map.column_bits);
  const u64 columns = signs_from(map.column_signs, index & (width - 1));
  if (width >= kWordSigns) return columns ^ -(rows & 1);
  if (width == 1) return rows ^ -(columns & 1);
  u64 signs = 0;
  for (int at = 0; at < kWordSigns; at += width, rows >>= 1) {
    signs |= ((columns ^ -(rows & 1)) & ((1ULL << width) - 1)) << at;
  }
  return signs;
}

GRADVAR_INLINE i64 entries_before(const Map& map, i64 padded) {
  const i64 row = padded >> map.column_bits;
  return row * map.columns + lesser(padded - (row << map.column_bits), map.columns);
}

// Padded indices `origin` to `origin + width - 1` of one sample. False if it has no entry there.
template <class T>
bool stage_entries(const Job& job, i64 sample, i64 origin, int width, T* to, u64* signs) {
  const Map& map = job.map;
  const i64 pitch = 1LL << map.column_bits;
  const i64 start = entries_before(map, origin), first = greater(start, job.first);
  const i64 end = lesser(entries_before(map, origin + width), job.first + job.count);
  if (first >= end) return false;
  for (int at = 0; at < width; at += kWordSigns) *signs++ = entry_signs(map, origin + at);
  if (end - first < width) clear(to, width);
  if (pitch >= width || pitch == map.columns) {
    read_features(job.right, sample, 0, {first - job.first, end - first}, to + (first - start));
    return true;
  }
  // Short rows are read in one go, and then moved apart. Each writes over its neighbour's start.
  alignas(64) T packed[kStaged + kLanes<T>] = {};
  read_features(job.right, sample, 0, {first - job.first, end - first}, packed + (first - start));
  const Vector<T> columns = splat<T>(map.columns) - lane_numbers<T>();
  for (const T* row = packed; row < packed + (end - start); row += map.columns, to += pitch) {
    for (i64 c = 0; c < map.columns; c += kLanes<T>) {
      store(to + c, columns > static_cast<T>(c) ? load(row + c) : Vector<T>{});
    }
  }
  return true;
}

// Signs the staged rows and turns them into lanes. The transform's first levels are done on the
// way.
template <class T>
void unstage(const Stage<T>& stage, int width, T* table) {
  for (int at = 0; at < width; at += kLanes<T>, table += kLanes<T> * kLanes<T>) {
    Vector<T> values[kLanes<T>];
    GRADVAR_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      values[lane] = negated_where(stage.signs[lane][at / kWordSigns] >> at % kWordSigns,
                                   load(stage.values[lane] + at));
      __builtin_prefetch(reinterpret_cast<const void*>(stage.ahead[lane] + at * stage.item_bytes),
                         0, 2);
    }
    transpose(values);
    GRADVAR_UNROLL for (int level = 0; level < __builtin_ctz(kLanes<T>); ++level) {
      butterflies(values, 1 << level);
    }
    GRADVAR_UNROLL for (int i = 0; i < kLanes<T>; ++i) store(table + i * kLanes<T>, values[i]);
  }
}

// fill(offset, width, stage) stages features of the table's 2^bits, or says that all are zero.
template <class T, class Fill>
GRADVAR_INLINE void transform_into(T* table, int bits, Fill fill) {
  Stage<T> stage;
  const int width = static_cast<int>(lesser<i64>(kStaged, 1LL << bits));
  for (i64 offset = 0; offset < 1LL << bits; offset += width) {
    T* rows = table + offset * kLanes<T>;
    fill(offset, width, stage) ? unstage(stage, width, rows) : clear(rows, width * kLanes<T>);
  }
  fwht_groups(
      {table, table, kDtype<T>, 1, bits - __builtin_ctz(kLanes<T>), kLanes<T> * kLanes<T>, 1});
}

template <class T>
void table_of_factor(const CpuPlan& plan, const Patch& patch, bool is_left, const Lane* lanes,
                     T* table) {
  const Job& job = plan.job;
  const View& view = is_left ? job.left : job.right;
  const Stretch& stretch = is_left ? patch.rows : patch.columns;
  const i64 shift = is_left ? -job.first : patch.group * job.map.columns;
  transform_into(table, stretch.bits, [&](i64 offset, int width, Stage<T>& stage) {
    const i64 origin = stretch.origin + offset;
    if (origin >= stretch.end || origin + width <= stretch.first) return false;
    stage_factor(view, stretch, shift, is_left ? job.map.row_signs : job.map.column_signs, lanes,
                 origin, width, stage);
    if (job.source == Source::kLookup) finish_lookups(job, lanes, origin, width, stage);
    const bool is_last = origin + width >= stretch.end;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      expect(stage, lane, view, lanes[lane].piece, lanes[lane].position + is_last * plan.spread,
             (is_last ? stretch.first : origin + width) + shift);
    }
    return true;
  });
}

template <class T>
void table_of_entries(const CpuPlan& plan, int bits, const Lane* lanes, T* table) {
  const Job& job = plan.job;
  transform_into(table, bits, [&](i64 offset, int width, Stage<T>& stage) {
    const i64 ahead = offset + width < 1LL << bits ? offset + width : i64{plan.spread} << bits;
    bool has_any = false;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const Lane& at = lanes[lane];
      const i64 run = at.position << bits;
      expect(stage, lane, job.right, at.piece, 0, entries_before(job.map, run + ahead) - job.first);
      if (!at.is_empty && stage_entries(job, at.piece, run + offset, width, stage.values[lane],
                                        stage.signs[lane])) {
        has_any = true;
      } else {
        clear(stage.values[lane], width);
        clear(stage.signs[lane], kStaged / kWordSigns);
      }
    }
    return has_any;
  });
}

}  // namespace
}  // namespace gradvar::GRADVAR_ISA
