#include "python/tensor.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>

namespace gradvar::python {
namespace {

// The layout of DLPack's DLTensor, which is the start of what a "dltensor" capsule points to.
struct DlpackTensor {
  void* data;
  int32_t device_type, device_index, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
// What a "dltensor_versioned" capsule points to. Its flags may say read-only, and inputs are only
// read.
struct VersionedDlpack {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  DlpackTensor tensor;
};
constexpr int kDlpackCpu = 1, kDlpackCuda = 2, kDlpackPinned = 3, kDlpackManaged = 13;

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, int64_t item) {
  std::vector<int64_t> strides(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; item *= shape[axis]) strides[axis] = item;
  return strides;
}

const DlpackTensor* described_by(const py::capsule& capsule) {
  const bool is_versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned");
  void* pointer =
      PyCapsule_GetPointer(capsule.ptr(), is_versioned ? "dltensor_versioned" : "dltensor");
  if (!pointer) throw py::error_already_set();
  if (!is_versioned) return static_cast<DlpackTensor*>(pointer);
  const auto* versioned = static_cast<VersionedDlpack*>(pointer);
  if (versioned->major != 1)
    throw py::value_error("the array uses a DLPack newer than version 1; upgrade gradvar");
  return &versioned->tensor;
}

// Takes a handle rather than a py::array, which would convert other objects to a hidden copy.
Tensor from_numpy(const py::handle& object, std::string dtype) {
  if (!py::isinstance<py::array>(object)) throw py::type_error("expected a NumPy array");
  const auto array = py::reinterpret_borrow<py::array>(object);
  return {reinterpret_cast<uintptr_t>(array.data()),
          {array.shape(), array.shape() + array.ndim()},
          {array.strides(), array.strides() + array.ndim()},
          std::move(dtype),
          -1,
          array};
}

int64_t item_size(const Tensor& tensor) {
  return std::stoi(tensor.dtype.substr(tensor.dtype.find_first_of("123456789"))) / 8;
}

// With a first axis of length 1, and the others in the order of memory.
Tensor as_one_sample(Tensor tensor) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    axes.emplace_back(tensor.strides[axis], tensor.shape[axis]);
  }
  std::sort(axes.rbegin(), axes.rend());
  tensor.shape = {1};
  tensor.strides = {0};
  for (const auto& [stride, size] : axes) {
    tensor.shape.push_back(size);
    tensor.strides.push_back(stride);
  }
  return tensor;
}

py::tuple as_tuple(const std::vector<int64_t>& values) {
  py::tuple tuple(values.size());
  for (size_t i = 0; i < values.size(); ++i) tuple[i] = values[i];
  return tuple;
}

}  // namespace

Tensor from_dlpack(const py::capsule& capsule) {
  const DlpackTensor* source = described_by(capsule);
  const int type = source->device_type;
  const bool on_gpu = type == kDlpackCuda || type == kDlpackManaged;
  if (!on_gpu && type != kDlpackCpu && type != kDlpackPinned) {
    throw py::value_error("the array is on neither the CPU nor a CUDA GPU; move it to one");
  }
  const char* kinds[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  const std::string kind =
      source->type_code < 6 && source->lanes == 1 ? kinds[source->type_code] : "opaque";
  Tensor tensor{reinterpret_cast<uintptr_t>(source->data) + source->byte_offset,
                {source->shape, source->shape + source->ndim},
                {},
                source->type_code == 6 ? "bool" : kind + std::to_string(source->bits),
                on_gpu ? source->device_index : -1,
                capsule};
  const int64_t item = source->bits / 8;
  tensor.strides = dense_strides(tensor.shape, item);
  for (int axis = 0; source->strides && axis < source->ndim; ++axis) {
    tensor.strides[axis] = source->strides[axis] * item;
  }
  return tensor;
}

Tensor by_sample(Tensor tensor, size_t axis, int64_t samples, int64_t inner) {
  const int64_t stride = tensor.strides.at(axis);
  tensor.shape[axis] /= samples * inner;
  tensor.strides[axis] *= samples * inner;
  tensor.shape.insert(tensor.shape.begin() + axis + 1, inner);
  tensor.strides.insert(tensor.strides.begin() + axis + 1, stride);
  tensor.shape.insert(tensor.shape.begin(), samples);
  tensor.strides.insert(tensor.strides.begin(), stride * inner);
  return tensor;
}

int32_t dtype_code(const std::string& dtype) {
  if (dtype == "float32") return GRADVAR_FLOAT32;
  if (dtype == "float64") return GRADVAR_FLOAT64;
  if (dtype == "float16") return GRADVAR_FLOAT16;
  if (dtype == "bfloat16") return GRADVAR_BFLOAT16;
  if (dtype == "int32") return GRADVAR_INT32;
  if (dtype == "int64") return GRADVAR_INT64;
  return 0;
}

void bind_tensor(py::module_& module) {
  py::class_<Tensor>(module, "Tensor")
      .def(py::init([](uintptr_t pointer, std::vector<int64_t> shape,
                       std::optional<std::vector<int64_t>> strides, int64_t item,
                       int64_t stride_unit, std::string dtype, int gpu, py::object owner) {
        if (strides) {
          for (int64_t& stride : *strides) stride *= stride_unit;
        } else {
          strides = dense_strides(shape, item);
        }
        return Tensor{pointer, std::move(shape), std::move(*strides), std::move(dtype),
                      gpu,     std::move(owner)};
      }))
      .def_static("from_dlpack", from_dlpack)
      .def_static("from_numpy", from_numpy)
      .def("part",
           [](Tensor self, int64_t first, std::vector<int64_t> shape) {
             // Elements first... of a dense array, in another shape.
             const int64_t item = item_size(self);
             self.pointer += first * item;
             self.strides = dense_strides(shape, item);
             self.shape = std::move(shape);
             return self;
           })
      .def("as_one_sample", as_one_sample)
      .def_readonly("pointer", &Tensor::pointer)
      .def_property_readonly("shape", [](const Tensor& self) { return as_tuple(self.shape); })
      .def_property_readonly("strides", [](const Tensor& self) { return as_tuple(self.strides); })
      .def_readonly("dtype", &Tensor::dtype)
      .def_readonly("gpu", &Tensor::gpu)
      .def_readonly("owner", &Tensor::owner);
}

}  // namespace gradvar::python
