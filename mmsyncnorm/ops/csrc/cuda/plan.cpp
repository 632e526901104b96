#include "plan.h"

#include <numeric>
#include <stdexcept>

extern "C" {
__attribute__((visibility("default"))) int tuning[16];  // TUNING
}

namespace mmsyncnorm::cuda {
namespace {

// Bounds the rounding of a thread's float32 sums, and keeps its counts exact.
constexpr Index kMostPacksPerThread = 512;
constexpr Index kMostBlocks = 0x7fffffff;
constexpr Index kReservedSharedBytes = 1024;  // The driver's, for each block.

int power_of_two_from(Index wanted, int most) {
  int power = 1;
  while (power < wanted && power < most) power *= 2;
  return power;
}

Index packs_in_plane(const Shape& shape, const Variant& variant) {
  if (variant.layout == Layout::interleaved) return 1;
  const Index furthest_start = variant.width - std::gcd(shape.inner, Index(variant.width));
  return ceil_div(furthest_start + shape.inner, variant.width);
}

Stride stride_for(const Shape& shape, const Variant& variant, const Grid& grid) {
  const Index row = shape.channels * shape.inner, packs = grid.members % grid.plane;
  const Index step = grid.members / grid.plane * row + packs * variant.width;
  return {int(lesser(grid.plane, kLongestPlane)), int(packs), step,
          step + row - grid.plane * variant.width};
}

}  // namespace

Variant variant_for(const Shape& shape, Dtype dtype, Index address_bits) {
  const int widest = 16 / size_of(dtype);
  const auto fits = [&](Index extent, int width) {
    return extent % width == 0 && address_bits % (width * size_of(dtype)) == 0;
  };
  if (shape.inner == 1) {
    const int width = fits(shape.channels, widest) ? widest : fits(shape.channels, 2) ? 2 : 1;
    return {dtype, width, Layout::interleaved};
  }
  if (fits(shape.inner, widest)) return {dtype, widest, Layout::planes};
  // The last pack must not reach past the tensor.
  if (2 * shape.inner >= widest && shape.inner < kLongestPlane && fits(shape.elements(), widest))
    return {dtype, widest, Layout::ragged};
  return {dtype, 1, Layout::planes};
}

Plan plan_for(const Properties& device, const Shape& shape, const Variant& variant, bool backward,
              bool may_be_whole) {
  const Staging staging{variant, backward, device.has_async_copies};
  const bool interleaved = variant.layout == Layout::interleaved;
  const Index columns = shape.stats() / variant.lanes();
  Grid grid{};
  grid.length = shape.rows * packs_in_plane(shape, variant);

  const auto slots_with = [&](Index blocks) {
    const Index bytes =
        lesser(device.shared_bytes_per_multiprocessor / blocks - kReservedSharedBytes,
               device.shared_bytes_per_block);
    return (bytes - staging.scratch_bytes()) / staging.slot_bytes();
  };
  Index resident = lesser(tuning[0] ? tuning[0] : 3, variant.blocks_per_multiprocessor());
  while (resident > 1 && slots_with(resident) < staging.least_slots()) --resident;
  const Index capacity = resident * device.multiprocessors, most_slots = slots_with(resident);

  Index per_thread = lesser(most_slots * staging.batch(),
                            greater(ceil_div(columns * grid.length, kThreads * capacity), 4));
  if (tuning[1]) per_thread = tuning[1];
  if (interleaved) {
    const int per_line = int(lesser(32, (tuning[2] ? tuning[2] : 128) / variant.pack_bytes()));
    grid.columns = power_of_two_from(columns, per_line);
    grid.members = kThreads / grid.columns;
    if (grid.members > grid.length)
      grid.members = int(greater(variant.lanes(), power_of_two_from(grid.length, kThreads)));
    grid.columns = kThreads / grid.members;
  } else {
    grid.members =
        power_of_two_from(ceil_div(grid.length, per_thread), tuning[2] ? tuning[2] : kThreads);
    grid.columns = kThreads / grid.members;
  }
  const Index tiles = ceil_div(columns, grid.columns),
              steps = greater(ceil_div(grid.length, grid.members), 1);
  Index splits = lesser(ceil_div(steps, per_thread), capacity / (tuning[3] ? tuning[3] : 1));
  if (tuning[7]) splits = lesser(tuning[7], lesser(steps, capacity));
  splits = greater(splits, ceil_div(steps, kMostPacksPerThread));
  per_thread = ceil_div(steps, splits);
  splits = ceil_div(steps, per_thread);
  if (tiles * splits > kMostBlocks)
    throw std::runtime_error(
        "The tensor needs more blocks than a CUDA grid holds. Split the batch.");

  const bool is_whole = may_be_whole && splits <= capacity;
  const Index tile_stats = grid.columns * variant.lanes();
  grid.tiles = unsigned(tiles), grid.splits = unsigned(splits);
  grid.packs_per_split = per_thread * grid.members;
  grid.slots = int(
      lesser(ceil_div(per_thread, staging.batch()), is_whole ? most_slots : staging.least_slots()));
  grid.plane = greater(packs_in_plane(shape, variant), 1);
  grid.stride = stride_for(shape, variant, grid);
  grid.team = int(lesser(kWarp, kThreads / tile_stats));
  grid.relayed = grid.team < kWarp && splits > (tuning[6] ? tuning[6] : 4) * grid.team;
  grid.successor = int(capacity), grid.warm = is_whole ? tuning[4] : 0, grid.hints = !tuning[5];
  tuning[8] = grid.columns, tuning[9] = int(splits), tuning[10] = int(per_thread),
  tuning[11] = grid.slots, tuning[12] = int(tiles), tuning[13] = int(resident);
  return {grid, staging.scratch_bytes() + Index(grid.slots) * staging.slot_bytes(),
          splits > 1 ? tiles * (splits + 1) * tile_stats : 0, is_whole};
}

}  // namespace mmsyncnorm::cuda
