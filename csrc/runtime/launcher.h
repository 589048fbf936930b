// The native launcher: launcher.cu where the build has nvcc, no_launcher.cpp elsewhere.
#pragma once

#include "core/internal.h"

namespace gradvar {

bool register_kernel(const char* name, const void* kernel);
int native_multiprocessors(int device);
int native_architecture(int device);
void native_launch(const gradvar_launch& launch, int device, void* stream);

}  // namespace gradvar
