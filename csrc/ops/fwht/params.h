// What the transform's plan and its kernels share.
#pragma once

#include "core/view.h"

namespace gradvar::fwht {

constexpr int kMaxLevels = 30;

// A dense array (groups, 2^levels, width), transformed along its middle axis and then scaled.
// Level k adds and subtracts the elements that are width * 2^k apart. `to` is `from`, or clear of
// it. With no levels, the width is 1.
struct Dense {
  const void* from;
  void* to;
  Dtype dtype;
  i64 groups;
  int levels;
  i64 width;
  double scale;
};

GRADVAR_INLINE constexpr bool is_power_of_two(i64 value) { return (value & (value - 1)) == 0; }

GRADVAR_INLINE constexpr int ceil_log2(i64 value) {
  int bits = 0;
  while (1LL << bits < value) ++bits;
  return bits;
}

// ---- Results in their storage type, rounded to nearest with ties to even

GRADVAR_INLINE float stored_as(float value, float) { return value; }
GRADVAR_INLINE double stored_as(double value, double) { return value; }

GRADVAR_INLINE Bfloat16 stored_as(float value, Bfloat16) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  Bfloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = bit_cast<unsigned>(value);
  const unsigned nearest = value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000;
  return {static_cast<unsigned short>(nearest >> 16)};
#endif
}

GRADVAR_INLINE Float16 stored_as(float value, Float16) {
#ifdef __CUDA_ARCH__
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = bit_cast<unsigned>(value), size = bits & 0x7fffffff;
  // Near 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
  const unsigned subnormal = bit_cast<unsigned>(bit_cast<float>(size) + 0.5f) - (126u << 23);
  const unsigned normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const unsigned nearest = size < 113u << 23   ? subnormal
                           : size > 255u << 23 ? 0x7e00
                                               : lesser(normal, 0x7c00u);
  return {static_cast<unsigned short>(nearest | (bits >> 16 & 0x8000))};
#endif
}

// ---- Copies between layouts

constexpr int kMaxAxes = 8;

// Axes are innermost first, and strides in bytes.
struct Copy {
  static constexpr const char* kSource = "ops/fwht/cuda.cuh";
  static constexpr const char* kKernel = "fwht_copy";
  const char* from;
  char* to;
  int item, axes;
  i64 size[kMaxAxes], from_stride[kMaxAxes], to_stride[kMaxAxes];
};

struct Offsets {
  i64 from, to;
};

// Where a flat index over the axes from `first` on lies.
GRADVAR_INLINE Offsets offsets_of(const Copy& copy, int first, i64 index) {
  Offsets offsets{0, 0};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int axis = first; axis < copy.axes; ++axis) {
    const i64 rest = axis + 1 < copy.axes ? index / copy.size[axis] : 0;
    offsets.from += (index - rest * copy.size[axis]) * copy.from_stride[axis];
    offsets.to += (index - rest * copy.size[axis]) * copy.to_stride[axis];
    index = rest;
  }
  return offsets;
}

template <class Item>
GRADVAR_INLINE void copy_item(const char* from, char* to) {
  *reinterpret_cast<Item*>(to) = raw_at<Item>(from);
}

// The GPU's job for runtime/each.h.
GRADVAR_INLINE void apply(const Copy& copy, i64 index) {
  const Offsets at = offsets_of(copy, 0, index);
  if (copy.item == 2) copy_item<unsigned short>(copy.from + at.from, copy.to + at.to);
  if (copy.item == 4) copy_item<unsigned>(copy.from + at.from, copy.to + at.to);
  if (copy.item == 8) copy_item<u64>(copy.from + at.from, copy.to + at.to);
}

// ---- The GPU's tiles

// An element's index in a tile is, from the lowest bit: its place in a 16-byte packet, the lane,
// which of the thread's packets, and the warp.
constexpr int kLaneBits = 5, kWarpBits = 3;
constexpr int kWarps = 1 << kWarpBits, kThreads = kWarps << kLaneBits;
constexpr int kFewestPackets = 8, kMostPackets = 32;  // per thread; the most fill 128 registers
constexpr int kExchangeBytes = kWarps * kThreads * 16;

// From a thread's first packet to one of its others. Indices in a tile add bit by bit, so this is
// the same for every thread, and the plan works it out once.
struct Step {
  i64 bytes;
  int rows, columns;
};

// One side of a pass.
struct Access {
  char* data;
  Dtype dtype;
  int warp_stride;  // in the tile's index
  Step steps[kMostPackets];
};

// One trip through memory. The array is a matrix, and each block takes a tile of it that is
// 2^column_bits wide.
struct Pass {
  Access from, to;
  i64 rows, columns;
  int column_bits;
  unsigned tiles_across;
  unsigned levels;  // the bits of the index in a tile that are transformed
  double scale;
};

}  // namespace gradvar::fwht
