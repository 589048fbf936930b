// The kernels that form gradients from factors.
#pragma once

#include "cuda/each.cuh"
#include "ops/form/jobs.h"

namespace gradvar::form {

template <class T>
GRADVAR_DEVICE void put(T* to, T value, bool accumulate) {
  *to = accumulate ? *to + value : value;
}

// Writes the first `count` values, as one 16-byte store where it can.
template <class T>
GRADVAR_DEVICE void put_packet(T* to, Packet<T> values, i64 count, bool accumulate) {
  constexpr int kSize = Packet<T>::kSize;
  if (count >= kSize && !accumulate && reinterpret_cast<u64>(to) % 16 == 0) {
    *reinterpret_cast<Packet<T>*>(to) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < count) put(to + i, values.at[i], accumulate);
  }
}

// Adjacent threads take whichever direction is adjacent in memory. A convolution's patches are
// read in place, so no im2col buffer exists.
template <class T>
GRADVAR_DEVICE void load_slab(ProductShared<T>& shared, int side, const View& view, int depth,
                              int features) {
  const bool along_features = runs_along_features(view);
#pragma unroll 4
  for (int i = threadIdx.x; i < kSlab * kSide<T>; i += kThreads) {
    const int k = along_features ? i / kSide<T> : i % kSlab;
    const int f = along_features ? i % kSide<T> : i / kSlab;
    T value = 0;
    if (k < depth && f < features) {
      value = element<T>(view, shared.positions[side][k], shared.features[side][f]);
      if (side == 0) value *= shared.weights[k];
    }
    shared.slabs[side][k][f] = value;
  }
}

template <class T>
GRADVAR_DEVICE void product(const ProductParameters& parameters) {
  constexpr int kRun = Packet<T>::kSize, kHalf = kSide<T> / 2;
  auto& shared = GRADVAR_SHARED(ProductShared<T>);
  const Product& job = parameters.job;
  const Target& target = job.target;
  const Tile tile = tile_at(job, parameters.tiling, blockIdx.x);
  if (!holds(target.condition) || tile.rows <= 0) return;
  const int thread = threadIdx.x, my_row = thread / 16 * kRun, my_column = thread % 16 * kRun;
  if (thread == 0) shared.tile = tile;
  if (thread < kSide<T>) {
    shared.features[0][thread] = place_of(job.left, job.left.features, tile.first_row + thread);
    shared.features[1][thread] =
        place_of(job.right, job.right.features, tile.first_feature + thread);
  }

  T sums[2 * kRun][2 * kRun] = {};
  const i64 length = job.left.positions.length, depth = samples_of(target, tile.output) * length;
  for (i64 start = 0; start < depth; start += kSlab) {
    const int slab = static_cast<int>(lesser<i64>(kSlab, depth - start));
    if (thread < 2 * kSlab && thread % kSlab < slab) {
      const int side = thread / kSlab, k = thread % kSlab;
      const View& view = side ? job.right : job.left;
      const i64 sample = tile.output + (start + k) / length * target.outputs;
      Place place = place_of(view, view.positions, (start + k) % length);
      place.offset += sample * view.sample_stride;
      shared.positions[side][k] = place;
      if (side == 0) shared.weights[k] = static_cast<T>(job.factor * weight_of(target, sample));
    }
    __syncthreads();  // the places are written, and the previous slabs are used up
    load_slab(shared, 0, job.left, slab, static_cast<int>(tile.rows));
    load_slab(shared, 1, job.right, slab, static_cast<int>(tile.columns));
    __syncthreads();  // the slabs are loaded
#pragma unroll 2
    for (int k = 0; k < slab; ++k) {
      T left[2][kRun], right[2][kRun];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_packets(left[half], &shared.slabs[0][k][my_row + half * kHalf]);
        load_packets(right[half], &shared.slabs[1][k][my_column + half * kHalf]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kRun * kRun; ++i) {
        const int r = i / (2 * kRun), c = i % (2 * kRun);
        sums[r][c] += left[r / kRun][r % kRun] * right[c / kRun][c % kRun];
      }
    }
  }

  T* corner = corner_of<T>(target, shared.tile);
#pragma unroll
  for (int i = 0; i < 4 * kRun; ++i) {
    const int r = i / 2, half = i % 2;
    const int row = my_row + r / kRun * kHalf + r % kRun, column = my_column + half * kHalf;
    Packet<T> values;
#pragma unroll
    for (int c = 0; c < kRun; ++c) values.at[c] = sums[r][half * kRun + c];
    if (row < shared.tile.rows && column < shared.tile.columns) {
      put_packet(corner + row * target.band.columns + column, values, shared.tile.columns - column,
                 target.accumulate);
    }
  }
}

// A product of depth 1 is all stores, so it skips shared memory. A warp writes 512 adjacent bytes
// of a row, and keeps its part of the right factor in registers as it goes down the tile.
template <class T>
GRADVAR_DEVICE void outer(const ProductParameters& parameters) {
  constexpr int kRun = Packet<T>::kSize;
  const Product& job = parameters.job;
  const Target& target = job.target;
  const Tile tile = tile_at(job, parameters.tiling, blockIdx.x);
  const int column = threadIdx.x % kWarp * kRun;
  if (!holds(target.condition) || column >= tile.columns) return;
  const T weight = static_cast<T>(job.factor * weight_of(target, tile.output));
  const Place sample{tile.output * job.right.sample_stride, {}};
  T right[kRun];
#pragma unroll
  for (int c = 0; c < kRun; ++c) {
    const Place place = place_of(job.right, job.right.features, tile.first_feature + column + c);
    right[c] = column + c < tile.columns ? element<T>(job.right, sample, place) : 0;
  }
  T* corner = corner_of<T>(target, tile) + column;
#pragma unroll 4
  for (int row = threadIdx.x / kWarp; row < tile.rows; row += kThreads / kWarp) {
    const char* address = address_of(job.left, tile.output, 0, tile.first_row + row);
    const T left = weight * read_as<T>(address, job.left.dtype);
    Packet<T> values;
#pragma unroll
    for (int c = 0; c < kRun; ++c) values.at[c] = left * right[c];
    put_packet(corner + row * target.band.columns, values, tile.columns - column,
               target.accumulate);
  }
}

template <class T>
GRADVAR_DEVICE void elementwise(const Elementwise& job) {
  auto& shared = GRADVAR_SHARED(ElementwiseShared);
  const Target& target = job.target;
  if (!holds(target.condition)) return;
  const i64 width = target.band.rows * target.band.columns, length = job.left.positions.length;
  const int thread = threadIdx.x, per_block = kThreads / job.parts;
  const bool along_features = runs_along_features(job.left);
  const int part = along_features ? thread / per_block : thread % job.parts;
  const int slot = along_features ? thread % per_block : thread / job.parts;
  for (i64 first = static_cast<i64>(blockIdx.x) * per_block; first < target.outputs * width;
       first += static_cast<i64>(gridDim.x) * per_block) {
    const i64 item = first + slot, output = item / width;
    const i64 feature = target.band.first_row * target.band.columns + item % width;
    const i64 depth = output < target.outputs ? samples_of(target, output) * length : 0;
    double sum = 0;
    for (i64 k = part, sample = output, position = part; k < depth;
         k += job.parts, position += job.parts) {
      if (position >= length) {
        sample += position / length * target.outputs;
        position %= length;
      }
      const double right = job.right.data ? value_at(job.right, sample, position, feature) : 1;
      sum += weight_of(target, sample) * value_at(job.left, sample, position, feature) * right;
    }
    if (job.parts > 1) {
      __syncthreads();  // the previous parts are read
      shared.parts[slot * job.parts + part] = sum;
      __syncthreads();  // all parts are there
      for (int other = 1; part == 0 && other < job.parts; ++other) {
        sum += shared.parts[slot * job.parts + other];
      }
    }
    if (part == 0 && output < target.outputs) {
      put(static_cast<T*>(target.data) + item, static_cast<T>(job.factor * sum), target.accumulate);
    }
  }
}

// A thread owns one column of some rows of one output, and adds their tokens in order.
template <class T>
GRADVAR_DEVICE void scatter(const Scatter& job) {
  const Lookup& lookup = job.lookup;
  const Target& target = job.target;
  const Band& band = target.band;
  if (!holds(target.condition)) return;
  for (i64 item = grid_thread(); item < target.outputs * job.parts * band.columns;
       item += grid_threads()) {
    const i64 column = item % band.columns, part = item / band.columns % job.parts;
    const i64 output = item / band.columns / job.parts;
    T* to = static_cast<T*>(target.data) + output * band.rows * band.columns + column;
    for (i64 sample = output; sample < target.samples; sample += target.outputs) {
      const double weight = lookup.factor * weight_of(target, sample);
      for (i64 position = 0; position < lookup.rows.positions.length; ++position) {
        const i64 index = index_at(lookup.indices, sample, position);
        if (!in_range(lookup, index)) {
          if (part == 0) *to = static_cast<T>(not_a_number());
          continue;
        }
        const i64 row = index - band.first_row;
        if (index != lookup.skipped_row && row >= 0 && row < band.rows &&
            (row & (job.parts - 1)) == part) {
          to[row * band.columns] +=
              static_cast<T>(weight * value_at(lookup.rows, sample, position, column));
        }
      }
    }
  }
}

GRADVAR_KERNEL(form_product_f32, ProductParameters, kThreads, 2, product<float>)
GRADVAR_KERNEL(form_product_f64, ProductParameters, kThreads, 2, product<double>)
GRADVAR_KERNEL(form_outer_f32, ProductParameters, kThreads, 4, outer<float>)
GRADVAR_KERNEL(form_outer_f64, ProductParameters, kThreads, 4, outer<double>)
GRADVAR_KERNEL(form_elementwise_f32, Elementwise, kThreads, 2, elementwise<float>)
GRADVAR_KERNEL(form_elementwise_f64, Elementwise, kThreads, 2, elementwise<double>)
GRADVAR_KERNEL(form_scatter_f32, Scatter, kThreads, 2, scatter<float>)
GRADVAR_KERNEL(form_scatter_f64, Scatter, kThreads, 2, scatter<double>)
GRADVAR_FOR_EACH(form_clear, Clear)

}  // namespace gradvar::form
