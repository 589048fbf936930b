// Strided input as kernels see it: a number for each sample, position and feature.
#pragma once

#include "core/portable.h"

namespace gradvar {

// The values of gradvar.h, which NVRTC cannot include.
enum class Dtype { kFloat16 = 1, kBfloat16, kFloat32, kFloat64, kInt32, kInt64 };

struct Float16 {
  unsigned short bits;
};
struct Bfloat16 {
  unsigned short bits;
};

template <class T>
constexpr Dtype kDtype = sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64;

GRADVAR_INLINE int item_bytes(Dtype dtype) {
  if (dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16) return 2;
  return dtype == Dtype::kFloat32 || dtype == Dtype::kInt32 ? 4 : 8;
}

GRADVAR_INLINE float value_of(float value) { return value; }
GRADVAR_INLINE double value_of(double value) { return value; }
GRADVAR_INLINE float value_of(Bfloat16 value) {
  return bit_cast<float>(unsigned{value.bits} << 16);
}

GRADVAR_INLINE float value_of(Float16 value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const unsigned size = value.bits & 0x7fff, sign = (value.bits & 0x8000u) << 16;
  const unsigned bits = size < 0x400 ? bit_cast<unsigned>(static_cast<float>(size) * 0x1p-24f)
                                     : (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
  return bit_cast<float>(bits | sign);
#endif
}

// Calls `body` with a value of the dtype's own type. Loads that each chose their type would be
// parted by branches, and would wait for one another.
template <class Body>
GRADVAR_INLINE auto with_storage(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(float{});
  if (dtype == Dtype::kFloat64) return body(double{});
  return dtype == Dtype::kFloat16 ? body(Float16{}) : body(Bfloat16{});
}

// The host may be handed misaligned elements; a GPU is not.
template <class In>
GRADVAR_INLINE In raw_at(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const In*>(address);
#else
  In value;
  GRADVAR_MEMCPY(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
GRADVAR_INLINE T read_as(const char* address, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return raw_at<float>(address);
  if (dtype == Dtype::kFloat64) return static_cast<T>(raw_at<double>(address));
  if (dtype == Dtype::kFloat16) return value_of(raw_at<Float16>(address));
  return value_of(raw_at<Bfloat16>(address));
}

// These two are for dense float32 or float64.
GRADVAR_INLINE void write_as(void* data, i64 index, Dtype dtype, double value) {
  if (dtype == Dtype::kFloat64) {
    static_cast<double*>(data)[index] = value;
  } else {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  }
}

GRADVAR_INLINE double read_at(const void* data, i64 index, Dtype dtype) {
  return dtype == Dtype::kFloat64 ? static_cast<const double*>(data)[index]
                                  : static_cast<const float*>(data)[index];
}

// One flat index over several array axes, innermost first. Strides are in bytes.
struct Axes {
  int count;
  int step[3];  // of a window: how far an increment of the three inner axes moves in the input
  i64 length;
  i64 size[7], stride[7];
};

GRADVAR_INLINE Axes one_axis(i64 size, i64 stride) { return {1, {}, size, {size}, {stride}}; }

// Where an index lies: its bytes from the start, and its coordinates in a window's input.
struct Place {
  i64 offset;
  int at[3];
};

GRADVAR_INLINE i64 offset_of(const Axes& axes, i64 index) {
  i64 offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // a 64-bit division is long, and four at once make kernels spill
#endif
  for (int axis = 0; axis + 1 < axes.count; ++axis) {
    offset += index % axes.size[axis] * axes.stride[axis];
    index /= axes.size[axis];
  }
  return offset + index * axes.stride[axes.count - 1];
}

// A convolution's input is "windowed": its positions are those of the output, its features are
// (channel, kernel offset), and both have exactly four axes. Outside the input it reads as zero.
struct View {
  const char* data;
  Dtype dtype;
  bool windowed;
  i64 sample_stride;
  Axes positions, features;
  int padding[3], extent[3];
  i64 origin;  // what the padding takes off a window's offsets
};

GRADVAR_INLINE Place place_of(const View& view, const Axes& axes, i64 index) {
  if (!view.windowed) return {offset_of(axes, index), {}};
  const i64 rows = index / axes.size[0], planes = rows / axes.size[1], rest = planes / axes.size[2];
  const i64 x = index - rows * axes.size[0], y = rows - planes * axes.size[1];
  const i64 z = planes - rest * axes.size[2];
  return {x * axes.stride[0] + y * axes.stride[1] + z * axes.stride[2] + rest * axes.stride[3],
          {static_cast<int>(x * axes.step[0]), static_cast<int>(y * axes.step[1]),
           static_cast<int>(z * axes.step[2])}};
}

GRADVAR_INLINE bool within(const View& view, int axis, int padded_coordinate) {
  return static_cast<unsigned>(padded_coordinate - view.padding[axis]) <
         static_cast<unsigned>(view.extent[axis]);
}

// The element at two places, one of each Axes; either may include a sample's offset.
template <class T>
GRADVAR_INLINE T element(const View& view, const Place& a, const Place& b) {
  if (view.windowed && !(within(view, 0, a.at[0] + b.at[0]) && within(view, 1, a.at[1] + b.at[1]) &&
                         within(view, 2, a.at[2] + b.at[2]))) {
    return 0;
  }
  return read_as<T>(view.data + (a.offset + b.offset - view.origin), view.dtype);
}

// These two are for views without a window.
GRADVAR_INLINE const char* address_of(const View& view, i64 sample, i64 position, i64 feature) {
  return view.data + (sample * view.sample_stride + offset_of(view.positions, position) +
                      offset_of(view.features, feature));
}

GRADVAR_INLINE double value_at(const View& view, i64 sample, i64 position, i64 feature) {
  return read_as<double>(address_of(view, sample, position, feature), view.dtype);
}

GRADVAR_INLINE i64 index_at(const View& indices, i64 sample, i64 position) {
  const char* address = address_of(indices, sample, position, 0);
  return indices.dtype == Dtype::kInt32 ? raw_at<int>(address) : raw_at<i64>(address);
}

GRADVAR_INLINE bool is_contiguous(const View& view, const Axes& axes) {
  return axes.count == 1 && (axes.length == 1 || axes.stride[0] == item_bytes(view.dtype));
}

// Whether memory is nearer along the features than along the positions.
GRADVAR_INLINE bool runs_along_features(const View& view) {
  if (view.positions.length == 1 || view.features.length == 1) return view.positions.length == 1;
  if (view.windowed) return view.features.size[0] > view.positions.size[0];
  return magnitude(view.features.stride[0]) <= magnitude(view.positions.stride[0]);
}

template <class T>
GRADVAR_INLINE View dense_rows(const T* data, i64 width) {
  return {reinterpret_cast<const char*>(data),
          kDtype<T>,
          false,
          width * i64{sizeof(T)},
          one_axis(1, 0),
          one_axis(width, sizeof(T)),
          {},
          {},
          0};
}

// A view of one position per sample as a view of one sample, so that read_block spans samples.
GRADVAR_INLINE View samples_as_positions(View view, i64 samples) {
  view.positions = one_axis(samples, view.sample_stride);
  return view;
}

GRADVAR_INLINE View from_sample(View view, i64 first) {
  if (view.data) view.data += first * view.sample_stride;
  return view;
}

GRADVAR_INLINE View transposed(View view) {
  const Axes positions = view.positions;
  view.positions = view.features;
  view.features = positions;
  return view;
}

// A step that runs only if an earlier one on the device asked for it, so that a GPU needs no
// synchronisation to decide. Null means always.
using Condition = const int*;
GRADVAR_INLINE bool holds(Condition condition) { return !condition || *condition; }

}  // namespace gradvar
