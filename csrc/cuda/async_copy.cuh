// Copies from global to shared memory that do not pass through registers, and are not waited for
// until they are needed. The emulator has these functions of its own.
#pragma once

#include "cuda/device.cuh"

namespace gradvar {

// 16 aligned bytes. One that is not `wanted` writes zeros, and reads nothing.
GRADVAR_DEVICE void start_copy(char* to, const char* from, bool wanted);

// Makes a group of the copies that this thread has started since the last.
GRADVAR_DEVICE void commit_copies();

// Until at most so many of this thread's groups are on their way. Other threads also need a
// barrier to see the rest.
template <int Groups>
GRADVAR_DEVICE void wait_for_copies();

#ifdef __CUDACC__

GRADVAR_DEVICE void start_copy(char* to, const char* from, bool wanted) {
  if constexpr (kIsBeforeAmpere) {
    *reinterpret_cast<uint4*>(to) = wanted ? *reinterpret_cast<const uint4*>(from) : uint4{};
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                 : "memory");
  }
}

GRADVAR_DEVICE void commit_copies() {
  if constexpr (!kIsBeforeAmpere) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int Groups>
GRADVAR_DEVICE void wait_for_copies() {
  if constexpr (!kIsBeforeAmpere) asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

#endif

}  // namespace gradvar
