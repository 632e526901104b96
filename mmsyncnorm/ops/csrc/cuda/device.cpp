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

Device::Device(const char* driver_path, int ordinal, bool single_kernel)
    : driver_(driver_path), single_kernel_(single_kernel) {
  constexpr int kMultiprocessorCount = 16, kL2CacheSize = 38, kMaxThreadsPerMultiprocessor = 39;
  int device;
  driver_.get_device(&device, ordinal);
  driver_.retain_primary_context(&context_, device);
  const auto attribute = [&](int which) {
    int value;
    driver_.get_attribute(&value, which, device);
    return Index(value);
  };
  multiprocessors_ = attribute(kMultiprocessorCount);
  blocks_to_fill_ = multiprocessors_ * attribute(kMaxThreadsPerMultiprocessor) / kThreads;
  cache_bytes_ = attribute(kL2CacheSize);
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

// A block that owns its columns needs nothing from the others, and finds its data in the L2 cache
// for the second pass. That pays where the unsplit blocks still occupy every multiprocessor.
bool Device::runs_whole(const Call& call, Grid& grid) const {
  if (!single_kernel_ || call.stages != kBoth) return false;
  const Index packs = grid.packs_per_split * grid.splits;
  const Index block_bytes =
      2 * packs * grid.columns * Variant::of(call).width * size_of(call.dtype);
  const bool fits = packs <= grid.members * kMostPacksPerThread &&
                    block_bytes * lesser(grid.tiles, 2 * multiprocessors_) <= cache_bytes_;
  if (grid.splits > 1 && !(fits && grid.tiles >= multiprocessors_)) return false;
  grid.packs_per_split = packs, grid.splits = 1;
  return true;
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
  const Module kernels{
      {kernel("moments"), kernel("add_moments"), kernel("normalize"), kernel("whole_forward")},
      {kernel("grad_sums"), kernel("add_grad_sums"), kernel("grad_input"),
       kernel("whole_backward")},
      kernel("update_running"),
      kernel("add_groups")};
  return &modules_.emplace(variant, kernels).first->second;
}

void Device::launch(Handle kernel, Index blocks, Call call, Grid grid, Handle stream) const {
  if (blocks == 0) return;
  void* arguments[] = {&call, &grid};
  driver_.launch(kernel, unsigned(blocks), 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
}

Grid Device::run_passes(const Module::Direction& kernels, const Call& call, Handle stream) const {
  Grid grid = plan(call);
  if (runs_whole(call, grid)) {
    launch(kernels.whole, grid.tiles, call, grid, stream);
    return grid;
  }
  const Index blocks = grid.tiles * grid.splits;
  if (call.stages & kReduce) launch(kernels.reduce, blocks, call, grid, stream);
  if (call.stages & kReduce && grid.splits > 1)
    launch(kernels.add_partials, ceil_div(call.shape.stats(), kThreads / kPartialTeam), call, grid,
           stream);
  if (call.stages & kMap) launch(kernels.map, blocks, call, grid, stream);
  return grid;
}

void Device::forward(const Call& call, const Module& module, Handle stream) const {
  const ContextGuard guard(driver_, context_);
  const Grid grid = run_passes(module.forward, call, stream);
  if (call.stages & kMap && (Forward::tracks(call) || call.batches) && !tracks_in_passing(call))
    launch(module.update_running, 1, call, grid, stream);
}

void Device::backward(const Call& call, const Module& module, Handle stream) const {
  const ContextGuard guard(driver_, context_);
  const Grid grid = run_passes(module.backward, call, stream);
  if (call.stages & kReduce && call.shape.groups != 1 &&
      (call.grad_weight.data || call.grad_bias.data))
    launch(module.add_groups, ceil_div(call.shape.channels, kThreads), call, grid, stream);
}

}  // namespace mmsyncnorm::cuda
