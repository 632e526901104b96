// Gives a CUDA kernel's results from a CPU kernel, also where the two take different arguments.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include <cstring>
#include <mutex>
#include <optional>
#include <set>

#include "values.h"

namespace virtual_card {

using RandomState = std::optional<at::PhiloxCudaState>;

const std::set<std::string> kAddsInFloat32 = {"convolution", "convolution_backward", "mm", "addmm",
                                              "bmm"};

inline Tensor tensor_or_none(const IValue& value) {
  return value.isNone() ? Tensor() : value.toTensor();
}

inline Tensor widened(const IValue& value) {
  const Tensor& x = value.toTensor();
  return x.element_size() == 2 ? x.to(at::kFloat) : x;
}

inline void cast(Values& values, at::ScalarType from, at::ScalarType to) {
  for (IValue& value : values)
    value = map_tensors(value, [&](const Tensor& x) { return x.dtype() == from ? x.to(to) : x; });
}

inline Values call(const Operator& op, Values stack) {
  op.handle.callBoxed(stack);
  return stack;
}

inline Values call_in_float32(const Operator& op, const Values& arguments, at::ScalarType half) {
  Values wide = arguments;
  cast(wide, half, at::kFloat);
  Values results = call(op, wide);
  for (size_t i = 0; i < arguments.size(); ++i)
    if (op.writes(i) && arguments[i].isTensor())
      arguments[i].toTensor().resize_as_(wide[i].toTensor()).copy_(wide[i].toTensor());
  cast(results, at::kFloat, half);
  return results;
}

// It takes x, weight, bias, running mean, running variance, training, momentum and eps.
inline Values cudnn_batch_norm(const Values& given) {
  const auto [y, mean, invstd] =
      at::native_batch_norm(widened(given[0]), tensor_or_none(given[1]), tensor_or_none(given[2]),
                            tensor_or_none(given[3]), tensor_or_none(given[4]), given[5].toBool(),
                            given[6].toDouble(), given[7].toDouble());
  const Tensor reserve = at::empty({0}, at::kByte);
  return {y.to(given[0].toTensor().dtype()), mean, invstd, reserve};
}

// It takes x, dy, weight, running mean, running variance, mean, invstd and eps.
inline Values cudnn_batch_norm_backward(const Values& given) {
  const auto [dx, weight_grad, bias_grad] = at::native_batch_norm_backward(
      widened(given[1]), widened(given[0]), tensor_or_none(given[2]), tensor_or_none(given[3]),
      tensor_or_none(given[4]), tensor_or_none(given[5]), tensor_or_none(given[6]),
      /*train=*/true, given[7].toDouble(), {true, true, true});
  return {dx.to(given[0].toTensor().dtype()), weight_grad, bias_grad};
}

// It takes x, dim and half_to_float, which only a card accepts.
inline Values softmax(const Operator& op, Values arguments) {
  if (arguments[2].toBool()) arguments[0] = widened(arguments[0]);
  arguments[2] = false;
  return call(op, arguments);
}

// It takes dy, y, dim and the input's type, which only on a card may differ from that of dy.
inline Values softmax_backward(const Operator& op, const Values& given) {
  const Tensor dy = widened(given[0]);
  const Values results = call(op, {dy, widened(given[1]), given[2], dy.scalar_type()});
  return {results[0].toTensor().to(given[3].toScalarType())};
}

inline Values call_as_on_a_card(const Operator& op, const Values& arguments) {
  const std::string& name = op.name;
  const bool is_functional = op.handle.schema().overload_name().empty();
  if (name == "cudnn_batch_norm") return cudnn_batch_norm(arguments);
  if (name == "cudnn_batch_norm_backward") return cudnn_batch_norm_backward(arguments);
  if (is_functional && name.ends_with("_softmax_backward_data") && arguments.size() == 4)
    return softmax_backward(op, arguments);
  if (kAddsInFloat32.contains(name) && arguments[0].toTensor().element_size() == 2)
    return call_in_float32(op, arguments, arguments[0].toTensor().scalar_type());
  try {
    if (name == "_softmax" || name == "_log_softmax") return softmax(op, arguments);
    return call(op, arguments);
  } catch (const c10::Error& error) {  // An older torch lacks many half kernels on a CPU.
    if (!std::strstr(error.what_without_backtrace(), "not implemented for 'Half'")) throw;
    return call_in_float32(op, arguments, at::kHalf);
  }
}

// In a graph, the card's generator is read at each replay.
inline uint64_t seed_for(const at::PhiloxCudaState& state) {
  const uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
  const uint64_t offset =
      state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
  return ((seed + 1) * 0x9E3779B97F4A7C15 + offset) * 0xD1B54A32D192ED03 >> 32;  // Any good mix.
}

// Random draws depend on `random` alone, and leave the CPU's generator as it was.
inline Values compute(const Operator& op, const Values& arguments, const RandomState& random) {
  const InsideKernel inside;
  if (!random) return call_as_on_a_card(op, arguments);
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const Tensor before = generator.get_state();
  generator.set_current_seed(seed_for(*random));
  const Values results = call_as_on_a_card(op, arguments);
  generator.set_state(before);
  return results;
}

}  // namespace virtual_card
