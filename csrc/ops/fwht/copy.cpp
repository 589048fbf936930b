// Moves elements between a strided array and a dense one.
#include <cstring>
#include <utility>

#include "ops/fwht/steps.h"
#include "runtime/each.h"

namespace gradvar::fwht {
namespace {

constexpr i64 kSide = 64;  // of a tile that is transposed
constexpr i64 kTileItems = 1 << 14;

// With adjacent axes joined wherever both sides allow, and at least two left.
Copy simplified(const Copy& copy) {
  Copy joined{copy.from, copy.to, copy.item, 0, {1, 1}, {}, {}};
  for (int axis = 0; axis < copy.axes; ++axis) {
    const int last = joined.axes - 1;
    if (last >= 0 && copy.from_stride[axis] == joined.size[last] * joined.from_stride[last] &&
        copy.to_stride[axis] == joined.size[last] * joined.to_stride[last]) {
      joined.size[last] *= copy.size[axis];
    } else {
      joined.size[joined.axes] = copy.size[axis];
      joined.from_stride[joined.axes] = copy.from_stride[axis];
      joined.to_stride[joined.axes++] = copy.to_stride[axis];
    }
  }
  joined.axes = greater(joined.axes, 2);
  return joined;
}

// Makes the axis along which the source is nearest the second, unless it is the first.
bool arrange_to_transpose(Copy& copy) {
  int nearest = 0;
  for (int axis = 1; axis < copy.axes; ++axis) {
    const i64 distance = magnitude(copy.from_stride[axis]);
    if (distance && distance < magnitude(copy.from_stride[nearest])) nearest = axis;
  }
  if (nearest == 0) return false;
  for (i64* field : {copy.size, copy.from_stride, copy.to_stride}) {
    std::swap(field[1], field[nearest]);
  }
  return true;
}

template <int Item>
void copy_run(const char* from, i64 from_stride, char* to, i64 to_stride, i64 count) {
  if (from_stride == Item && to_stride == Item) {
    std::memcpy(to, from, count * Item);
    return;
  }
  for (i64 i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, Item);
}

// Power-of-two strides put a tile's lines in one cache set, so each side is gone through along its
// own lines, with a buffer between them.
template <int Item>
void transpose_tile(const Copy& copy, const char* from, char* to, i64 columns, i64 rows) {
  constexpr i64 kPitch = kSide * Item + 64;
  char buffer[kSide * kPitch];
  for (i64 column = 0; column < columns; ++column) {
    copy_run<Item>(from + column * copy.from_stride[0], copy.from_stride[1],
                   buffer + column * kPitch, Item, rows);
  }
  for (i64 row = 0; row < rows; ++row) {
    copy_run<Item>(buffer + row * Item, kPitch, to + row * copy.to_stride[1], copy.to_stride[0],
                   columns);
  }
}

// Tiles span the first two axes.
template <int Item>
void copy_on_cpu(const Call& call, Copy copy, i64 items) {
  const bool transposes = arrange_to_transpose(copy);
  const i64 width = lesser(copy.size[0], transposes ? kSide : kTileItems);
  const i64 height = lesser(copy.size[1], transposes ? kSide : kTileItems / width);
  const i64 across = ceil_div(copy.size[0], width), down = ceil_div(copy.size[1], height);
  const i64 tiles = items / copy.size[0] / copy.size[1] * across * down;
  const i64 per_task = ceil_div(2 * kTileItems, width * height), tasks = ceil_div(tiles, per_task);
  parallel_for(call.team(tasks), tasks, [&](i64 task, const Worker&) {
    for (i64 tile = task * per_task; tile < lesser(tiles, (task + 1) * per_task); ++tile) {
      const i64 column = tile % across * width, row = tile / across % down * height;
      const i64 columns = lesser(width, copy.size[0] - column);
      const i64 rows = lesser(height, copy.size[1] - row);
      const Offsets at = offsets_of(copy, 2, tile / across / down);
      const char* from =
          copy.from + (at.from + column * copy.from_stride[0] + row * copy.from_stride[1]);
      char* to = copy.to + (at.to + column * copy.to_stride[0] + row * copy.to_stride[1]);
      if (transposes) {
        transpose_tile<Item>(copy, from, to, columns, rows);
        continue;
      }
      for (i64 i = 0; i < rows; ++i) {
        copy_run<Item>(from + i * copy.from_stride[1], copy.from_stride[0],
                       to + i * copy.to_stride[1], copy.to_stride[0], columns);
      }
    }
  });
}

}  // namespace

void copy_elements(Call& call, const Copy& copy) {
  if (!call.ready()) return;
  i64 items = 1;
  for (int axis = 0; axis < copy.axes; ++axis) items *= copy.size[axis];
  if (call.on_gpu()) return for_each(call, simplified(copy), items);
  const auto on_cpu = copy.item == 2   ? copy_on_cpu<2>
                      : copy.item == 4 ? copy_on_cpu<4>
                                       : copy_on_cpu<8>;
  on_cpu(call, simplified(copy), items);
}

}  // namespace gradvar::fwht
