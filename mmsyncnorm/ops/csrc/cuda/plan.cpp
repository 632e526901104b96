#include "plan.h"

#include <numeric>
#include <stdexcept>

namespace mmsyncnorm::cuda {
namespace {

// Bounds the rounding of a thread's float32 sums, and keeps its counts exact.
constexpr Index kMostPacksPerThread = 512;
// Fewer packs would not pay for a block's sums, and more leave too few threads on a short plane.
constexpr Index kLeastPacksPerThread = 4, kUsualPacksPerThread = 16;
constexpr Index kLineBytes = 128;
// Loads that a thread may spend on other blocks' sums, before blocks share that work out.
constexpr Index kMostSumsPerThread = 4;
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

// The blocks that run at once, and the most slots that each of them can have.
struct Room {
  Index blocks, slots;
};

Room room_on(const Properties& device, const Staging& staging) {
  for (Index each = staging.variant.blocks_per_multiprocessor();; --each) {
    const Index bytes = lesser(device.shared_bytes_per_multiprocessor / each - kReservedSharedBytes,
                               device.shared_bytes_per_block);
    const Index slots = (bytes - staging.scratch_bytes()) / staging.slot_bytes();
    if (slots >= staging.least_slots()) return {each * device.multiprocessors, slots};
    if (each == 1)
      throw std::runtime_error("This GPU has too little shared memory for the kernels.");
  }
}

// Threads on one column.
int members_for(const Variant& variant, Index columns, Index length, Index packs_per_thread) {
  if (variant.layout != Layout::interleaved)
    return power_of_two_from(ceil_div(length, packs_per_thread), kThreads);
  // Adjacent columns fill a cache line. With few channels the spare threads take more rows, and
  // with few rows more channels, up to one statistic each.
  const int across =
      power_of_two_from(columns, int(lesser(kWarp, kLineBytes / variant.pack_bytes())));
  return int(greater(variant.lanes(), power_of_two_from(length, kThreads / across)));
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
  const Room room = room_on(device, staging);
  const Index columns = shape.stats() / variant.lanes(), plane = packs_in_plane(shape, variant);
  Grid grid{};
  grid.plane = greater(plane, 1), grid.length = shape.rows * plane;

  // One wave of blocks fills the card. A block with both stages takes only what its ring holds.
  Index per_thread =
      greater(ceil_div(columns * grid.length, kThreads * room.blocks), kLeastPacksPerThread);
  if (may_be_whole) per_thread = lesser(per_thread, room.slots * staging.batch());
  grid.members =
      members_for(variant, columns, grid.length, lesser(per_thread, kUsualPacksPerThread));
  grid.columns = kThreads / grid.members;

  const Index tiles = ceil_div(columns, grid.columns);
  const Index steps = greater(ceil_div(grid.length, grid.members), 1);
  // The splits of a tile may wait for each other, so they must fit on the card together.
  const Index most_splits =
      may_be_whole ? room.blocks : greater(room.blocks / greater(tiles, 1), 1);
  per_thread = lesser(ceil_div(steps, lesser(ceil_div(steps, per_thread), most_splits)),
                      kMostPacksPerThread);
  const Index splits = ceil_div(steps, per_thread);
  if (tiles * splits > kMostBlocks)
    throw std::runtime_error(
        "The tensor needs more blocks than a CUDA grid holds. Split the batch.");

  const bool is_whole = may_be_whole && splits <= room.blocks;
  const Index tile_stats = grid.columns * variant.lanes();
  grid.tiles = unsigned(tiles), grid.splits = unsigned(splits);
  grid.packs_per_split = per_thread * grid.members;
  grid.slots = int(
      lesser(ceil_div(per_thread, staging.batch()), is_whole ? room.slots : staging.least_slots()));
  grid.stride = stride_for(shape, variant, grid);
  grid.team = int(lesser(kWarp, kThreads / tile_stats));
  grid.relayed = grid.team < kWarp && splits > kMostSumsPerThread * grid.team;
  return {grid, staging.scratch_bytes() + Index(grid.slots) * staging.slot_bytes(),
          splits > 1 ? tiles * (splits + 1) * tile_stats : 0, is_whole};
}

}  // namespace mmsyncnorm::cuda
