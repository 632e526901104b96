// The runtime's devices, versions and errors.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>
#include <utility>

#include "runtime.h"

using namespace virtual_card;

namespace {

int device_count() {
  const int count = setting("VIRTUAL_CARDS", 2);
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return count;
  const std::string_view visible = variable;
  if (visible.empty() || visible[0] == '-') return 0;
  return std::min(count, int(std::ranges::count(visible, ',')) + 1);
}

// A process that is forked after the first call cannot use the card.
cudaError_t initialize() {
  static const pid_t first_caller = getpid();
  if (device_count() == 0) return fail(cudaErrorNoDevice);
  return getpid() == first_caller ? cudaSuccess : fail(cudaErrorInitializationError);
}

cudaError_t refuse_machine_code() {
  fprintf(stderr, "virtual card: torch launched a kernel. Add its operator to kernels.cpp.\n");
  return fail(cudaErrorNoKernelImageForDevice);
}

int unsupported() { return cudaErrorNotSupported; }

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return initialize();
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return initialize();
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = initialize()) return error;
  if (device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = {};
  std::strcpy(card->name, "virtual card");
  card->uuid.bytes[0] = device;
  card->pciBusID = device;
  card->major = 8;
  card->multiProcessorCount = 6;
  card->warpSize = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  card->totalGlobalMem = memory_bytes();
  card->l2CacheSize = 1 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(state_mutex);
  for (const auto& capture : captures)
    if (capture->origin->device == current_device)
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  return cudaError_t(kernel_fault());
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

#if CUDART_VERSION >= 12050
// torch looks up many functions at once, and calls few of them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
#endif

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// torch's own kernels are machine code, which nothing here can run.
cudaError_t __cudaGetKernel(void**, const void*) { return cudaSuccess; }
cudaError_t __cudaLaunchKernel() { return refuse_machine_code(); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_machine_code();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return refuse_machine_code();
}
}
