// Replaces torch's CUDA kernels with its CPU kernels, which run on the card's memory where it lies.
// All above them is torch's own: allocator, streams, autograd's threads, autocast and generators.
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "../cuda/work.h"
#include "compute.h"
#include "rules.h"

using namespace virtual_card;

namespace {

// These launch no kernel.
const std::set<std::string> kLeftAlone = {"empty",
                                          "empty_strided",
                                          "resize_",
                                          "set_",
                                          "is_set_to",
                                          "is_pinned",
                                          "_pin_memory",
                                          "record_stream",
                                          "_local_scalar_dense",
                                          "_efficientzerotensor",
                                          "_fused_sdp_choice"};
// These have no CUDA kernel of their own, and still launch one.
const std::set<std::string> kAlsoReplaced = {"copy_", "convolution", "convolution_backward"};

Values arguments_on_host(const Operator& op, Values arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& value = arguments[i];
    if (value.isGenerator()) value = IValue();
    if (value.isDevice()) value = c10::Device(at::kCPU);
    value = map_tensors(value, [&](const Tensor& x) { return on_host(x, op.writes(i)); });
  }
  return arguments;
}

// A number that is given as a CPU tensor stays, since it may decide the results' type.
Values zeros_like(const Operator& op, Values arguments) {
  const InsideKernel inside;
  for (IValue& value : arguments)
    value = map_tensors(value, [](const Tensor& x) {
      return x.is_cpu() && x.dim() == 0 ? x : at::zeros_like(on_host(x, /*is_written=*/false));
    });
  return arguments_on_host(op, arguments);
}

RandomState advance_generator(const Operator& op, const Values& arguments, c10::Device device) {
  if (!op.handle.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  for (const IValue& argument : arguments)
    if (argument.isGenerator()) generator = argument.toGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(4);
}

Tensor empty_on_card(const Tensor& like, c10::Device device) {
  const c10::impl::ExcludeDispatchKeyGuard hidden_from_modes(c10::python_ks);
  const auto options = like.options().device(device);
  return like.is_non_overlapping_and_dense()
             ? at::empty_strided(like.sizes(), like.strides(), options)
             : at::empty(like.sizes(), options);
}

void copy_all(const std::vector<Tensor>& to, const std::vector<Tensor>& from) {
  const InsideKernel inside;
  for (size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i]);
}

// The tensors among the results that are not also arguments.
std::vector<Tensor> new_tensors(const Operator& op, const Values& results) {
  Values found;
  for (size_t i = 0; i < results.size(); ++i)
    if (!op.handle.schema().returns()[i].alias_info()) found.push_back(results[i]);
  return tensors_in(found);
}

// An argument that the operator returns is itself, and each new tensor gets memory on the card.
Values results_on_card(const Operator& op, const Values& arguments, Values results,
                       c10::Device device) {
  const c10::FunctionSchema& schema = op.handle.schema();
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    if (!alias) {
      results[i] =
          map_tensors(results[i], [&](const Tensor& y) { return empty_on_card(y, device); });
      continue;
    }
    for (size_t j = 0; j < arguments.size(); ++j) {
      const c10::AliasInfo* of_argument = schema.arguments()[j].alias_info();
      if (of_argument && *of_argument == *alias) results[i] = arguments[j];
    }
  }
  return results;
}

// Gives each `out` argument the size that the CPU kernel chose, and its values unless `captures`.
void resize_outputs(const Operator& op, const Values& arguments, const Values& used, Values& hosted,
                    bool captures) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!op.writes(i) || !arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const Tensor on_card = arguments[i].toTensor(), made = used[i].toTensor();
    if (on_card.sizes() == made.sizes()) continue;
    on_card.resize_(made.sizes()).as_strided_(made.sizes(), made.strides());
    hosted[i] = on_host(on_card, /*is_written=*/true);
    if (!captures) copy_all({hosted[i].toTensor()}, {made});
  }
}

void run_on_cpu(const c10::OperatorHandle& handle, Values* stack) {
  const Operator op(handle);
  const Values arguments = torch::jit::pop(*stack, handle.schema().arguments().size());
  const c10::Device device = device_of(op, arguments);
  const c10::cuda::CUDAGuard on_device(device);
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (waits_for_the_card(op, arguments)) c10::cuda::stream_synchronize(stream);

  // A capture runs nothing, so there the results' shapes come from a trial on zeros.
  const bool captures = is_capturing(stream);
  Values hosted = arguments_on_host(op, arguments);
  const Values used = captures ? zeros_like(op, arguments) : hosted;
  const RandomState random = advance_generator(op, arguments, device);
  const Values made = compute(op, used, random && captures ? at::PhiloxCudaState(0, 0) : random);
  resize_outputs(op, arguments, used, hosted, captures);

  const Values results = results_on_card(op, arguments, made, device);
  std::vector<Tensor> targets = new_tensors(op, results);
  for (Tensor& target : targets) target = on_host(target, /*is_written=*/true);
  if (captures) {
    const auto replay = [=] { copy_all(targets, new_tensors(op, compute(op, hosted, random))); };
    C10_CUDA_CHECK(cudaError_t(enqueue(stream, replay)));
  } else {
    copy_all(targets, new_tensors(op, made));
  }
  stack->insert(stack->end(), results.begin(), results.end());
}

bool launches_a_kernel(const Operator& op) {
  if (kLeftAlone.contains(op.name)) return false;
  const c10::FunctionSchema& schema = op.handle.schema();
  if (kAlsoReplaced.contains(op.name) && schema.overload_name().empty()) return true;
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool is_view = alias && !alias->isWrite();
  return !is_view && op.handle.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void virtual_card_replace_kernels() {
  IgnoreWarnings ignore;  // torch warns of each kernel that is overridden.
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle handle = *dispatcher.findOp(name);
    if (name.name.starts_with("aten::") && handle.hasSchema() &&
        launches_a_kernel(Operator(handle)))
      library->impl(toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
  }
}
