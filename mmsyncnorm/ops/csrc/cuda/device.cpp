#include "device.h"

namespace mmsyncnorm::cuda {
namespace {

// Bounds the rounding of a thread's float32 sums, and keeps its counts exact.
constexpr Index kMostPacksPerThread = 128;
constexpr Index kMostBlocks = 0x7fffffff;

int power_of_two_from(Index wanted, int most) {
  int power = 1;
  while (power < wanted && power < most) power *= 2;
  return power;
}

Variant widest_variant(const Shape& shape, Dtype dtype, Index address_bits) {
  const bool interleaved = shape.inner == 1;
  const Index extent = interleaved ? shape.channels : shape.inner;
  for (const int width : {16 / size_of(dtype), 2})
    if (extent % width == 0 && address_bits % (width * size_of(dtype)) == 0)
      return {dtype, width, interleaved};
  return {dtype, 1, interleaved};
}

Index message_size(const Shape& shape) { return 2 * shape.stats() + 2; }

}  // namespace

Variant Variant::of(const Call& call) {
  const Index address_bits = Index(call.input) | Index(call.result) | Index(call.residual) |
                             Index(call.grad_output) | Index(call.output) |
                             Index(call.grad_residual);
  if (address_bits % size_of(call.dtype))
    throw std::runtime_error("A tensor's address is not a multiple of its element size. Clone it.");
  return widest_variant(call.shape, call.dtype, address_bits);
}

Device::Device(const char* driver_path, int ordinal) : driver_(driver_path) {
  constexpr int kMultiprocessorCount = 16, kMaxThreadsPerMultiprocessor = 39;
  int device, multiprocessors, threads;
  driver_.get_device(&device, ordinal);
  driver_.retain_primary_context(&context_, device);
  driver_.get_attribute(&multiprocessors, kMultiprocessorCount, device);
  driver_.get_attribute(&threads, kMaxThreadsPerMultiprocessor, device);
  blocks_to_fill_ = Index(multiprocessors) * threads / kThreads;
}

Grid Device::plan(const Shape& shape, const Variant& variant) const {
  const Index columns = shape.stats() / (variant.interleaved ? variant.width : 1);
  const Index packs = shape.count() / (variant.interleaved ? 1 : variant.width);
  Grid grid{};
  if (variant.interleaved) {
    // Adjacent columns fill a 128-byte line. With few channels the spare threads take more rows.
    const int per_line = int(lesser(32, 128 / (variant.width * size_of(variant.dtype))));
    grid.columns = power_of_two_from(columns, per_line);
    grid.members = kThreads / grid.columns;
  } else {
    grid.members = power_of_two_from(ceil_div(packs, kUnroll), kThreads);
    grid.columns = kThreads / grid.members;
  }
  grid.tiles = ceil_div(columns, grid.columns);
  const Index batch = Index(grid.members) * kUnroll;
  const Index wanted = greater(blocks_to_fill_ / greater(grid.tiles, 1), 1);
  const Index batches = greater(ceil_div(packs, batch * wanted), 1);
  grid.packs_per_split = batch * lesser(batches, kMostPacksPerThread / kUnroll);
  grid.splits = greater(ceil_div(packs, grid.packs_per_split), 1);
  if (grid.tiles * grid.splits > kMostBlocks)
    throw std::runtime_error(
        "The tensor needs more blocks than a CUDA grid holds. Split the batch.");
  return grid;
}

Grid Device::plan(const Call& call) const {
  Grid grid = plan(call.shape, Variant::of(call));
  if (call.stages & kReduce)
    grid.partials = reinterpret_cast<Sums*>(call.message + message_size(call.shape));
  return grid;
}

Index Device::workspace_size(const Shape& shape, Dtype dtype) const {
  Index splits = 1;
  for (const Index alignment : {16, 2 * size_of(dtype), size_of(dtype)})
    splits = greater(splits, plan(shape, widest_variant(shape, dtype, alignment)).splits);
  return message_size(shape) + (splits > 1 ? 2 * splits * shape.stats() : 0);
}

const Module* Device::find(const Variant& variant) const {
  const auto found = modules_.find(variant);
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
  const Module kernels{kernel("moments"),        kernel("add_moments"), kernel("normalize"),
                       kernel("update_running"), kernel("grad_sums"),   kernel("add_grad_sums"),
                       kernel("grad_input"),     kernel("add_groups")};
  return &modules_.emplace(variant, kernels).first->second;
}

void Device::launch(Handle kernel, Index blocks, Call call, Grid grid, Handle stream) const {
  if (blocks == 0) return;
  void* arguments[] = {&call, &grid};
  driver_.launch(kernel, unsigned(blocks), 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
}

void Device::reduce(Handle kernel, Handle add_partials, const Call& call, const Grid& grid,
                    Handle stream) const {
  launch(kernel, grid.tiles * grid.splits, call, grid, stream);
  if (grid.splits > 1)
    launch(add_partials, ceil_div(call.shape.stats(), kThreads / kPartialTeam), call, grid, stream);
}

void Device::forward(const Call& call, const Module& module, Handle stream) const {
  const ContextGuard guard(driver_, context_);
  const Grid grid = plan(call);
  if (call.stages & kReduce) reduce(module.moments, module.add_moments, call, grid, stream);
  if (call.stages & kMap) launch(module.normalize, grid.tiles * grid.splits, call, grid, stream);
  if (call.stages & kMap && (Forward::tracks(call) || call.batches) && !tracks_in_passing(call))
    launch(module.update_running, 1, call, grid, stream);
}

void Device::backward(const Call& call, const Module& module, Handle stream) const {
  const ContextGuard guard(driver_, context_);
  const Grid grid = plan(call);
  if (call.stages & kReduce) reduce(module.grad_sums, module.add_grad_sums, call, grid, stream);
  if (call.stages & kMap) launch(module.grad_input, grid.tiles * grid.splits, call, grid, stream);
  if (call.stages & kReduce && call.shape.groups != 1 &&
      (call.grad_weight.data || call.grad_bias.data))
    launch(module.add_groups, ceil_div(call.shape.channels, kThreads), call, grid, stream);
}

}  // namespace mmsyncnorm::cuda
