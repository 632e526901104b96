// mmsyncnorm.ops._C: takes addresses and sizes, and links neither torch nor CUDA.
// ops/_C.pyi lists the arguments.
#include "python.h"
// Python.h must come first.
#include <memory>

#include "cpu/run.h"
#include "cuda/device.h"

namespace mmsyncnorm {
namespace {

using python::Arguments;
using python::ErrorIsSet;

struct Gpu {
  cuda::Device device;
  PyObject* compile;  // (dtype, width, interleaved) -> bytes

  Gpu(const char* driver_path, int ordinal) : device(driver_path, ordinal), compile(nullptr) {}
  ~Gpu() { Py_XDECREF(compile); }

  static Gpu& from(PyObject* capsule) {
    void* gpu = PyCapsule_GetPointer(capsule, "Gpu");
    if (!gpu) throw ErrorIsSet{};
    return *static_cast<Gpu*>(gpu);
  }

  // Needs the GIL, which also guards the device's modules.
  const cuda::Module& module_for(const Call& call) {
    const auto variant = cuda::Variant::of(call);
    if (const cuda::Module* module = device.find(variant)) return *module;
    const std::unique_ptr<PyObject, void (*)(PyObject*)> image(
        PyObject_CallFunction(compile, "iii", variant.dtype, variant.width, variant.interleaved),
        Py_DecRef);
    const char* bytes = image ? PyBytes_AsString(image.get()) : nullptr;
    if (!bytes) throw ErrorIsSet{};
    return *device.load(variant, bytes);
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

Vector read_vector(Arguments& arguments, const Call& call) {
  PyObject* item = arguments.object();
  if (item == Py_None) return {};
  Arguments vector(item);
  return {vector.address(call.shape.channels > 0), vector.integer(), Dtype(vector.integer())};
}

void* read_tensor(Arguments& arguments, const Call& call) {
  return arguments.address(call.shape.elements() > 0);
}

void read_forward(Arguments& arguments, Call& call) {
  call.residual = read_tensor(arguments, call);
  for (Vector* vector : {&call.weight, &call.bias, &call.running_mean, &call.running_var})
    *vector = read_vector(arguments, call);
  call.batches = arguments.address<Index>(true);
  call.table_is_ready = arguments.flag();
}

void read_backward(Arguments& arguments, Call& call) {
  call.grad_output = read_tensor(arguments, call);
  call.output = read_tensor(arguments, call);
  call.grad_residual = read_tensor(arguments, call);
  call.grad_weight = read_vector(arguments, call);
  call.grad_bias = read_vector(arguments, call);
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
  call.message = arguments.address<double>(true);
  call.table = arguments.address<float>(call.shape.stats() > 0);
  call.input = read_tensor(arguments, call);
  call.result = read_tensor(arguments, call);
  (kBackward ? read_backward : read_forward)(arguments, call);

  if (PyLong_Check(target)) {
    const cpu::Kernels& kernels = *cpu::supported_kernels().at(PyLong_AsSize_t(target));
    const python::ReleasedGil released;
    (kBackward ? cpu::backward : cpu::forward)(call, kernels, int(threads_or_stream));
  } else {
    Gpu& gpu = Gpu::from(target);
    const cuda::Module& module = gpu.module_for(call);
    const auto stream = reinterpret_cast<cuda::Handle>(threads_or_stream);
    const python::ReleasedGil released;
    kBackward ? gpu.device.backward(call, module, stream)
              : gpu.device.forward(call, module, stream);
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
  auto gpu = std::make_unique<Gpu>(driver_path, int(arguments.integer()));
  gpu->compile = Py_NewRef(arguments.object());
  return PyCapsule_New(gpu.release(), "Gpu", [](PyObject* capsule) { delete &Gpu::from(capsule); });
}

PyObject* workspace_size(Arguments& arguments) {
  const Gpu& gpu = Gpu::from(arguments.object());
  Call call{};
  read_geometry(arguments.tuple(), call);
  return PyLong_FromLongLong(gpu.device.workspace_size(call.shape, call.dtype));
}

PyMethodDef methods[] = {python::method<run<false>>("forward"),
                         python::method<run<true>>("backward"),
                         python::method<instruction_sets>("instruction_sets"),
                         python::method<open_gpu>("open_gpu"),
                         python::method<workspace_size>("workspace_size"),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace mmsyncnorm

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&mmsyncnorm::definition); }
