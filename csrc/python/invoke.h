// Running one operation of the C library for Python.
#pragma once

#include <functional>

#include "python/tensor.h"

namespace gradvar::python {

// Raises the Python exception that goes with a failed status.
void check(gradvar_status status);

// Sizes and allocates the workspace, then runs the operation without the GIL. `device` is a Cpu or
// a Gpu of gradvar._backend.devices; `progress` is None or takes the finished fraction.
void invoke(const py::object& device, const py::object& progress,
            const std::function<gradvar_status(const gradvar_context*)>& operation);

}  // namespace gradvar::python
