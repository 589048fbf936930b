#include <algorithm>

#include "python/invoke.h"

namespace gradvar::python {
namespace {

// Two tensors of one shape, which the Python side has checked, as the C library takes them.
struct Operands {
  Operands(const Tensor& source, int along, const Tensor& target)
      : x{source.as<void>(), dtype_code(source.dtype), 0, {}, {}},
        out{target.as<void>(), dtype_code(target.dtype), 0, {}, {}} {
    const int count = static_cast<int>(source.shape.size());
    const bool is_empty = std::count(source.shape.begin(), source.shape.end(), 0);
    // Batch axes are joined where they can be, so that arrays of more than eight axes fit.
    for (int i = 0; i < count; ++i) {
      const int64_t size = source.shape[i];
      if (i != along && size == 1) continue;
      const int last = x.ndim - 1;
      if (i != along && last >= 0 && last != axis &&
          (is_empty || (x.strides[last] == size * source.strides[i] &&
                        out.strides[last] == size * target.strides[i]))) {
        set(last, x.shape[last] * size, source.strides[i], target.strides[i]);
        continue;
      }
      if (x.ndim == GRADVAR_MAX_DIMS) {
        throw py::value_error(
            "x and out have more than 8 axes that cannot be joined; reshape them");
      }
      if (i == along) axis = x.ndim;
      set(x.ndim, size, source.strides[i], target.strides[i]);
      out.ndim = ++x.ndim;
    }
  }

  void set(int index, int64_t size, int64_t x_stride, int64_t out_stride) {
    x.shape[index] = out.shape[index] = size;
    x.strides[index] = x_stride;
    out.strides[index] = out_stride;
  }

  gradvar_tensor x, out;
  int axis = -1;
};

}  // namespace

void bind_fwht(py::module_& module) {
  module.def("fwht", [](const py::object& device, const Tensor& x, int axis, double scale,
                        const Tensor& out) {
    const Operands operands(x, axis, out);
    invoke(device, py::none(), [&](const gradvar_context* context) {
      return gradvar_fwht(&operands.x, operands.axis, scale, &operands.out, context);
    });
  });
}

}  // namespace gradvar::python
