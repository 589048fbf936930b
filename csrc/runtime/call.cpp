#include "runtime/call.h"

#include "core/internal.h"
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
