// Runs the CUDA kernels of the file KERNEL_SOURCE on the host, one fiber per CUDA thread.
//
// A fiber runs until it reaches a barrier or a shuffle. Blocks, warps and lanes go in a new random
// order each time, so a missing barrier shows as a wrong value. Shared memory starts as NaN.
#include <math.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace emulator {

using JumpBuffer = void* [5];

enum class State { kNew, kAtBarrier, kAtShuffle, kFinished };

struct Fiber {
  JumpBuffer resume;
  State state;
  unsigned long long offered, received;
  int source_lane;
  unsigned operands;  // how many fragments it has loaded
};

struct Kernel {
  void (*run)(const void*);
  size_t parameter_bytes;
};

// Not a power of two, or the tops of all stacks would compete for a few lines of the cache.
constexpr size_t kStackBytes = (64 << 10) + 320;
constexpr size_t kMaxThreads = 1024, kMaxSharedBytes = 48 << 10;

std::map<std::string, Kernel> kernels;
Fiber fibers[kMaxThreads];
Fiber* running;
JumpBuffer scheduler;
Kernel kernel;
const void* parameters;
alignas(128) unsigned char shared_memory[kMaxSharedBytes];
size_t shared_bytes;
const char* error;
std::mt19937_64 generator;

// The compiler's own jumps cost a fraction of libc's, and swapcontext makes a system call.
[[noreturn]] __attribute__((noinline)) void jump_to(JumpBuffer place) {
  __builtin_longjmp(place, 1);
}

__attribute__((noinline)) void pause(State state) {
  running->state = state;
  if (!__builtin_setjmp(running->resume)) jump_to(scheduler);
}

template <class T>
T from_lane(T value, int lane) {
  std::memcpy(&running->offered, &value, sizeof value);
  running->source_lane = lane;
  pause(State::kAtShuffle);
  std::memcpy(&value, &running->received, sizeof value);
  return value;
}

template <class Type>
Type& shared() {
  if (sizeof(Type) > shared_bytes) error = "the plan gives less shared memory than is used";
  return *reinterpret_cast<Type*>(shared_memory);
}

template <class Parameters>
bool add(const char* name, void (*)(Parameters), void (*run)(const void*)) {
  return kernels.emplace(name, Kernel{run, sizeof(Parameters)}).second;
}

template <class Parameters>
void call(void (*function)(Parameters), const void* bytes) {
  Parameters copy;
  std::memcpy(&copy, bytes, sizeof copy);
  function(copy);
}

}  // namespace emulator

// ---- CUDA's keywords and built-ins

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define GRADVAR_UNROLL_HOT _Pragma("GCC unroll 64")
#define GRADVAR_SHARED(...) emulator::shared<__VA_ARGS__>()
#define GRADVAR_REGISTER(name)          \
  static const bool name##_registered = \
      emulator::add(#name, name, [](const void* bytes) { emulator::call(name, bytes); });

struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads() { emulator::pause(emulator::State::kAtBarrier); }
int __syncthreads_or(int predicate) {
  static int any;
  any = 0;
  __syncthreads();
  any |= predicate != 0;
  __syncthreads();
  const int result = any;
  __syncthreads();
  return result;
}
int __popc(unsigned value) { return __builtin_popcount(value); }
int __popcll(unsigned long long value) { return __builtin_popcountll(value); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::from_lane(value, threadIdx.x % 32 ^ distance);
}

#include "fragments.h"
#include KERNEL_SOURCE

namespace emulator {

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Fibers outlive blocks and launches, so each stack is set up once.
void fiber_main() {
  for (;;) {
    kernel.run(parameters);
    pause(State::kFinished);
  }
}

__attribute__((noinline)) void resume(unsigned thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  running = &fibers[thread];
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (running->state != State::kNew) jump_to(running->resume);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

int count_in(State state, const Fiber* first, unsigned count) {
  return std::count_if(first, first + count, [&](const Fiber& f) { return f.state == state; });
}

// Runs a warp through its shuffles, up to its next barrier or its end.
void advance_warp(unsigned warp) {
  Fiber* lanes = fibers + 32 * warp;
  for (;;) {
    for (unsigned lane : shuffled(32)) resume(32 * warp + lane);
    const int shuffling = count_in(State::kAtShuffle, lanes, 32);
    if (shuffling % 32) error = "only part of a warp reached a shuffle";
    if (shuffling < 32) return;
    for (int lane = 0; lane < 32; ++lane) {
      lanes[lane].received = lanes[lanes[lane].source_lane].offered;
    }
  }
}

void run_block() {
  std::memset(shared_memory, 0xff, shared_bytes);
  for (int waiting = 1; waiting && !error;) {
    for (unsigned warp : shuffled(blockDim.x / 32)) advance_warp(warp);
    waiting = count_in(State::kAtBarrier, fibers, blockDim.x);
    if (waiting % blockDim.x) error = "only part of a block reached a barrier";
  }
}

}  // namespace emulator

// Returns null, or what was wrong.
extern "C" const char* emulate(const char* name, unsigned blocks, unsigned threads,
                               unsigned shared_size, const void* bytes, size_t size) {
  using namespace emulator;
  const auto found = kernels.find(name);
  if (found == kernels.end()) return "no such kernel";
  if (found->second.parameter_bytes != size) return "the parameters have the wrong size";
  if (!blocks || !threads || threads % 32 || threads > kMaxThreads) return "bad grid or block";
  if (shared_size > kMaxSharedBytes) return "more than 48 KiB of shared memory";
  kernel = found->second;
  parameters = bytes;
  shared_bytes = shared_size;
  gridDim.x = blocks;
  blockDim.x = threads;
  error = nullptr;
  for (unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block();
    if (!error) continue;
    for (Fiber& fiber : fibers) fiber = {};
    break;
  }
  return error;
}
