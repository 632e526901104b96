// How a launch covers a tensor. Shared by the launcher and the kernels.
#pragma once
#include "../channel.h"

namespace mmsyncnorm::cuda {

constexpr int kThreads = 128, kWarp = 32;
constexpr int kBlocksPerMultiprocessor = 4;  // What the registers allow.

// How packs of adjacent elements relate to statistics. The numbering is shared with ops/nvrtc.py.
enum class Layout : int {
  planes,       // All of a pack belongs to one statistic.
  interleaved,  // Each element belongs to another.
  ragged        // As planes, but the packs at a plane's ends reach into its neighbours.
};

// One compilation of kernels.cu.
struct Variant {
  Dtype dtype;
  int width;  // Elements in a pack.
  Layout layout;
  int activation;  // As in Call.

  INLINE constexpr int pack_bytes() const { return width * size_of(dtype); }
  // Statistics that one thread serves.
  INLINE constexpr int lanes() const { return layout == Layout::interleaved ? width : 1; }
};

// What one direction needs of a block's shared memory: first scratch, then a ring of slots. A slot
// holds a batch of packs for each thread, from each tensor that both passes read.
struct Staging {
  Variant variant;
  bool backward;
  bool has_async_copies;

  static constexpr int kScratchRow = kThreads + 1;  // Odd, to spread over the banks.

  INLINE constexpr int tensors() const { return backward ? 2 : 1; }
  INLINE constexpr int batch() const { return variant.pack_bytes() < 16 ? 4 : 2; }
  INLINE constexpr int slot_bytes() const {
    return kThreads * batch() * tensors() * variant.pack_bytes();
  }
  // How many batches may be on their way while a thread works on another.
  INLINE constexpr int batches_ahead() const {
    return has_async_copies && variant.pack_bytes() >= 4 ? 4 / tensors() : 0;
  }
  INLINE constexpr int least_slots() const { return batches_ahead() + 1; }
  INLINE constexpr int scratch_bytes() const {
    const Index rows = backward ? 2 * variant.lanes() : 3 * variant.lanes() + 1;
    return int(ceil_div(greater(rows * kScratchRow * 4, kThreads * sizeof(Terms<float>)), 128)) *
           128;
  }
};

// A column's threads form a rectangle, `across` packs of a plane in each of `down` rows. It moves
// by one constant step, since index arithmetic would otherwise cost as much as the passes: down the
// rows if it covers a whole plane, and along the planes if it covers every row.
struct Path {
  unsigned across, down;
  bool goes_down;
  int steps;
  unsigned last_reach;  // The rows, or the packs of a plane, that are left for the last step.
  Index step;           // In elements.
};

// A column is every pack of one statistic or, where they are interleaved, of one pack's worth of
// statistics. A tile is `columns` of them, and a block puts `members` threads on each. Long tiles
// are cut into `splits`, each with a block of its own.
struct Grid {
  int columns, members;
  int team;               // Threads that add up one statistic's sums. At most a warp.
  int slots, final_slot;  // Of the ring. The second gets the last batch.
  unsigned tiles, splits;
  bool relayed;  // So many partial sums that each block adds only some, and passes them on.
  Path path;
  Sums* partials;  // [tiles, splits + 1, statistics of a tile]. The last row is for relayed sums.
  double* pooled;  // In group norm, what the map takes for the call's sums.
};

// Whether normalize can move the running buffers itself: no thread needs what another writes.
INLINE bool tracks_in_passing(const Call& call) {
  return call.shape.groups == 1 && call.shape.channels > 0 && call.momentum >= 0;
}

}  // namespace mmsyncnorm::cuda
