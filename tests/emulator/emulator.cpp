// Runs the CUDA kernels of the file KERNEL_SOURCE on the host, one fiber per CUDA thread.
//
// A fiber runs until it reaches a barrier, or an instruction of its whole warp. Blocks, warps and
// lanes go in a new random order each time, so a missing barrier shows as a wrong value. Shared
// memory starts as NaN.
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

enum class State { kNew, kAtBarrier, kWithWarp, kFinished };

// From global to shared memory. Without a source it writes zeros.
struct Copy {
  char* to;
  const char* from;
  long group;
};

struct Fiber {
  JumpBuffer resume;
  State state;
  void (*instruction)(void* const* operands_of_lanes);
  void* operands;
  std::vector<Copy> copies;  // that are on their way
  long groups;               // of copies, so far
};

struct Kernel {
  void (*run)(const void*);
  size_t parameter_bytes;
};

// Not a power of two, or the tops of all stacks would compete for a few lines of the cache.
constexpr size_t kStackBytes = (64 << 10) + 320;
constexpr size_t kMaxThreads = 1024, kMaxSharedBytes = 99 << 10;

std::map<std::string, Kernel> kernels;
Fiber fibers[kMaxThreads];
Fiber* running;
JumpBuffer scheduler;
Kernel kernel;
const void* parameters;
alignas(128) unsigned char shared_memory[kMaxSharedBytes];
size_t shared_bytes;
const char* error;
long async_copies, funnel_shifts;  // so far: they show which loop has run
std::mt19937_64 generator;

// The compiler's own jumps cost a fraction of libc's, and swapcontext makes a system call.
[[noreturn]] __attribute__((noinline)) void jump_to(JumpBuffer place) {
  __builtin_longjmp(place, 1);
}

__attribute__((noinline)) void pause(State state) {
  running->state = state;
  if (!__builtin_setjmp(running->resume)) jump_to(scheduler);
}

// The instruction runs once all lanes are here, on the operands of all.
template <class Operands>
Operands with_warp(void (*instruction)(Operands* const*), Operands operands) {
  running->instruction = reinterpret_cast<decltype(running->instruction)>(instruction);
  running->operands = &operands;
  pause(State::kWithWarp);
  return operands;
}

template <class T>
T from_lane(T value, int lane) {
  struct Exchange {
    T offered;
    int source;
    T received;
  };
  const auto exchange = [](Exchange* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->received = lanes[lanes[i]->source]->offered;
  };
  return with_warp<Exchange>(exchange, {value, lane, {}}).received;
}

// Of 16 bytes for each lane. Eight lanes are served at once, so theirs must lie in different banks.
bool check_shared_runs(const char* const (&runs)[32]) {
  for (int first = 0; first < 32; first += 8) {
    unsigned banks = 0;
    for (int lane = first; lane < first + 8; ++lane) {
      const size_t offset = runs[lane] - reinterpret_cast<const char*>(shared_memory);
      if (offset % 16 || offset >= shared_bytes) {
        error = "16 bytes are misaligned, or lie outside shared memory";
      }
      banks |= 1 << offset / 16 % 8;
    }
    if (banks != 0xff) error = "a bank conflict";
  }
  return !error;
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
int __ffs(unsigned value) { return __builtin_ffs(value); }
int __popc(unsigned value) { return __builtin_popcount(value); }
int __popcll(unsigned long long value) { return __builtin_popcountll(value); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::from_lane(value, threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return emulator::from_lane(value, lane);
}

unsigned __ballot_sync(unsigned, bool predicate) {
  const auto vote = [](unsigned* const* lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= *lanes[lane] << lane;
    for (int lane = 0; lane < 32; ++lane) *lanes[lane] = votes;
  };
  return emulator::with_warp<unsigned>(vote, predicate);
}

unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  emulator::funnel_shifts += shift % 32 != 0;
  return static_cast<unsigned>((static_cast<unsigned long long>(high) << 32 | low) >> shift % 32);
}

[[noreturn]] void __trap() { __builtin_trap(); }

#include "async_copy.h"
#include "tensor_cores.h"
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

// Runs a warp up to its next barrier or its end.
void advance_warp(unsigned warp) {
  Fiber* lanes = fibers + 32 * warp;
  while (!error) {
    const unsigned long long order = generator();
    for (unsigned i = 0; i < 32; ++i) resume(32 * warp + (i * (order | 1) + (order >> 32)) % 32);
    if (!count_in(State::kWithWarp, lanes, 32)) return;
    void* operands[32];
    for (int lane = 0; lane < 32; ++lane) {
      operands[lane] = lanes[lane].operands;
      if (lanes[lane].state != State::kWithWarp ||
          lanes[lane].instruction != lanes[0].instruction) {
        error = "only part of a warp reached an instruction that needs all of it";
      }
    }
    if (!error) lanes[0].instruction(operands);
  }
}

void run_block() {
  std::memset(shared_memory, 0xff, shared_bytes);
  for (int waiting = 1; waiting && !error;) {
    for (unsigned warp : shuffled(blockDim.x / 32)) advance_warp(warp);
    waiting = count_in(State::kAtBarrier, fibers, blockDim.x);
    if (!error && waiting % blockDim.x) error = "only part of a block reached a barrier";
  }
}

}  // namespace emulator

extern "C" long async_copies() { return emulator::async_copies; }
extern "C" long funnel_shifts() { return emulator::funnel_shifts; }

// Returns null, or what was wrong.
extern "C" const char* emulate(const char* name, unsigned blocks, unsigned threads,
                               unsigned shared_size, const void* bytes, size_t size) {
  using namespace emulator;
  const auto found = kernels.find(name);
  if (found == kernels.end()) return "no such kernel";
  if (found->second.parameter_bytes != size) return "the parameters have the wrong size";
  if (!blocks || !threads || threads % 32 || threads > kMaxThreads) return "bad grid or block";
  if (shared_size > kMaxSharedBytes) return "more than 99 KiB of shared memory";
  kernel = found->second;
  parameters = bytes;
  shared_bytes = shared_size;
  gridDim.x = blocks;
  blockDim.x = threads;
  error = nullptr;
  for (unsigned block : shuffled(blocks)) {
    blockIdx.x = block;
    run_block();
    for (unsigned thread = 0; thread < threads && !error; ++thread) {
      if (!fibers[thread].copies.empty()) error = "a copy was never waited for";
    }
    if (!error) continue;
    for (Fiber& fiber : fibers) fiber = {};
    break;
  }
  return error;
}
