// What a CUDA kernel's launcher refuses, and when it waits for the card, which no capture allows.
#pragma once
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <set>

#include "values.h"

namespace virtual_card {

const std::set<std::string> kTakeHostTensors = {"copy_", "index", "_index_put_impl_"};

inline c10::Device device_of(const Operator& op, const Values& arguments) {
  for (const IValue& argument : arguments) {
    if (!argument.isDevice()) continue;
    const c10::Device asked = argument.toDevice();
    return {at::kCUDA, asked.has_index() ? asked.index() : c10::cuda::current_device()};
  }
  const std::vector<Tensor> tensors = tensors_in(arguments);
  const c10::Device device = std::ranges::find_if(tensors, &Tensor::is_cuda)->device();
  if (kTakeHostTensors.contains(op.name) || op.name.starts_with("_foreach")) return device;
  for (const Tensor& x : tensors) {
    const bool is_scalar_or_empty = x.is_cpu() && (x.dim() == 0 || x.numel() == 0);
    TORCH_CHECK(x.device() == device || is_scalar_or_empty,
                "Expected all tensors to be on the same device, but found ", device, " and ",
                x.device(), " in ", op.name);
  }
  return device;
}

// It takes the target, the source and non_blocking.
inline bool copy_waits(const Values& given) {
  const Tensor &to = given[0].toTensor(), &from = given[1].toTensor();
  return to.is_cuda() != from.is_cuda() && !given[2].toBool() && to.numel() > 0;
}

// The host must know how many elements a mask selects, unless one number fills them all.
inline bool indexing_waits(const IValue& indices, bool fills) {
  return std::ranges::any_of(tensors_in({indices}), [&](const Tensor& index) {
    return index.is_cpu() || (index.dtype() == at::kBool && !fills);
  });
}

inline bool waits_for_the_card(const Operator& op, const Values& arguments) {
  if (op.name == "copy_") return copy_waits(arguments);
  if (op.name == "index") return indexing_waits(arguments[1], /*fills=*/false);
  if (op.name == "_index_put_impl_") {
    const Tensor& values = arguments[2].toTensor();
    return indexing_waits(arguments[1], values.is_cpu() && values.numel() == 1);
  }
  return op.handle.hasTag(at::Tag::dynamic_output_shape) ||
         op.handle.hasTag(at::Tag::data_dependent_output);
}

}  // namespace virtual_card
