// gradvar_fwht: its checks, and the way from any two layouts to a dense transform.
#include <algorithm>
#include <cmath>

#include "ops/fwht/steps.h"

namespace gradvar::fwht {
namespace {

static_assert(kMaxAxes == GRADVAR_MAX_DIMS);

// The axes that are longer than 1, from the nearest in `out` to the farthest.
struct Order {
  explicit Order(const gradvar_tensor& out) {
    for (int axis = 0; axis < out.ndim; ++axis) {
      if (out.shape[axis] > 1) axes.push_back(axis);
    }
    std::sort(axes.begin(), axes.end(),
              [&](int a, int b) { return magnitude(out.strides[a]) < magnitude(out.strides[b]); });
  }

  // Whether each axis steps over all that the nearer ones span.
  bool is_nested(const gradvar_tensor& tensor) const {
    i64 span = item_bytes(Dtype(tensor.dtype));
    for (const int axis : axes) {
      if (magnitude(tensor.strides[axis]) < span) return false;
      span += (tensor.shape[axis] - 1) * magnitude(tensor.strides[axis]);
    }
    return true;
  }

  bool have_same_strides(const gradvar_tensor& a, const gradvar_tensor& b) const {
    return std::all_of(axes.begin(), axes.end(),
                       [&](int axis) { return a.strides[axis] == b.strides[axis]; });
  }

  gradvar_tensor packed(gradvar_tensor tensor) const {
    i64 stride = item_bytes(Dtype(tensor.dtype));
    for (const int axis : axes) {
      tensor.strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
    return tensor;
  }

  bool is_dense(const gradvar_tensor& tensor) const {
    return have_same_strides(tensor, packed(tensor)) &&
           reinterpret_cast<u64>(tensor.data) % item_bytes(Dtype(tensor.dtype)) == 0;
  }

  Copy copy(const gradvar_tensor& from, const gradvar_tensor& to) const {
    Copy job{};
    job.from = static_cast<const char*>(from.data);
    job.to = static_cast<char*>(to.data);
    job.item = item_bytes(Dtype(to.dtype));
    for (const int axis : axes) {
      job.size[job.axes] = to.shape[axis];
      job.from_stride[job.axes] = from.strides[axis];
      job.to_stride[job.axes++] = to.strides[axis];
    }
    return job;
  }

  std::vector<int> axes;
};

struct Bounds {
  u64 begin, end;
};

Bounds bounds_of(const gradvar_tensor& tensor) {
  const auto start = reinterpret_cast<u64>(tensor.data);
  Bounds bounds{start, start + item_bytes(Dtype(tensor.dtype))};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const i64 reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? bounds.begin : bounds.end) += reach;
  }
  return bounds;
}

bool may_overlap(const gradvar_tensor& a, const gradvar_tensor& b) {
  const Bounds first = bounds_of(a), second = bounds_of(b);
  return first.begin < second.end && second.begin < first.end;
}

// The transform runs in the order that `out` has in memory, and in `out` itself where it can.
void transform_tensor(Call& call, const gradvar_tensor& x, int axis, double scale,
                      const gradvar_tensor& out, i64 elements) {
  const Order order(out);
  GRADVAR_REQUIRE(order.is_nested(out),
                  "out has elements that share memory, or interleaved axes; pass a dense array");
  const Dtype dtype = Dtype(x.dtype);
  const bool in_place = x.data == out.data && order.have_same_strides(x, out);
  const bool direct = order.is_dense(out) && (in_place || !may_overlap(x, out));
  gradvar_tensor dense = order.packed(out);
  if (!direct) dense.data = call.reserve<char>(checked_product(elements, item_bytes(dtype), "x"));

  const bool reads_x = order.is_dense(x);
  if (!reads_x) copy_elements(call, order.copy(x, dense));
  const i64 length = x.shape[axis];
  const i64 width = length > 1 ? dense.strides[axis] / item_bytes(dtype) : 1;
  transform(call, {reads_x ? x.data : dense.data, dense.data, dtype, elements / length / width,
                   ceil_log2(length), width, scale});
  if (!direct) copy_elements(call, order.copy(dense, out));
}

}  // namespace
}  // namespace gradvar::fwht

using namespace gradvar;
using namespace gradvar::fwht;

gradvar_status gradvar_fwht(const gradvar_tensor* x, int32_t axis, double scale,
                            const gradvar_tensor* out, const gradvar_context* context) {
  return run(context, [&](Call& call) {
    const i64 elements = call.check_tensor(*checked_pointer(x, "x"), "x", 1);
    call.check_tensor(*checked_pointer(out, "out"), "out", 1);
    GRADVAR_REQUIRE(out->dtype == x->dtype && out->ndim == x->ndim &&
                        std::equal(x->shape, x->shape + x->ndim, out->shape),
                    "out must have the shape and the dtype of x");
    GRADVAR_REQUIRE(axis >= 0 && axis < x->ndim, "axis is %d; use 0 to %d", axis, x->ndim - 1);
    const i64 length = x->shape[axis];
    GRADVAR_REQUIRE(length >= 1 && length <= 1 << kMaxLevels && is_power_of_two(length),
                    "x has length %lld along axis %d; pad or cut it to a power of two, up to 2^%d",
                    length, axis, kMaxLevels);
    GRADVAR_REQUIRE(std::isfinite(scale), "scale is %g; it must be finite", scale);
    if (elements) transform_tensor(call, *x, axis, scale, *out, elements);
  });
}
