// The runtime's memory, which is the host's.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "runtime.h"

using namespace virtual_card;

namespace {

constexpr int kPinnedHost = -1;  // In place of a device's number.
constexpr size_t kMostPoisonedBytes = 32 << 20;

struct Allocation {
  size_t bytes;
  int device;
};
auto& allocations = *new std::map<const char*, Allocation>;

size_t free_bytes(int device) {
  const std::lock_guard lock(state_mutex);
  size_t left = memory_bytes();
  for (const auto& [start, allocation] : allocations)
    if (allocation.device == device) left -= allocation.bytes;
  return left;
}

cudaError_t allocate(void** memory, size_t bytes, int device) {
  if (const cudaError_t error = check_unsafe_call()) return error;
  const std::lock_guard lock(state_mutex);
  if (bytes > free_bytes(device)) return fail(cudaErrorMemoryAllocation);
  *memory = mmap(nullptr, std::max<size_t>(bytes, 1), PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*memory == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  std::memset(*memory, 0xff, std::min(bytes, kMostPoisonedBytes));  // NaN, until it is written.
  allocations[static_cast<char*>(*memory)] = {bytes, device};
  return cudaSuccess;
}

cudaError_t release(void* memory) {
  if (!memory) return cudaSuccess;
  if (const cudaError_t error = check_unsafe_call()) return error;
  const std::lock_guard lock(state_mutex);
  const size_t bytes = allocations.extract(static_cast<char*>(memory)).mapped().bytes;
  // The addresses are never given out again, so a graph that still uses them crashes.
  mmap(memory, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
  return cudaSuccess;
}

const Allocation* allocation_around(const char* address) {
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(next);
  return address < start + allocation.bytes ? &allocation : nullptr;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return allocate(memory, bytes, current_device);
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return allocate(memory, bytes, kPinnedHost);
}
cudaError_t cudaFree(void* memory) { return release(memory); }
cudaError_t cudaFreeHost(void* memory) { return release(memory); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes(current_device);
  *total = memory_bytes();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard lock(state_mutex);
  *attributes = {};
  if (const Allocation* allocation = allocation_around(static_cast<const char*>(pointer))) {
    const bool is_on_host = allocation->device == kPinnedHost;
    attributes->type = is_on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = is_on_host ? 0 : allocation->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return cudaError_t(enqueue(stream, [=] { std::memmove(to, from, bytes); }));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaError_t(enqueue(stream, [=] { std::memset(to, value, bytes); }));
}
}
