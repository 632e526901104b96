// A GPU as Python holds it: the device, and what Python does for it.
#pragma once
#include "tensors.h"
// Python.h must come first.
#include "cuda/device.h"

namespace mmsyncnorm::python {

struct Gpu {
  static constexpr const char* kName = "Gpu";

  cuda::Device device;
  PyObject* compile = nullptr;   // (dtype, width, layout, activation) -> bytes
  PyObject* allocate = nullptr;  // (size) -> a float64 tensor

  Gpu(const char* driver_path, int ordinal) : device(driver_path, ordinal) {}
  ~Gpu() {
    Py_XDECREF(compile);
    Py_XDECREF(allocate);
  }

  // Needs the GIL, which also guards the device's modules.
  const cuda::Module& module_for(const cuda::Variant& variant) {
    if (const cuda::Module* module = device.find(variant)) return *module;
    const Owned image = owned(PyObject_CallFunction(compile, "iiii", variant.dtype, variant.width,
                                                    variant.layout, variant.activation));
    const char* bytes = PyBytes_AsString(image.get());
    if (!bytes) throw ErrorIsSet{};
    return *device.load(variant, bytes);
  }

  // Scratch memory comes from torch at every call, which is safe on any stream and in a CUDA graph.
  void run(const Call& call, bool backward, cuda::Handle stream) {
    const cuda::Work work = device.prepare(call, backward);
    const cuda::Module& module = module_for(work.variant);
    const Owned scratch =
        owned(work.scratch_size() ? PyObject_CallFunction(allocate, "L", work.scratch_size())
                                  : Py_NewRef(Py_None));
    void* address = Torch::get().address_of(scratch.get(), kWrites, true);
    const ReleasedGil released;
    device.run(call, work, module, static_cast<double*>(address), stream);
  }
};

}  // namespace mmsyncnorm::python
