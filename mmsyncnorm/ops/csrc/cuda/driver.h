// The few calls of the CUDA driver that we use, found at run time so that the build needs no CUDA.
#pragma once
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace mmsyncnorm::cuda {

using Handle = void*;  // A context, module, function or stream.

// Lets another process map an allocation.
struct MemoryTicket {
  char bytes[64];
};

class Driver {
  void* library_;

  template <class Signature>
  Signature* find(const char* name) const {
    void* symbol = dlsym(library_, name);
    if (!symbol) throw std::runtime_error(std::string("The CUDA driver lacks ") + name);
    return reinterpret_cast<Signature*>(symbol);
  }

  static void* open(const char* path) {
    void* library = dlopen(path, RTLD_NOW);
    if (!library)
      throw std::runtime_error(std::string("Cannot load the CUDA driver: ") + dlerror());
    return library;
  }

 public:
  template <class... Arguments>
  class Function {
    const Driver& driver_;
    const char* name_;
    int (*function_)(Arguments...);

   public:
    Function(const Driver* driver, const char* name)
        : driver_(*driver), name_(name), function_(driver->find<int(Arguments...)>(name)) {}

    int unchecked(Arguments... arguments) const { return function_(arguments...); }

    void operator()(Arguments... arguments) const {
      const int status = function_(arguments...);
      if (status == 0) return;
      const char* text = nullptr;
      driver_.error_string.unchecked(status, &text);
      throw std::runtime_error(std::string(name_) + " failed with CUDA error " +
                               std::to_string(status) + ": " + (text ? text : "unknown") +
                               ". MMSYNCNORM_BACKEND=reference runs without the CUDA kernels.");
    }
  };

  explicit Driver(const char* path) : library_(open(path)) { init(0); }
  Driver(const Driver&) = delete;

  Function<int, const char**> error_string{this, "cuGetErrorString"};
  Function<unsigned> init{this, "cuInit"};
  Function<int*, int> get_device{this, "cuDeviceGet"};
  Function<int*, int, int> get_attribute{this, "cuDeviceGetAttribute"};
  Function<Handle*, int> retain_primary_context{this, "cuDevicePrimaryCtxRetain"};
  Function<Handle*> get_context{this, "cuCtxGetCurrent"};
  Function<Handle> push_context{this, "cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{this, "cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{this, "cuThreadExchangeStreamCaptureMode"};
  Function<Handle*, const void*> load_module{this, "cuModuleLoadData"};
  Function<Handle*, Handle, const char*> get_function{this, "cuModuleGetFunction"};
  Function<Handle, int, int> set_function_attribute{this, "cuFuncSetAttribute"};
  Function<void*, unsigned, size_t, Handle> fill_words{this, "cuMemsetD32Async"};
  Function<void**, size_t> allocate{this, "cuMemAlloc_v2"};
  Function<void*> free{this, "cuMemFree_v2"};
  Function<> synchronize{this, "cuCtxSynchronize"};
  Function<MemoryTicket*, void*> share_memory{this, "cuIpcGetMemHandle"};
  Function<void**, MemoryTicket, unsigned> map_memory{this, "cuIpcOpenMemHandle_v2"};
  Function<void*> unmap_memory{this, "cuIpcCloseMemHandle"};
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
           void**, void**>
      launch{this, "cuLaunchKernel"};
};

// Autograd's threads may have no context, and the caller's may belong to another device.
class ContextGuard {
  const Driver& driver_;
  bool pushed_;

 public:
  ContextGuard(const Driver& driver, Handle context) : driver_(driver) {
    Handle current = nullptr;
    driver.get_context(&current);
    pushed_ = current != context;
    if (pushed_) driver.push_context(context);
  }
  ~ContextGuard() {
    Handle popped;
    if (pushed_) driver_.pop_context.unchecked(&popped);
  }
};

// Lets a module load while a stream is being captured into a graph.
class RelaxedCapture {
  const Driver& driver_;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED

 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver.exchange_capture_mode(&mode_);
  }
  ~RelaxedCapture() { driver_.exchange_capture_mode.unchecked(&mode_); }
};

}  // namespace mmsyncnorm::cuda
