#include "python/invoke.h"

#include <chrono>
#include <exception>
#include <memory>
#include <thread>

#include "core/internal.h"

namespace gradvar::python {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollInterval = std::chrono::milliseconds(50);

// A thread keeps its CPU workspace between calls, up to this size: faulting fresh pages in costs
// as much as a small call's own work. The fused product takes up to 3 MiB for each of its threads.
const size_t kKeptBytes = (26 + 3 * size_t{std::thread::hardware_concurrency()}) << 20;

struct HostWorkspace {
  std::unique_ptr<char[]> data;
  size_t bytes = 0;
};

// The library's callbacks into Python. An exception cannot cross the C ABI, so it waits here.
struct Callbacks {
  py::object progress, launch;
  Clock::time_point polled = Clock::now();
  std::exception_ptr raised = nullptr;

  template <class Body>
  bool fails(Body body) {
    const py::gil_scoped_acquire gil;
    try {
      body();
    } catch (...) {
      raised = std::current_exception();
    }
    return raised != nullptr;
  }
};

int poll(void* user, double fraction) {
  auto& callbacks = *static_cast<Callbacks*>(user);
  if (Clock::now() - callbacks.polled < kPollInterval) return 0;
  callbacks.polled = Clock::now();
  return callbacks.fails([&] {
    if (PyErr_CheckSignals()) throw py::error_already_set();
    if (!callbacks.progress.is_none()) callbacks.progress(fraction);
  });
}

const char* launch(void* user, const gradvar_launch* record) {
  auto& callbacks = *static_cast<Callbacks*>(user);
  const bool failed = callbacks.fails([&] {
    callbacks.launch(
        record->source, record->kernel, record->blocks, record->threads, record->shared_bytes,
        py::bytes(static_cast<const char*>(record->parameters), record->parameter_bytes));
  });
  return failed ? "the launcher raised an exception" : nullptr;
}

}  // namespace

void check(gradvar_status status) {
  if (status == GRADVAR_INVALID_ARGUMENT) throw py::value_error(gradvar_last_error());
  if (status != GRADVAR_OK) throw std::runtime_error(gradvar_last_error());
}

void invoke(const py::object& device, const py::object& progress,
            const std::function<gradvar_status(const gradvar_context*)>& operation) {
  Callbacks callbacks{progress, py::none()};
  gradvar_launcher launcher{0, 0, launch, &callbacks};
  gradvar_context context{};
  context.size = sizeof context;
  context.progress = poll;
  context.progress_user = &callbacks;
  const int gpu = device.attr("index").cast<int>();
  if (gpu >= 0) {
    context.device = GRADVAR_CUDA;
    context.device_index = gpu;
    context.stream = reinterpret_cast<void*>(device.attr("stream").cast<uintptr_t>());
    if (const py::object hook = device.attr("launcher")(); !hook.is_none()) {
      launcher.multiprocessors = hook[py::int_(0)].cast<int32_t>();
      launcher.architecture = hook[py::int_(1)].cast<int32_t>();
      callbacks.launch = hook[py::int_(2)];
      context.launcher = &launcher;
    }
  }

  context.required_workspace = &context.workspace_bytes;
  check(operation(&context));
  context.required_workspace = nullptr;
  // Taken out while in use, since a signal handler may call gradvar in the middle of this call.
  thread_local HostWorkspace spare;
  HostWorkspace host;
  py::object workspace;
  if (gpu < 0 && context.workspace_bytes <= kKeptBytes) {
    std::swap(host, spare);
    if (host.bytes < context.workspace_bytes) {
      host = {std::unique_ptr<char[]>(new char[context.workspace_bytes]), context.workspace_bytes};
    }
    context.workspace = host.data.get();
  } else if (context.workspace_bytes) {
    workspace = device.attr("workspace")(context.workspace_bytes);
    context.workspace = workspace.cast<const Tensor&>().as<void>();
  }

  gradvar_status status;
  {
    const py::gil_scoped_release release;
    status = operation(&context);
  }
  if (host.data) std::swap(host, spare);
  if (callbacks.raised) std::rethrow_exception(callbacks.raised);
  check(status);
}

}  // namespace gradvar::python
