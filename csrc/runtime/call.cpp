#include "runtime/call.h"

#include "core/internal.h"
#include "core/view.h"
#include "runtime/launcher.h"

namespace gradvar {
namespace {
constexpr size_t kAlignment = 256;
constexpr i64 kLargestSize = 1LL << 56;
}  // namespace

i64 checked_product(i64 a, i64 b, const char* what) {
  i64 product;
  GRADVAR_REQUIRE(!__builtin_mul_overflow(a, b, &product) && product <= kLargestSize,
                  "the size of %s overflows: %lld x %lld is past 2^56", what, a, b);
  return product;
}

Call::Call(const gradvar_context* context) : context_(checked_struct(context, "context")) {
  GRADVAR_REQUIRE(context_.device == GRADVAR_CPU || context_.device == GRADVAR_CUDA,
                  "context->device is %d; use GRADVAR_CPU or GRADVAR_CUDA", context_.device);
  GRADVAR_REQUIRE(context_.threads >= 0 && context_.threads <= kMaxThreads,
                  "context->threads is %d; use 1 to %d, or 0 for the default", context_.threads,
                  kMaxThreads);
  if (on_gpu()) {
    multiprocessors_ = context_.launcher ? context_.launcher->multiprocessors
                                         : native_multiprocessors(context_.device_index);
  }
}

int Call::architecture() const {
  if (!architecture_) {
    architecture_ = context_.launcher ? context_.launcher->architecture
                                      : native_architecture(context_.device_index);
  }
  return architecture_;
}

i64 Call::check_tensor(const gradvar_tensor& tensor, const char* name, int least_axes,
                       bool integers) const {
  const bool known = integers ? tensor.dtype == GRADVAR_INT32 || tensor.dtype == GRADVAR_INT64
                              : tensor.dtype >= GRADVAR_FLOAT16 && tensor.dtype <= GRADVAR_FLOAT64;
  GRADVAR_REQUIRE(known, "%s must hold %s", name,
                  integers ? "int32 or int64" : "floating-point numbers");
  GRADVAR_REQUIRE(tensor.ndim >= least_axes && tensor.ndim <= GRADVAR_MAX_DIMS,
                  "%s has %d axes; reshape it to have %d to %d", name, tensor.ndim, least_axes,
                  GRADVAR_MAX_DIMS);
  const int alignment = on_gpu() ? item_bytes(Dtype(tensor.dtype)) : 1;
  i64 elements = 1;  // of the other axes, where some are empty
  bool is_empty = false;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const i64 size = tensor.shape[axis], stride = tensor.strides[axis];
    GRADVAR_REQUIRE(size >= 0, "axis %d of %s has the negative length %lld", axis, name, size);
    is_empty |= size == 0;
    if (size <= 1) continue;
    elements = checked_product(elements, size, name);
    GRADVAR_REQUIRE(stride > -kLargestSize && stride % alignment == 0,
                    "%s has a stride of %lld bytes, which is misaligned or out of range", name,
                    stride);
    checked_product(size, magnitude(stride), name);
  }
  if (is_empty) return 0;
  checked_pointer(tensor.data, name, alignment);
  return elements;
}

Team Call::team(i64 tasks) const {
  const i64 threads = context_.threads ? context_.threads : default_threads();
  Team team{static_cast<int>(greater(1LL, lesser(threads, tasks))), context_.progress,
            context_.progress_user};
  if (reported_ >= 0) team.progress_from = team.progress_to = reported_;
  return team;
}

void* Call::reserve_bytes(i64 bytes) {
  const size_t offset = reserved_;
  reserved_ += round_up(bytes, kAlignment);
  peak_ = greater(peak_, reserved_);
  if (!ready_) return nullptr;
  const auto base = reinterpret_cast<uintptr_t>(context_.workspace);
  return reinterpret_cast<void*>((base + kAlignment - 1) / kAlignment * kAlignment + offset);
}

bool Call::make_ready() {
  const size_t needed = peak_ ? peak_ + kAlignment : 0;
  if (context_.required_workspace) {
    *context_.required_workspace = needed;
    return false;
  }
  const size_t given = context_.workspace ? context_.workspace_bytes : 0;
  if (given < needed) {
    fail(GRADVAR_WORKSPACE_TOO_SMALL,
         "context->workspace has %zu bytes and this call needs %zu; ask for the size first, "
         "through context->required_workspace",
         given, needed);
  }
  reserved_ = 0;
  return ready_ = true;
}

void Call::submit_plan() const {
  for (const Step& step : plan_) {
    if (step.blocks > 0x7fffffff) fail(GRADVAR_INTERNAL_ERROR, "a grid is past 2^31 blocks");
    const gradvar_launch launch{step.kernel.source,
                                step.kernel.name.c_str(),
                                static_cast<uint32_t>(step.blocks),
                                static_cast<uint32_t>(step.kernel.threads),
                                static_cast<uint32_t>(step.kernel.shared_bytes),
                                step.parameters.data(),
                                step.parameters.size()};
    if (!context_.launcher) {
      native_launch(launch, context_.device_index, context_.stream);
    } else if (const char* error = context_.launcher->launch(context_.launcher->user, &launch)) {
      fail(GRADVAR_DEVICE_ERROR, "%s: %s", launch.kernel, error);
    }
  }
}

}  // namespace gradvar
