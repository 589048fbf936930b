// How products are cut into launches, for steps.cpp and for kernels that do more with their tiles.
#pragma once

#include "primitives/product/params.h"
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

// "_f32", "_f64" or "_tensor": how the names of each engine's kernels end.
template <class T>
const char* suffix_of(const Reading& reading) {
  return reading.operand != Operand::kNone ? "_tensor" : sizeof(T) == 4 ? "_f32" : "_f64";
}

// As many as give a deep product of few tiles enough blocks.
template <class T>
int planes_for(const Call& call, const Product& job);

// Estimated time, in the float32 multiply-adds that one multiprocessor does meanwhile.
template <class T>
double time_of(const Call& call, const Product& job);
constexpr double kLaunchTime = 5e5, kByteTime = 8;

}  // namespace gradvar::product
