#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <string_view>
#include <unordered_map>

#include "core/status.h"
#include "runtime/launcher.h"

namespace gradvar {
namespace {

// In a function, because kernels register while another file's statics are initialised.
auto& kernels() {
  static std::unordered_map<std::string_view, const void*> by_name;
  return by_name;
}

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (error == cudaErrorInsufficientDriver) {
    fail(GRADVAR_DEVICE_ERROR, "no NVIDIA driver was found, or it is too old for CUDA %d",
         CUDART_VERSION / 1000);
  }
  if (error == cudaErrorNoKernelImageForDevice) {
    fail(GRADVAR_DEVICE_ERROR,
         "%s: gradvar was not built for this GPU; rebuild it with CUDAARCHS=native, if the GPU has "
         "compute capability 7.5 or later",
         action);
  }
  fail(GRADVAR_DEVICE_ERROR, "%s: %s", action, cudaGetErrorString(error));
}

// The runtime has opened the driver by the time that these are asked for.
template <class Function>
Function* from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) fail(GRADVAR_DEVICE_ERROR, "the NVIDIA driver has no %s", name);
  return reinterpret_cast<Function*>(function);
}

// The caller's framework relies on the current context, so that is put back, even if there was
// none. Selecting the previous device instead would make a context on it, which is GPU 0 in a new
// thread.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    int current = 0;
    check(cudaGetDevice(&current), "finding the current GPU");
    static const auto get = from_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set = from_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    get(&previous_);
    if (previous_ && current == device) return;
    check(cudaSetDevice(device), "selecting the GPU");
    restore_ = set;
  }
  ~DeviceScope() {
    if (restore_) restore_(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

}  // namespace

bool register_kernel(const char* name, const void* kernel) {
  return kernels().emplace(name, kernel).second;
}

int native_multiprocessors(int device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "querying the GPU");
  return count;
}

int native_architecture(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernels().at("product_clear")), "loading a kernel");
  return attributes.ptxVersion;
}

void native_launch(const gradvar_launch& launch, int device, void* stream) {
  const DeviceScope scope(device);
  const void* kernel = kernels().at(launch.kernel);
  if (launch.shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               launch.shared_bytes),
          launch.kernel);
  }
  void* arguments[] = {const_cast<void*>(launch.parameters)};
  check(cudaLaunchKernel(kernel, launch.blocks, launch.threads, arguments, launch.shared_bytes,
                         static_cast<cudaStream_t>(stream)),
        launch.kernel);
}

}  // namespace gradvar

gradvar_status gradvar_internal_check_launcher() {
  return gradvar::guarded([] {
    int count = 0;
    gradvar::check(cudaGetDeviceCount(&count), "looking for a GPU");
  });
}
