// The driver, for our own kernels. It passes them on to the emulation, in stream order.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "work.h"
// The product's own argument types.
#include "cuda/driver.h"
#include "cuda/grid.h"
#include "cuda/peers.h"

using mmsyncnorm::Call;
using mmsyncnorm::cuda::Grid;
using mmsyncnorm::cuda::Handle;
using mmsyncnorm::cuda::MemoryTicket;
using mmsyncnorm::cuda::PeerSum;
using virtual_card::enqueue;

namespace {

enum Status { kSuccess = 0, kInvalidImage = 200, kInvalidContext = 201, kNotSupported = 801 };

// attach.py sets these. Each compiles what it returns, if that is not there yet.
const char* (*emulation_path)();
const char* (*image_for)(const char* nvrtc_options);

std::atomic<void*> emulation;

template <class... Arguments>
int emulate(const char* name, Arguments... arguments) {
  if (!emulation) emulation = dlopen(emulation_path(), RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(emulation, name))(arguments...);
}

struct Kernel {
  Handle emulated;
  bool is_peer_sum;
};

// A graph keeps its own copy of each launch's arguments.
struct Arguments {
  Call call{};
  Grid grid{};
  PeerSum sum{};

  Arguments(const Kernel& kernel, void** given) {
    if (kernel.is_peer_sum) {
      sum = *static_cast<PeerSum*>(given[0]);
    } else {
      call = *static_cast<Call*>(given[0]);
      grid = *static_cast<Grid*>(given[1]);
    }
  }
};

}  // namespace

int virtual_card::kernel_fault() { return emulation ? emulate("emulation_wait") : kSuccess; }

// Each of these takes at most three arguments, none wider than a pointer.
#define PASS_ON(name) \
  int name(void* a, void* b, void* c) { return emulate(#name, a, b, c); }

extern "C" {

void virtual_card_use_emulation(decltype(emulation_path) path, decltype(image_for) image) {
  emulation_path = path;
  image_for = image;
}

PASS_ON(cuCtxGetCurrent)
PASS_ON(cuCtxPopCurrent_v2)
PASS_ON(cuCtxPushCurrent_v2)
PASS_ON(cuCtxSynchronize)
PASS_ON(cuDeviceGet)
PASS_ON(cuDeviceGetAttribute)
PASS_ON(cuDevicePrimaryCtxRetain)
PASS_ON(cuGetErrorString)
PASS_ON(cuIpcCloseMemHandle)
PASS_ON(cuIpcGetMemHandle)
PASS_ON(cuMemAlloc_v2)
PASS_ON(cuMemFree_v2)

// For expandable segments. An older torch wants them to exist even where it uses none.
int cuMemAddressFree() { return kNotSupported; }
int cuMemAddressReserve() { return kNotSupported; }
int cuMemCreate() { return kNotSupported; }
int cuMemMap() { return kNotSupported; }
int cuMemRelease() { return kNotSupported; }
int cuMemSetAccess() { return kNotSupported; }
int cuMemUnmap() { return kNotSupported; }

int cuInit(unsigned) { return kSuccess; }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = true;
  return kSuccess;
}

int cuIpcOpenMemHandle_v2(void** memory, MemoryTicket ticket, unsigned flags) {
  return emulate("cuIpcOpenMemHandle_v2", memory, ticket, flags);
}

int cuMemsetD32Async(unsigned* words, unsigned value, size_t count, Handle stream) {
  return enqueue(stream, [=] { std::fill_n(words, count, value); });
}

// nvrtc.cpp says why the machine code is a list of options.
int cuModuleLoadData(Handle* module, const char* nvrtc_options) {
  const char* image = image_for(nvrtc_options);
  return image && *image ? emulate("cuModuleLoadData", module, image) : kInvalidImage;
}

int cuModuleGetFunction(Kernel** kernel, Handle module, const char* name) {
  *kernel = new Kernel{nullptr, name == std::string_view("peer_sum")};
  return emulate("cuModuleGetFunction", &(*kernel)->emulated, module, name);
}

int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  return emulate("cuFuncSetAttribute", kernel->emulated, attribute, value);
}

int cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   Handle stream, void** given, void** extra) {
  const auto launch = [=](void** arguments) {
    return emulate("cuLaunchKernel", kernel->emulated, blocks, grid_y, grid_z, threads, block_y,
                   block_z, shared_bytes, stream, arguments, extra);
  };
  if (!virtual_card::is_capturing(stream)) return launch(given);

  Handle context;
  emulate("cuCtxGetCurrent", &context);
  if (!context) return kInvalidContext;
  return enqueue(stream, [=, kept = Arguments(*kernel, given)]() mutable {
    void* of_passes[] = {&kept.call, &kept.grid};
    void* of_peer_sum[] = {&kept.sum};
    emulate("cuCtxPushCurrent_v2", context);
    if (const int status = launch(kernel->is_peer_sum ? of_peer_sum : of_passes)) {
      fprintf(stderr, "virtual card: a graph's kernel failed with error %d.\n", status);
      abort();
    }
    Handle popped;
    emulate("cuCtxPopCurrent_v2", &popped);
  });
}
}
