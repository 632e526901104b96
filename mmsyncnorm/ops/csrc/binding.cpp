// mmsyncnorm.ops._C: sees tensors only through Python, and links neither torch nor CUDA.
// ops/_C.pyi lists the arguments.
#include "gpu.h"
// Python.h must come first.
#include <memory>

#include "checks.h"
#include "cpu/run.h"
#include "cpu/threads.h"
#include "state.h"

namespace mmsyncnorm::python {

extern PyMethodDef exchange_methods[];

namespace {

void read_geometry(Arguments geometry, Call& call) {
  call.shape = {geometry.integer(), geometry.integer(), geometry.integer(), geometry.integer()};
  call.dtype = Dtype(geometry.integer());
}

void read_options(Arguments options, Call& call) {
  call.activation = int(options.integer());
  call.activation_param = float(options.real());
  call.eps = options.real();
  call.momentum = options.real();
  call.batch_statistics = options.flag();
  call.rank_weighted = options.flag();
  const bool per_sample = options.flag();
  call.pooled_channels = options.integer();
  if (call.pooled_channels != 1 && !per_sample)
    throw std::invalid_argument("Only the statistics of single samples can pool channels.");
}

// These take tensors, or None.
void* read_tensor(Arguments& arguments, const Call& call, bool writes) {
  return Torch::get().address_of(arguments.object(), writes, call.shape.elements() > 0);
}

// A tensor, None or an Envelope.
void read_sums(PyObject* sums, Call& call) {
  if (PyTuple_Check(sums)) {
    Arguments envelope(sums);
    sums = envelope.object();
    call.tag = envelope.integer();
    call.tag_at = envelope.integer();
  }
  call.sums = static_cast<double*>(Torch::get().address_of(sums, kWrites, true));
}

void read_forward(Arguments& arguments, Call& call) {
  if (PyObject* state = arguments.object(); state != Py_None) StateReader::get().fill(state, call);
  call.repeats = arguments.flag();
}

void read_backward(Arguments& arguments, Call& call) {
  call.grad_output = read_tensor(arguments, call, kReads);
  call.output = read_tensor(arguments, call, kReads);
  call.grad_residual = read_tensor(arguments, call, kWrites);
  for (Vector* gradient : {&call.grad_weight, &call.grad_bias})
    *gradient = Torch::get().fresh_vector(arguments.object(), call.shape.channels);
  call.is_frozen = !call.input && call.output;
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
  read_sums(arguments.object(), call);
  call.coefficients =
      static_cast<float*>(torch.address_of(arguments.object(), kWrites, call.shape.stats() > 0));
  call.input = read_tensor(arguments, call, kReads);
  call.result = read_tensor(arguments, call, kWrites);
  call.residual = read_tensor(arguments, call, kReads);
  (kBackward ? read_backward : read_forward)(arguments, call);
  check_activation(call), check_pooling(call);

  if (PyLong_Check(target)) {
    const cpu::Kernels& kernels = *cpu::supported_kernels().at(PyLong_AsSize_t(target));
    const ReleasedGil released;
    (kBackward ? cpu::backward : cpu::forward)(call, kernels, int(threads_or_stream));
  } else {
    unwrap<Gpu>(target).run(call, kBackward, reinterpret_cast<cuda::Handle>(threads_or_stream));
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

PyObject* use_openmp(Arguments& arguments) {
  auto& [parallel, team_size, thread_number] = cpu::openmp;
  parallel = reinterpret_cast<decltype(parallel)>(arguments.integer());
  team_size = reinterpret_cast<decltype(team_size)>(arguments.integer());
  thread_number = reinterpret_cast<decltype(thread_number)>(arguments.integer());
  Py_RETURN_NONE;
}

PyObject* open_gpu(Arguments& arguments) {
  const char* driver_path = arguments.text();
  const int ordinal = int(arguments.integer());
  auto gpu = std::make_unique<Gpu>(driver_path, ordinal);
  gpu->compile = Py_NewRef(arguments.object());
  gpu->allocate = Py_NewRef(arguments.object());
  return wrap(gpu.release());
}

PyObject* remember_torch(Arguments& arguments) {
  Torch::get().remember(arguments);
  Py_RETURN_NONE;
}

PyObject* state_fits(Arguments& arguments) {
  const Arguments expected = arguments.tuple();
  PyObject* state = arguments.object();
  const bool batch_statistics = arguments.flag();
  try {
    return PyBool_FromLong(StateReader::get().fits(state, batch_statistics, expected));
  } catch (const ErrorIsSet&) {  // Something is not a dense tensor.
    PyErr_Clear();
    Py_RETURN_FALSE;
  }
}

PyObject* is_like(Arguments& arguments) {
  const Arguments expected = arguments.tuple();
  return PyBool_FromLong(Torch::get().is_like(arguments.object(), expected));
}

PyMethodDef methods[] = {method<remember_torch>("remember_torch"),
                         method<state_fits>("state_fits"),
                         method<is_like>("is_like"),
                         method<run<false>>("forward"),
                         method<run<true>>("backward"),
                         method<instruction_sets>("instruction_sets"),
                         method<use_openmp>("use_openmp"),
                         method<open_gpu>("open_gpu"),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace mmsyncnorm::python

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&mmsyncnorm::python::definition);
  if (module && PyModule_AddFunctions(module, mmsyncnorm::python::exchange_methods))
    Py_CLEAR(module);
  return module;
}
