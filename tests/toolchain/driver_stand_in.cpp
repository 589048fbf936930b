// A driver with two GPUs whose memory is the host's. It is compiled against NVIDIA's cuda.h, so it
// has the real names, numbers and layouts, and it refuses what the real one would.
#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

struct CUctx_st {
  int device;
};
struct CUmemPoolHandle_st {
  int device;
};

// The tests read and set this.
struct {
  int start_status, has_pools, active[2], plain_allocations, live, host_copies, peer_copies;
  cuuint64_t kept_bytes;
  int wait_count;
  CUstream waits[4096];
} card = {CUDA_SUCCESS, 1, {}, 0, 0, 0, 0, 0, 0, {}};
extern "C" void* state() { return &card; }

namespace {

constexpr size_t kCardBytes = 1 << 30;
CUctx_st contexts[] = {{0}, {1}};
CUmemPoolHandle_st pools[] = {{0}, {1}};
thread_local CUcontext current;

struct Block {
  size_t bytes;
  int device;
};
std::map<CUdeviceptr, Block> blocks;

int device_of(CUdeviceptr pointer) {
  auto found = blocks.upper_bound(pointer);
  if (found == blocks.begin()) return CU_DEVICE_INVALID;
  --found;
  return pointer < found->first + found->second.bytes ? found->second.device : CU_DEVICE_INVALID;
}

CUresult allocate(CUdeviceptr* pointer, size_t bytes) {
  if (bytes > kCardBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  blocks[*pointer] = {bytes, current->device};
  ++card.live;
  return CUDA_SUCCESS;
}

CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
  return CUDA_SUCCESS;
}

template <class To, class From>
CUresult give(To* to, From value) {
  *to = value;
  return CUDA_SUCCESS;
}

}  // namespace

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error

CUresult cuInit(unsigned) { return CUresult(card.start_status); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the driver refuses"); }
CUresult cuDeviceGetCount(int* count) { return give(count, 2); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, kCardBytes); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::strncpy(name, device ? "second" : "first", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const std::map<int, int> known{{CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 3},
                                 {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
                                 {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 6},
                                 {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, card.has_pools}};
  REQUIRE(known.count(attribute), INVALID_VALUE);
  return give(value, known.at(attribute));
}

CUresult cuCtxGetDevice(CUdevice* device) {
  REQUIRE(current, INVALID_CONTEXT);
  return give(device, current->device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  card.active[device] = 1;
  return give(context, contexts + device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, card.active[device]);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  REQUIRE(count == 1 && attributes[0] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, INVALID_VALUE);
  return give(static_cast<int*>(values[0]), device_of(pointer));
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* given) {
  CUmemPoolProps expected;
  std::memset(&expected, 0, sizeof expected);
  expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location = {CU_MEM_LOCATION_TYPE_DEVICE, given->location.id};
  REQUIRE(card.has_pools && !std::memcmp(&expected, given, sizeof expected), INVALID_VALUE);
  return give(pool, pools + given->location.id);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, INVALID_VALUE);
  return give(&card.kept_bytes, *static_cast<cuuint64_t*>(value));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t bytes, CUmemoryPool pool, CUstream) {
  REQUIRE(current && current->device == pool->device, INVALID_CONTEXT);
  return allocate(pointer, bytes);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  REQUIRE(current, INVALID_CONTEXT);
  ++card.plain_allocations;
  return allocate(pointer, bytes);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream) {
  REQUIRE(current && current->device == device_of(pointer), INVALID_CONTEXT);
  blocks.erase(pointer);
  std::free(reinterpret_cast<void*>(pointer));
  return give(&card.live, card.live - 1);
}

CUresult cuMemFree(CUdeviceptr pointer) { return cuMemFreeAsync(pointer, nullptr); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  REQUIRE(current && current->device == std::max(device_of(to), device_of(from)), INVALID_CONTEXT);
  card.host_copies += bytes > 1024;  // and not only a few checked numbers
  return copy(to, from, bytes);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream) {
  REQUIRE(device_of(to) == to_context->device && device_of(from) == from_context->device,
          INVALID_CONTEXT);
  ++card.peer_copies;
  return copy(to, from, bytes);
}

CUresult cuStreamSynchronize(CUstream stream) {
  REQUIRE(current, INVALID_CONTEXT);
  return give(card.waits + card.wait_count++ % 4096, stream);
}
