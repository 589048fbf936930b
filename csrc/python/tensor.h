// A description of someone else's array, which it keeps alive.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "gradvar.h"

namespace gradvar::python {

namespace py = pybind11;

struct Tensor {
  uintptr_t pointer;
  std::vector<int64_t> shape, strides;  // strides in bytes
  std::string dtype;                    // as NumPy names it
  int gpu;                              // the GPU's index, or -1 for host memory
  py::object owner;

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(pointer);
  }
};

// The constant of gradvar.h for a dtype's name; 0 if there is none.
int32_t dtype_code(const std::string& dtype);

// The capsule stays unconsumed, so its producer's destructor frees it along with the Tensor.
Tensor from_dlpack(const py::capsule& capsule);

// Where index i of an axis belongs to sample i / inner % samples: the samples become the first
// axis, and that axis two.
Tensor by_sample(Tensor tensor, size_t axis, int64_t samples, int64_t inner);

void bind_tensor(py::module_& module);

}  // namespace gradvar::python
