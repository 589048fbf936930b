// How products are cut into launches, for steps.cpp and for kernels that do more with their tiles.
#pragma once

#include "primitives/product/gpu_params.h"
#include "runtime/call.h"

namespace gradvar::product {

template <class T>
void launch(Call& call, const Product& job);
template <class T>
void launch(Call& call, Elementwise job, i64 depth);
template <class T>
void launch(Call& call, const Scatter& job, i64 threads);

// Which engine makes a product in T, and how it loads the factors.
template <class T>
Reading reading_of(const Call& call, const Product& job);

// The kernel of that engine, for tiles of that side. Its name is `stem` and "_f32", "_f64" or
// "_tensor".
template <class T, int Side = kSide<T>>
Kernel engine_kernel(const char* source, const std::string& stem, const Reading& reading) {
  if (reading.operand != Operand::kNone) {
    using Shape = TensorShape<Side>;
    return {source, stem + "_tensor", Shape::kThreads, sizeof(EngineShared<Shape>)};
  }
  return {source, stem + (sizeof(T) == 4 ? "_f32" : "_f64"), kThreads,
          sizeof(EngineShared<FmaShape<T, Side>>)};
}

// As many as give a deep product of few tiles enough blocks.
template <class T>
int planes_for(const Call& call, const Product& job);

// Estimated time, in the float32 multiply-adds that one multiprocessor does meanwhile.
template <class T>
double time_of(const Call& call, const Product& job);
constexpr double kLaunchTime = 5e5, kByteTime = 8;

}  // namespace gradvar::product
