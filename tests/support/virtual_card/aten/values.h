// The tensors among an operator's arguments and results.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

namespace virtual_card {

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;

struct Operator {
  c10::OperatorHandle handle;
  std::string name;  // With neither "aten::" nor an overload.

  explicit Operator(const c10::OperatorHandle& handle)
      : handle(handle), name(handle.schema().name().substr(sizeof "aten::" - 1)) {}

  bool writes(size_t argument) const {
    const c10::AliasInfo* alias = handle.schema().arguments()[argument].alias_info();
    return alias && alias->isWrite();
  }
};

template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list[i] = map_tensors(list.get(i), change);
  return list;
}

inline std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  for (const IValue& value : values)
    map_tensors(value, [&](const Tensor& x) { return found.emplace_back(x); });
  return found;
}

// A CPU tensor on the same memory. Like a kernel's argument, it does not keep that memory alive.
inline Tensor on_host(const Tensor& x, bool is_written) {
  if (!x.is_cuda()) return x;
  void* memory = is_written ? x.mutable_data_ptr() : const_cast<void*>(x.const_data_ptr());
  const auto options = x.options().device(at::kCPU);
  Tensor alias = x.numel() ? at::from_blob(memory, x.sizes(), x.strides(), options)
                           : at::empty_strided(x.sizes(), x.strides(), options);
  alias._set_neg(x.is_neg());
  alias._set_conj(x.is_conj());
  return alias;
}

// While this lives, operators are hidden from autograd, Python's modes and the profiler.
class InsideKernel {
  static c10::impl::LocalDispatchKeySet plain_keys() {
    c10::impl::PODLocalDispatchKeySet keys{};
    keys.set_excluded(c10::default_excluded_set |
                      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    return keys;
  }

  c10::impl::ForceDispatchKeyGuard keys_{plain_keys()};
  at::DisableRecordFunctionGuard no_profiler_;
};

}  // namespace virtual_card
