// mmsyncnorm.ops._C: sees tensors only through Python, and links neither torch nor CUDA.
// ops/_C.pyi lists the arguments.
#include "tensors.h"
// Python.h must come first.
#include <memory>

#include "cpu/run.h"
#include "cuda/device.h"
#include "shared_sum.h"

namespace mmsyncnorm {
namespace {

using python::Arguments;
using python::ErrorIsSet;
using python::Torch;

constexpr bool kReads = false, kWrites = true;

struct Gpu {
  cuda::Device device;
  PyObject* compile = nullptr;   // (dtype, width, layout) -> bytes
  PyObject* allocate = nullptr;  // (size) -> a float64 tensor

  Gpu(const char* driver_path, int ordinal, bool single_kernel)
      : device(driver_path, ordinal, single_kernel) {}
  ~Gpu() {
    Py_XDECREF(compile);
    Py_XDECREF(allocate);
  }

  static Gpu& from(PyObject* capsule) {
    void* gpu = PyCapsule_GetPointer(capsule, "Gpu");
    if (!gpu) throw ErrorIsSet{};
    return *static_cast<Gpu*>(gpu);
  }

  // Needs the GIL, which also guards the device's modules.
  const cuda::Module& module_for(const cuda::Variant& variant) {
    if (const cuda::Module* module = device.find(variant)) return *module;
    const python::Owned image = python::owned(
        PyObject_CallFunction(compile, "iii", variant.dtype, variant.width, variant.layout));
    const char* bytes = PyBytes_AsString(image.get());
    if (!bytes) throw ErrorIsSet{};
    return *device.load(variant, bytes);
  }

  // Scratch memory comes from torch at every call, which is safe on any stream and in a CUDA graph.
  void run(const Call& call, bool backward, cuda::Handle stream) {
    const cuda::Work work = device.prepare(call, backward);
    const cuda::Module& module = module_for(work.variant);
    const python::Owned scratch =
        python::owned(work.scratch_size ? PyObject_CallFunction(allocate, "L", work.scratch_size)
                                        : Py_NewRef(Py_None));
    void* address = Torch::get().address_of(scratch.get(), kWrites, true);
    const python::ReleasedGil released;
    device.run(call, work, module, static_cast<double*>(address), stream);
  }
};

void read_geometry(Arguments geometry, Call& call) {
  call.shape = {geometry.integer(), geometry.integer(), geometry.integer(), geometry.integer()};
  call.dtype = Dtype(geometry.integer());
}

void read_options(Arguments options, Call& call) {
  call.activation = Activation(options.integer());
  call.activation_param = float(options.real());
  call.eps = options.real();
  call.momentum = options.real();
  call.batch_statistics = options.flag();
  call.rank_weighted = options.flag();
}

// These take tensors, or None.
void* read_tensor(Arguments& arguments, const Call& call, bool writes) {
  return Torch::get().address_of(arguments.object(), writes, call.shape.elements() > 0);
}

Vector read_vector(Arguments& arguments, const Call& call, bool writes) {
  return Torch::get().vector(arguments.object(), writes, call.shape.channels);
}

void read_forward(Arguments& arguments, Call& call) {
  call.residual = read_tensor(arguments, call, kReads);
  Arguments state = arguments.tuple();
  call.weight = read_vector(state, call, kReads);
  call.bias = read_vector(state, call, kReads);
  call.running_mean = read_vector(state, call, call.batch_statistics);
  call.running_var = read_vector(state, call, call.batch_statistics);
  call.batches = static_cast<Index*>(Torch::get().address_of(state.object(), kWrites, true));
  call.table_is_ready = arguments.flag();
}

void read_backward(Arguments& arguments, Call& call) {
  call.grad_output = read_tensor(arguments, call, kReads);
  call.output = read_tensor(arguments, call, kReads);
  call.grad_residual = read_tensor(arguments, call, kWrites);
  call.grad_weight = read_vector(arguments, call, kWrites);
  call.grad_bias = read_vector(arguments, call, kWrites);
}

template <bool kBackward>
PyObject* run(Arguments& arguments) {
  PyObject* target = arguments.object();
  const Index threads_or_stream = arguments.integer();
  Call call{};
  call.stages = int(arguments.integer());
  read_geometry(arguments.tuple(), call);
  read_options(arguments.tuple(), call);
  call.from_output = arguments.flag();
  const Torch& torch = Torch::get();
  call.message = static_cast<double*>(torch.address_of(arguments.object(), kWrites, true));
  call.table =
      static_cast<float*>(torch.address_of(arguments.object(), kWrites, call.shape.stats() > 0));
  call.input = read_tensor(arguments, call, kReads);
  call.result = read_tensor(arguments, call, kWrites);
  (kBackward ? read_backward : read_forward)(arguments, call);

  if (PyLong_Check(target)) {
    const cpu::Kernels& kernels = *cpu::supported_kernels().at(PyLong_AsSize_t(target));
    const python::ReleasedGil released;
    (kBackward ? cpu::backward : cpu::forward)(call, kernels, int(threads_or_stream));
  } else {
    Gpu::from(target).run(call, kBackward, reinterpret_cast<cuda::Handle>(threads_or_stream));
  }
  Py_RETURN_NONE;
}

PyObject* instruction_sets(Arguments&) {
  const auto& supported = cpu::supported_kernels();
  PyObject* names = PyTuple_New(supported.size());
  for (size_t i = 0; names && i < supported.size(); ++i)
    PyTuple_SetItem(names, i, PyUnicode_FromString(supported[i]->name));
  return names;
}

PyObject* open_gpu(Arguments& arguments) {
  const char* driver_path = arguments.text();
  const int ordinal = int(arguments.integer());
  auto gpu = std::make_unique<Gpu>(driver_path, ordinal, arguments.flag());
  gpu->compile = Py_NewRef(arguments.object());
  gpu->allocate = Py_NewRef(arguments.object());
  return PyCapsule_New(gpu.release(), "Gpu", [](PyObject* capsule) { delete &Gpu::from(capsule); });
}

PyObject* cuda_variant(Arguments& arguments) {
  Call call{};
  read_geometry(arguments.tuple(), call);
  const cuda::Variant variant = cuda::variant_for(call.shape, call.dtype, 0);
  return Py_BuildValue("iii", variant.dtype, variant.width, variant.layout);
}

PyObject* remember_torch(Arguments& arguments) {
  Torch::get().remember(arguments);
  Py_RETURN_NONE;
}

PyObject* state_fits(Arguments& arguments) {
  const Arguments state = arguments.tuple();
  PyObject* shape = arguments.object();
  PyObject* device = arguments.object();
  const int dtype = int(arguments.integer());
  try {
    return PyBool_FromLong(Torch::get().state_fits(state, shape, device, dtype));
  } catch (const ErrorIsSet&) {  // Something is not a dense tensor.
    PyErr_Clear();
    Py_RETURN_FALSE;
  }
}

PyObject* shared_memory_size(Arguments& arguments) {
  return PyLong_FromLongLong(shared_sum::memory_size(int(arguments.integer())));
}

PyObject* sum_in_shared_memory(Arguments& arguments) {
  Arguments fields = arguments.tuple();
  const shared_sum::Group group{fields.address(true), int(fields.integer()), int(fields.integer()),
                                int(fields.integer()), fields.real()};
  const Index tag = arguments.integer();
  double* message = arguments.address<double>(true);
  const Index size = arguments.integer();
  shared_sum::Outcome outcome;
  {
    python::ReleasedGil released;
    outcome = shared_sum::sum(group, tag, message, size, [&] { released.check_signals(); });
  }
  return Py_BuildValue("ii", outcome.status, outcome.rank);
}

PyMethodDef methods[] = {python::method<remember_torch>("remember_torch"),
                         python::method<state_fits>("state_fits"),
                         python::method<shared_memory_size>("shared_memory_size"),
                         python::method<sum_in_shared_memory>("shared_sum"),
                         python::method<run<false>>("forward"),
                         python::method<run<true>>("backward"),
                         python::method<instruction_sets>("instruction_sets"),
                         python::method<open_gpu>("open_gpu"),
                         python::method<cuda_variant>("cuda_variant"),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace mmsyncnorm

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&mmsyncnorm::definition); }
