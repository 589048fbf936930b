// The kernels that form gradients from factors.
#pragma once

#include "cuda/each.cuh"
#include "cuda/loads.cuh"
#include "primitives/product/cuda_product.cuh"
#include "primitives/product/jobs.h"

namespace gradvar::product {

GRADVAR_DEVICE i64 offset_at(const View& view, i64 sample, i64 position) {
  return sample * view.sample_stride + offset_of(view.positions, position);
}

template <class T>
GRADVAR_DEVICE void scaled_copy(const Elementwise& job) {
  const Target& target = job.target;
  if (!holds(target.condition)) return;
  const i64 first = static_cast<i64>(blockIdx.x) * kInFlight * kThreads + threadIdx.x;
  const i64 left = target.band.rows * target.band.columns - first;
  const i64 feature = target.band.first_row * target.band.columns + first;
  const i64 stride = job.left.features.stride[0];
  const char* from[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    from[i] = i * kThreads < left ? job.left.data + (feature + i * kThreads) * stride : nullptr;
  }
  double values[kInFlight];
  gather(values, from, job.left.dtype);
  T* to = static_cast<T*>(target.data) + first;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (i * kThreads < left) to[i * kThreads] = static_cast<T>(job.factor * values[i]);
  }
}

// `job.parts` threads share the sums of `Size` adjacent columns.
template <class T, int Size>
GRADVAR_DEVICE void elementwise(const Elementwise& job) {
  auto& shared = GRADVAR_SHARED(ElementwiseShared);
  const Target& target = job.target;
  if (!holds(target.condition)) return;
  const i64 width = target.band.rows * target.band.columns, length = job.left.positions.length;
  const int thread = threadIdx.x, per_block = kThreads / job.parts;
  const bool along_features = runs_along_features(job.left);
  const int part = along_features ? thread / per_block : thread % job.parts;
  const int slot = along_features ? thread % per_block : thread / job.parts;
  for (i64 first = static_cast<i64>(blockIdx.x) * per_block * Size; first < target.outputs * width;
       first += static_cast<i64>(gridDim.x) * per_block * Size) {
    const i64 item = first + slot * Size, output = item / width;
    const i64 feature = target.band.first_row * target.band.columns + item % width;
    const char* left_column = job.left.data + offset_of(job.left.features, feature);
    const char* right_column =
        job.right.data ? job.right.data + offset_of(job.right.features, feature) : nullptr;
    double sums[Size] = {};
    for (Cursor at{output < target.outputs ? output : target.samples, part};
         at.sample < target.samples;) {
      const char *lefts[kInFlight] = {}, *rights[kInFlight] = {};
      double weights[kInFlight] = {}, left[kInFlight * Size], right[kInFlight * Size];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, at.position += job.parts) {
        if (!settle(at, job.pieces, target, length)) continue;
        const Spot spot = spot_of(at, job.pieces, target, length);
        weights[i] = spot.weight;
        lefts[i] = left_column + offset_at(job.left, spot.piece, spot.position);
        if (job.right.data)
          rights[i] = right_column + offset_at(job.right, spot.piece, spot.position);
      }
      gather(left, lefts, job.left.dtype);
      if (job.right.data) gather(right, rights, job.right.dtype);
#pragma unroll
      for (int i = 0; i < kInFlight * Size; ++i)
        sums[i % Size] += weights[i / Size] * left[i] * (job.right.data ? right[i] : 1);
    }
    if (job.parts > 1) {
      __syncthreads();  // the previous parts are read
#pragma unroll
      for (int c = 0; c < Size; ++c) shared.parts[c][thread] = sums[c];
      __syncthreads();  // all parts are there
    }
    if (part > 0 || output >= target.outputs) continue;
#pragma unroll
    for (int c = 0; c < Size; ++c) {
      for (int other = 1; other < job.parts; ++other) {
        sums[c] += shared.parts[c][thread + other * (along_features ? per_block : 1)];
      }
      put(static_cast<T*>(target.data) + item + c, static_cast<T>(job.factor * sums[c]),
          target.accumulate);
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
    for_pieces(lookup.pieces, target, output, [&](i64 piece, double own_weight) {
      const double weight = lookup.factor * own_weight;
      for (i64 position = 0; position < lookup.rows.positions.length; ++position) {
        const i64 index = index_at(lookup.indices, piece, position);
        if (!in_range(lookup, index)) {
          if (part == 0) *to = static_cast<T>(not_a_number());
          continue;
        }
        const i64 row = index - band.first_row;
        if (index != lookup.skipped_row && row >= 0 && row < band.rows &&
            (row & (job.parts - 1)) == part) {
          to[row * band.columns] +=
              static_cast<T>(weight * value_at(lookup.rows, piece, position, column));
        }
      }
    });
  }
}

GRADVAR_KERNEL(product_matrix_f32, ProductParameters, kThreads, 2, product<FmaEngine<float>>)
GRADVAR_KERNEL(product_matrix_f64, ProductParameters, kThreads, 2, product<FmaEngine<double>>)
GRADVAR_KERNEL(product_matrix_tensor, ProductParameters, kThreads, 1, product<TensorEngine<>>)
GRADVAR_KERNEL(product_outer_f32, ProductParameters, kThreads, 4, outer<float>)
GRADVAR_KERNEL(product_outer_f64, ProductParameters, kThreads, 4, outer<double>)
GRADVAR_KERNEL(product_copy_f32, Elementwise, kThreads, 4, scaled_copy<float>)
GRADVAR_KERNEL(product_copy_f64, Elementwise, kThreads, 4, scaled_copy<double>)
GRADVAR_KERNEL(product_elementwise_f32, Elementwise, kThreads, 2, elementwise<float, 1>)
GRADVAR_KERNEL(product_elementwise_f64, Elementwise, kThreads, 2, elementwise<double, 1>)
GRADVAR_KERNEL(product_runs_f32, Elementwise, kThreads, 2, elementwise<float, kColumnRun>)
GRADVAR_KERNEL(product_runs_f64, Elementwise, kThreads, 2, elementwise<double, kColumnRun>)
GRADVAR_KERNEL(product_scatter_f32, Scatter, kThreads, 2, scatter<float>)
GRADVAR_KERNEL(product_scatter_f64, Scatter, kThreads, 2, scatter<double>)
GRADVAR_FOR_EACH(product_clear, Clear)

}  // namespace gradvar::product
