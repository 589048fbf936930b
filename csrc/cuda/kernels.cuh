// Every kernel, for the native launcher and the emulator. CuPy compiles one file at a time.
#pragma once

#include "ops/parity/cuda.cuh"
