// Every kernel, for the native launcher. CuPy and the emulator compile one file at a time.
#include "runtime/launcher.h"

#define GRADVAR_REGISTER(name) \
  static const bool name##_registered = register_kernel(#name, (const void*)name);

#include "ops/fwht/cuda.cuh"
#include "ops/inner/cuda.cuh"
#include "ops/parity/cuda.cuh"
#include "ops/per_sample/cuda.cuh"
#include "ops/sketch/cuda.cuh"
#include "ops/targets/cuda.cuh"
#include "primitives/product/cuda.cuh"
#include "primitives/reduce/cuda.cuh"
