// The extension module: glue between Python and the C library, with no mathematics of its own.
#include <pybind11/stl.h>

#include "core/internal.h"
#include "python/invoke.h"

namespace gradvar::python {

void bind_fwht(py::module_& module);
void bind_per_sample(py::module_& module);
void bind_parity(py::module_& module);

namespace {

void bind_devices(py::module_& module) {
  module.def("cpu_settings", [] {
    const char* isa;
    int32_t threads;
    check(gradvar_internal_cpu(&isa, &threads));
    return py::make_tuple(isa, threads);
  });
  module.def("has_threads", [] { return gradvar_internal_has_threads() != 0; });
  module.def("supported_isas", [] {
    py::list names;
    for (int i = 0; const char* name = gradvar_internal_supported_isa(i); ++i) names.append(name);
    return names;
  });
  module.def("check_launcher", [] { check(gradvar_internal_check_launcher()); });
}

}  // namespace
}  // namespace gradvar::python

PYBIND11_MODULE(_native, module) {
  using namespace gradvar::python;
  bind_tensor(module);
  bind_devices(module);
  bind_fwht(module);
  bind_per_sample(module);
  bind_parity(module);
}
