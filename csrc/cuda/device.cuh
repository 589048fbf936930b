// How a kernel is declared, and reductions over a warp and a block. The emulator defines the CUDA
// built-ins and GRADVAR_SHARED before it includes this file.
#pragma once

#include "core/portable.h"

#define GRADVAR_DEVICE static __device__ __forceinline__

#ifndef GRADVAR_REGISTER
#define GRADVAR_REGISTER(name)
#endif

// `#pragma unroll`, for the few loops in which the emulator spends its time. It ignores the others.
#ifndef GRADVAR_UNROLL_HOT
#define GRADVAR_UNROLL_HOT _Pragma("unroll")
#endif

// Defines the kernel `name`, which passes its one argument to the device function named last.
// __grid_constant__ lets arrays in that argument be indexed without a copy in local memory.
#define GRADVAR_KERNEL(name, Parameters, threads, resident_blocks, ...)  \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) \
      name(const __grid_constant__ Parameters parameters) {              \
    __VA_ARGS__(parameters);                                             \
  }                                                                      \
  GRADVAR_REGISTER(name)

// All shared memory is dynamic, as one struct whose size the plan states. That lets the emulator
// poison it and check its bounds.
#ifndef GRADVAR_SHARED
#define GRADVAR_SHARED(Type) (*reinterpret_cast<Type*>(gradvar_shared_memory))
extern __shared__ __align__(128) unsigned char gradvar_shared_memory[];
#endif

namespace gradvar {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// Such cards have neither asynchronous copies nor the tensor-core instructions that are used here.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kIsBeforeAmpere = true;
#else
constexpr bool kIsBeforeAmpere = false;
#endif

#ifdef __CUDACC__
GRADVAR_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}
#endif

// The unit of a 16-byte load or store.
template <class T>
struct alignas(16) Packet {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

// Copies `Count` elements from a 16-byte boundary into registers.
template <int Count, class T>
GRADVAR_DEVICE void load_packets(T (&to)[Count], const T* from) {
  constexpr int kSize = Packet<T>::kSize;
  GRADVAR_UNROLL_HOT
  for (int first = 0; first < Count; first += kSize) {
    const Packet<T> packet = *reinterpret_cast<const Packet<T>*>(from + first);
    GRADVAR_UNROLL_HOT
    for (int i = 0; i < kSize; ++i) to[first + i] = packet.at[i];
  }
}

// 8 or 16 bytes, to such a boundary in global memory. The compiler may split a plain assignment
// into one store per word.
template <class Values>
GRADVAR_DEVICE void store_packet(void* to, const Values& values) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof values == 16) {
    __stwb(static_cast<uint4*>(to), bit_cast<uint4>(values));
  } else {
    __stwb(static_cast<uint2*>(to), bit_cast<uint2>(values));
  }
#else
  *static_cast<Values*>(to) = values;
#endif
}

// The same value, but the compiler cannot tell. What follows from it is then worked out in place,
// and not before an enclosing loop, through which it would hold registers.
template <class T>
GRADVAR_DEVICE T opaque(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm volatile("" : "+r"(value));
  } else {
    asm volatile("" : "+l"(value));
  }
#endif
  return value;
}

// Likewise.
GRADVAR_DEVICE unsigned own_thread() {
  unsigned thread = threadIdx.x;
#ifdef __CUDA_ARCH__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < 1024);
#endif
  return thread;
}

// For a value that all lanes have, where the compiler cannot see that, as after a long division.
// Loops that depend on it can then keep their counters and addresses in uniform registers.
GRADVAR_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

GRADVAR_DEVICE i64 grid_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }
GRADVAR_DEVICE i64 grid_threads() { return static_cast<i64>(gridDim.x) * blockDim.x; }

// Every lane gets the sum.
GRADVAR_DEVICE double warp_sum(double value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Every thread gets the sum. `scratch` is shared memory, one entry per warp.
template <int Warps>
GRADVAR_DEVICE double block_sum(double value, double (&scratch)[Warps]) {
  value = warp_sum(value);
  __syncthreads();  // an earlier sum may still be reading scratch
  if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  double total = 0;
  for (int warp = 0; warp < Warps; ++warp) total += scratch[warp];
  return total;
}

}  // namespace gradvar
