// Forming gradients from their factors, on the call's device. T is the type of the output and of
// the products.
#pragma once

#include "primitives/product/params.h"
#include "runtime/call.h"

namespace gradvar::product {

template <class T>
void run(Call& call, const Product& job);
template <class T>
void run(Call& call, Elementwise job);
template <class T>
void run(Call& call, Scatter job);

// `bytes` is a multiple of 4.
void clear(Call& call, void* data, i64 bytes, Condition condition = nullptr);

}  // namespace gradvar::product
