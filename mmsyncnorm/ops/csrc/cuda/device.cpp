#include "device.h"

namespace mmsyncnorm::cuda {
namespace {

// The driver's numbers for what we ask of a device, and set on a kernel.
enum DeviceAttribute {
  kMultiprocessors = 16,
  kMajorCapability = 75,
  kSharedBytesPerMultiprocessor = 81,
  kSharedBytesPerBlock = 97
};
constexpr int kMostDynamicSharedBytes = 8;

Variant variant_of(const Call& call) {
  const Index address_bits = Index(call.input) | Index(call.result) | Index(call.residual) |
                             Index(call.grad_output) | Index(call.output) |
                             Index(call.grad_residual);
  if (address_bits % size_of(call.dtype))
    throw std::runtime_error("A tensor's address is not a multiple of its element size. Clone it.");
  return variant_for(call, address_bits);
}

auto key_of(const Variant& variant) {
  return std::tuple(variant.dtype, variant.width, variant.layout, variant.activation);
}

// Group norm's statistics span tiles, so a kernel of its own pools them before the map.
bool pools_channels(const Call& call) {
  return call.pooled_channels > 1 && call.stages & kMap && !call.repeats;
}

// Two jobs are left for a small kernel after the passes, where threads would need each other.
bool moves_buffers_afterwards(const Call& call) {
  return call.stages & kMap && (Forward::tracks(call) || call.batches) && !tracks_in_passing(call);
}
bool adds_groups_afterwards(const Call& call) {
  return call.stages & kReduce && call.shape.groups != 1 &&
         (call.grad_weight.data || call.grad_bias.data);
}

}  // namespace

Device::Device(const char* driver_path, int ordinal) : driver_(driver_path) {
  int device;
  driver_.get_device(&device, ordinal);
  driver_.retain_primary_context(&context_, device);
  const auto ask = [&](DeviceAttribute which) {
    int value;
    driver_.get_attribute(&value, which, device);
    return Index(value);
  };
  properties_ = {ask(kMultiprocessors), ask(kSharedBytesPerMultiprocessor),
                 ask(kSharedBytesPerBlock), ask(kMajorCapability) >= 8};
}

const Module* Device::find(const Variant& variant) const {
  const auto found = modules_.find(key_of(variant));
  return found == modules_.end() ? nullptr : &found->second;
}

const Module* Device::load(const Variant& variant, const void* image) {
  const ContextGuard guard(driver_, context_);
  const RelaxedCapture relaxed(driver_);
  Handle module;
  driver_.load_module(&module, image);
  const auto kernel = [&](const char* name) {
    Handle function;
    driver_.get_function(&function, module, name);
    return function;
  };
  const Module kernels{{kernel("forward"), kernel("add_moments"), kernel("pool_moments")},
                       {kernel("backward"), kernel("add_grad_sums"), kernel("pool_grad_sums")},
                       kernel("clear_partials"),
                       kernel("update_running"),
                       kernel("add_groups"),
                       kernel("peer_sum")};
  for (const Handle passes : {kernels.forward.passes, kernels.backward.passes})
    driver_.set_function_attribute(passes, kMostDynamicSharedBytes,
                                   int(properties_.shared_bytes_per_block));
  return &(modules_[key_of(variant)] = kernels);
}

Work Device::prepare(const Call& call, bool backward) const {
  const Variant variant = variant_of(call);
  const bool has_both = call.stages == kBoth;
  const Plan plan =
      plan_for(properties_, call.shape, variant, backward, has_both && !pools_channels(call));
  const bool reads_sums =
      !plan.is_whole || moves_buffers_afterwards(call) || adds_groups_afterwards(call);
  const Index sums = 2 * call.shape.stats() + 2;
  return {backward,
          variant,
          plan,
          call.stages & kReduce ? 2 * plan.partials : 0,
          has_both && reads_sums && !call.sums ? sums : 0,
          pools_channels(call) ? sums : 0};
}

void Device::run(Call call, const Work& work, const Module& module, double* scratch,
                 Handle stream) const {
  const ContextGuard guard(driver_, context_);
  const Plan& plan = work.plan;
  Grid grid = plan.grid;
  grid.partials = reinterpret_cast<Sums*>(scratch);
  if (work.sums_size) call.sums = scratch + work.partials_size;
  if (work.pooled_size) grid.pooled = scratch + work.partials_size + work.sums_size;
  const auto launch = [&](Handle kernel, Index blocks, Index shared_bytes, int stages) {
    Call part = call;
    part.stages = stages;
    if (stages == kMap && grid.pooled) part.sums = grid.pooled;
    void* arguments[] = {&part, &grid};
    if (blocks == 0) return;
    driver_.launch(kernel, unsigned(blocks), 1, 1, kThreads, 1, 1, unsigned(shared_bytes), stream,
                   arguments, nullptr);
  };

  const Module::Direction& kernels = work.backward ? module.backward : module.forward;
  if (plan.is_whole) {
    launch(module.clear_partials, ceil_div(plan.partials, kThreads), 0, kBoth);
    launch(kernels.passes, plan.blocks(), plan.shared_bytes, kBoth);
  } else {
    if (call.stages & kReduce) launch(kernels.passes, plan.blocks(), plan.shared_bytes, kReduce);
    if (call.stages & kReduce && plan.partials)
      launch(kernels.add_partials, ceil_div(call.shape.stats(), kThreads / kWarp), 0, kReduce);
    if (grid.pooled) {
      const Index pools = call.shape.stats() / call.pooled_channels;
      launch(kernels.pool_channels, ceil_div(pools, kThreads), 0, kReduce);
    }
    if (call.stages & kMap) launch(kernels.passes, plan.blocks(), plan.shared_bytes, kMap);
  }
  if (moves_buffers_afterwards(call)) launch(module.update_running, 1, 0, call.stages);
  if (adds_groups_afterwards(call))
    launch(module.add_groups, ceil_div(call.shape.channels, kThreads), 0, call.stages);
}

}  // namespace mmsyncnorm::cuda
