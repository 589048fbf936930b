#include <cuda_runtime.h>

#include <cstdio>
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

// The caller's framework relies on the current device, so it is put back.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current GPU");
    if (device_ != previous_) check(cudaSetDevice(device_), "selecting the GPU");
  }
  ~DeviceScope() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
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

void native_launch(const gradvar_launch& launch, int device, void* stream) {
  const DeviceScope scope(device);
  void* arguments[] = {const_cast<void*>(launch.parameters)};
  check(cudaLaunchKernel(kernels().at(launch.kernel), launch.blocks, launch.threads, arguments,
                         launch.shared_bytes, static_cast<cudaStream_t>(stream)),
        launch.kernel);
}

}  // namespace gradvar

using gradvar::check, gradvar::DeviceScope, gradvar::guarded;

gradvar_status gradvar_internal_cuda_devices(int32_t* count) {
  return guarded([&] { check(cudaGetDeviceCount(count), "looking for a GPU"); });
}

gradvar_status gradvar_internal_cuda_name(int32_t device, char* name, size_t capacity) {
  return guarded([&] {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device), "querying the GPU");
    std::snprintf(name, capacity, "%s", properties.name);
  });
}

gradvar_status gradvar_internal_cuda_device_of(const void* data, int32_t* device) {
  return guarded([&] {
    cudaPointerAttributes attributes;
    check(cudaPointerGetAttributes(&attributes, data), "finding an array's GPU");
    *device = attributes.device;
  });
}

gradvar_status gradvar_internal_cuda_allocate(int32_t device, size_t bytes, void** data) {
  return guarded([&] {
    const DeviceScope scope(device);
    check(cudaMalloc(data, bytes), "allocating GPU memory");
  });
}

gradvar_status gradvar_internal_cuda_free(int32_t device, void* data) {
  return guarded([&] {
    const DeviceScope scope(device);
    // Kernels may still be using it, and cudaFree does not promise to wait for them.
    check(cudaDeviceSynchronize(), "waiting for the GPU");
    check(cudaFree(data), "freeing GPU memory");
  });
}

gradvar_status gradvar_internal_cuda_copy(int32_t device, void* stream, void* to, const void* from,
                                          size_t bytes) {
  return guarded([&] {
    const DeviceScope scope(device);
    const auto queue = static_cast<cudaStream_t>(stream);
    if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue), "copying");
    check(cudaStreamSynchronize(queue), "waiting for the GPU");
  });
}
