// Forming gradients from their factors, on the call's device. T is the type of the output and of
// the products.
#pragma once

#include <optional>

#include "primitives/product/cpu.h"
#include "runtime/call.h"

namespace gradvar::product {

template <class T>
void run(Call& call, const Product& job);
template <class T>
void run(Call& call, Elementwise job);
template <class T>
void run(Call& call, Scatter job);

// sum (+)= factor * the sum of `count` dense rows of `width` elements.
template <class T>
void sum_rows(Call& call, const T* rows, i64 count, i64 width, double factor, void* sum,
              bool accumulate) {
  const Target target{count, 1, nullptr, {0, width, 1}, sum, accumulate, nullptr};
  run<T>(call, Elementwise{dense_rows(rows, width), {}, factor, target, 1});
}

// ---- For kernels that do more with a product's tiles than to store them

// Tiles shrink until there are about this many tasks. That may not depend on the thread count.
constexpr i64 kEnoughTasks = 6;

struct CpuPlan {
  Tiling tiling;
  std::optional<Boxes> boxes;  // if the convolution kernel suits it
  i64 scratch;                 // elements, for the blocks of the factors
};

// `parts` is how many tasks the caller can make of each tile.
CpuPlan plan_for_cpu(const Product& job, i64 most_columns, i64 parts = 1);
Team team_for(const Call& call, const Product& job, i64 tasks);

// `bytes` is a multiple of 4.
void clear(Call& call, void* data, i64 bytes, Condition condition = nullptr);

}  // namespace gradvar::product
