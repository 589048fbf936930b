// What a plan must know before it lets a kernel read a view with wide loads.
#pragma once

#include "core/view.h"

namespace gradvar {

inline bool starts_on(const View& view, i64 bytes) {
  return reinterpret_cast<u64>(view.data) % bytes == 0;
}

inline bool steps_by(const Axes& axes, i64 bytes) {
  for (int axis = 0; axis < axes.count; ++axis) {
    if (axes.size[axis] > 1 && axes.stride[axis] % bytes) return false;
  }
  return true;
}

// Whether the view is made of whole, aligned runs of `count` elements along one of its Axes.
inline bool has_runs(const View& view, const Axes& along, const Axes& other, int count) {
  const i64 bytes = count * item_bytes(view.dtype);
  return !view.windowed && is_contiguous(view, along) && along.length % count == 0 &&
         starts_on(view, bytes) && view.sample_stride % bytes == 0 && steps_by(other, bytes);
}

}  // namespace gradvar
