#include "plan.h"

#include <numeric>
#include <stdexcept>

namespace mmsyncnorm::cuda {
namespace {

// Bounds the rounding of a thread's float32 sums, and keeps its counts exact.
constexpr Index kMostSteps = 512;
// Fewer steps would not pay for a block's sums, and more leave too few threads on a short plane.
constexpr Index kLeastSteps = 4, kUsualSteps = 16;
// Up to here, one block is through with a tile before several could add up their sums.
constexpr Index kMostUnsplitSteps = 18;
constexpr int kLineBytes = 128, kSectorBytes = 32;
constexpr Index kLongestPlane = 1 << 30;  // With ragged ends, where positions are ints.
// Loads that a thread may spend on other blocks' sums, before blocks share that work out.
constexpr Index kMostSumsPerThread = 4;
constexpr Index kMostBlocks = 0x7fffffff, kMostThreads = 0xffffffff;
constexpr Index kReservedSharedBytes = 1024;  // The driver's, for each block.

std::runtime_error too_large() {
  return std::runtime_error(
      "The tensor needs more blocks than a CUDA grid holds. Split the batch.");
}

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

// The fewest threads that cover a column in `steps`, spread out to fill their blocks.
Path path_for(const Shape& shape, const Variant& variant, Index steps, int members) {
  const Index plane = greater(packs_in_plane(shape, variant), 1), rows = greater(shape.rows, 1);
  const Index line = kLineBytes / variant.pack_bytes();
  const Index threads_down = ceil_div(rows, steps) * plane;
  const Index threads_along = rows * lesser(ceil_div(plane, steps * line) * line, plane);
  const bool goes_down =
      plane == 1 || ceil_div(threads_down, members) < ceil_div(threads_along, members);
  const Index threads = ceil_div(goes_down ? threads_down : threads_along, members) * members;
  const Index down = goes_down ? lesser(threads / plane, rows) : rows;
  const Index across = goes_down || threads >= rows * plane ? plane : threads / rows / line * line;
  const Index extent = goes_down ? rows : plane, period = goes_down ? down : across;
  steps = shape.count() ? ceil_div(extent, period) : 0;
  if (across * down > kMostThreads) throw too_large();
  return {unsigned(across),
          unsigned(down),
          goes_down,
          int(steps),
          unsigned(extent - (steps - 1) * period),
          period * (goes_down ? shape.channels * shape.inner : variant.width)};
}

// The blocks that run at once, and the most slots that each of them can have.
struct Room {
  Index blocks, slots;
};

Room room_on(const Properties& device, const Staging& staging) {
  for (Index each = kBlocksPerMultiprocessor;; --each) {
    const Index bytes = lesser(device.shared_bytes_per_multiprocessor / each - kReservedSharedBytes,
                               device.shared_bytes_per_block);
    const Index slots = (bytes - staging.scratch_bytes()) / staging.slot_bytes();
    if (slots >= staging.least_slots()) return {each * device.multiprocessors, slots};
    if (each == 1)
      throw std::runtime_error("This GPU has too little shared memory for the kernels.");
  }
}

// Adjacent interleaved columns fill `bytes`. With few channels the spare threads take more rows,
// and with few rows more channels, up to one statistic each.
int interleaved_members(const Shape& shape, const Variant& variant, int bytes) {
  const int columns = power_of_two_from(shape.stats() / variant.lanes(),
                                        int(lesser(kWarp, bytes / variant.pack_bytes())));
  return int(greater(variant.lanes(), power_of_two_from(shape.rows, kThreads / columns)));
}

// Threads on one column.
int members_for(const Shape& shape, const Variant& variant, Index steps) {
  if (variant.layout != Layout::interleaved) {
    const Index length = shape.rows * packs_in_plane(shape, variant);
    if (length >= kThreads * kUsualSteps) return kThreads;
    const Path path = path_for(shape, variant, lesser(steps, kUsualSteps), 1);
    return power_of_two_from(Index(path.across) * path.down, kThreads);
  }
  for (int bytes = kLineBytes; bytes >= kSectorBytes; bytes /= 2) {
    const int members = interleaved_members(shape, variant, bytes);
    if (shape.rows <= members * kMostUnsplitSteps) return members;
  }
  return interleaved_members(shape, variant, kLineBytes);
}

Plan lay_out(const Shape& shape, const Staging& staging, const Room& room, int members,
             const Path& path, bool is_whole) {
  Grid grid{};
  grid.members = members, grid.columns = kThreads / members, grid.path = path;
  const Index tile_stats = grid.columns * staging.variant.lanes();
  const Index tiles = ceil_div(shape.stats(), tile_stats);
  const Index splits = ceil_div(Index(path.across) * path.down, members);
  if (tiles * splits > kMostBlocks) throw too_large();
  const Index batches = greater(ceil_div(path.steps, staging.batch()), 1);
  grid.tiles = unsigned(tiles), grid.splits = unsigned(splits);
  grid.slots = int(lesser(batches, is_whole ? room.slots : staging.least_slots()));
  grid.final_slot = int((batches - 1) % grid.slots);
  grid.team = int(lesser(kWarp, kThreads / tile_stats));
  grid.relayed = grid.team < kWarp && splits > kMostSumsPerThread * grid.team;
  return {grid, staging.scratch_bytes() + Index(grid.slots) * staging.slot_bytes(),
          splits > 1 ? tiles * (splits + 1) * tile_stats : 0, is_whole};
}

}  // namespace

Variant variant_for(const Call& call, Index address_bits) {
  const Shape& shape = call.shape;
  const int widest = 16 / size_of(call.dtype);
  const auto fits = [&](Index extent, int width) {
    return extent % width == 0 && address_bits % (width * size_of(call.dtype)) == 0;
  };
  const auto with = [&](int width, Layout layout) {
    return Variant{call.dtype, width, layout, call.activation};
  };
  if (shape.inner == 1) {
    const int width = fits(shape.channels, widest) ? widest : fits(shape.channels, 2) ? 2 : 1;
    return with(width, Layout::interleaved);
  }
  if (fits(shape.inner, widest)) return with(widest, Layout::planes);
  // The last pack must not reach past the tensor.
  if (2 * shape.inner >= widest && shape.inner < kLongestPlane && fits(shape.elements(), widest))
    return with(widest, Layout::ragged);
  return with(1, Layout::planes);
}

Plan plan_for(const Properties& device, const Shape& shape, const Variant& variant, bool backward,
              bool may_be_whole) {
  const Staging staging{variant, backward, device.has_async_copies};
  const Room room = room_on(device, staging);
  const Index columns = shape.stats() / variant.lanes();
  const Index length = shape.rows * packs_in_plane(shape, variant);

  // For one kernel to run both stages, a tile's splits must wait for each other. An interleaved
  // tile has too many, so it takes a kernel for each stage unless it needs no splits.
  const bool splits_meet = may_be_whole && variant.layout != Layout::interleaved;

  // One wave of blocks fills the card. A split with both stages takes only what its ring holds.
  Index steps = greater(ceil_div(columns * length, kThreads * room.blocks), kLeastSteps);
  if (splits_meet) steps = lesser(steps, room.slots * staging.batch());
  const int members = members_for(shape, variant, steps);

  // Splits that wait for each other must fit on the card together, also beside other streams' work.
  const Index tiles = greater(ceil_div(columns, kThreads / members), 1);
  Index most_splits = greater(splits_meet ? room.blocks * 3 / 4 : room.blocks / tiles, 1);
  if (length <= members * kMostUnsplitSteps) most_splits = 1;
  steps = greater(steps, ceil_div(length, most_splits * members));
  for (;; steps += ceil_div(steps, 16)) {
    const Path path = path_for(shape, variant, lesser(steps, kMostSteps), members);
    const Index splits = ceil_div(Index(path.across) * path.down, members);
    const bool is_whole = may_be_whole && splits <= (splits_meet ? most_splits : 1);
    if (splits <= most_splits || steps >= kMostSteps)
      return lay_out(shape, staging, room, members, path, is_whole);
  }
}

}  // namespace mmsyncnorm::cuda
