// Reading arguments, raising errors and releasing the GIL, within CPython's stable ABI.
#pragma once
#include <Python.h>

#include <new>
#include <stdexcept>

#include "call.h"

namespace mmsyncnorm::python {

struct ErrorIsSet {};

// Reads a function's arguments, or a tuple's items, from left to right.
class Arguments {
  PyObject* const* items_ = nullptr;
  PyObject* tuple_ = nullptr;
  Py_ssize_t size_, position_ = 0;

  template <class T>
  static T checked(T value) {
    if (value == T(-1) && PyErr_Occurred()) throw ErrorIsSet{};
    return value;
  }

 public:
  Arguments(PyObject* const* items, Py_ssize_t size) : items_(items), size_(size) {}
  explicit Arguments(PyObject* tuple) : tuple_(tuple), size_(checked(PyTuple_Size(tuple))) {}

  PyObject* object() {
    if (position_ == size_) throw std::runtime_error("Too few arguments for mmsyncnorm.ops._C.");
    return tuple_ ? PyTuple_GetItem(tuple_, position_++) : items_[position_++];
  }
  Arguments tuple() { return Arguments(object()); }
  Index integer() { return checked(PyLong_AsLongLong(object())); }
  double real() { return checked(PyFloat_AsDouble(object())); }
  bool flag() { return checked(PyObject_IsTrue(object())); }

  const char* text() {
    const char* text = PyUnicode_AsUTF8AndSize(object(), nullptr);
    if (!text) throw ErrorIsSet{};
    return text;
  }

  // None is null. So is the address of a tensor with no memory, which only an empty one may lack.
  template <class T = void>
  T* address(bool needs_memory = false) {
    PyObject* item = object();
    if (item == Py_None) return nullptr;
    const auto address = checked(PyLong_AsUnsignedLongLong(item));
    if (!address && needs_memory)
      throw std::runtime_error("A tensor has no memory: its storage was freed or never allocated.");
    return reinterpret_cast<T*>(address);
  }
};

// A capsule that owns an object whose type has a `kName`.
template <class T>
T& unwrap(PyObject* capsule) {
  void* object = PyCapsule_GetPointer(capsule, T::kName);
  if (!object) throw ErrorIsSet{};
  return *static_cast<T*>(object);
}

template <class T>
PyObject* wrap(T* object) {
  return PyCapsule_New(object, T::kName, [](PyObject* capsule) { delete &unwrap<T>(capsule); });
}

class ReleasedGil {
  PyThreadState* state_ = PyEval_SaveThread();

 public:
  ~ReleasedGil() { PyEval_RestoreThread(state_); }

  // Runs Python's signal handlers, so that Ctrl-C ends a long wait.
  void check_signals() {
    PyEval_RestoreThread(state_);
    const int failed = PyErr_CheckSignals();
    state_ = PyEval_SaveThread();
    if (failed) throw ErrorIsSet{};
  }
};

template <PyObject* (*kFunction)(Arguments&)>
PyObject* guarded(PyObject*, PyObject* const* items, Py_ssize_t size) {
  try {
    Arguments arguments(items, size);
    return kFunction(arguments);
  } catch (const ErrorIsSet&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <PyObject* (*kFunction)(Arguments&)>
PyMethodDef method(const char* name) {
  const auto function = reinterpret_cast<void (*)()>(guarded<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

}  // namespace mmsyncnorm::python
