// Every kernel, for the native launcher and the emulator. CuPy compiles one file at a time.
#pragma once

#include "ops/form/cuda.cuh"
#include "ops/fwht/cuda.cuh"
#include "ops/gradients/cuda.cuh"
#include "ops/parity/cuda.cuh"
#include "ops/reduce/cuda.cuh"
#include "ops/targets/cuda.cuh"
