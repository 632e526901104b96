// How a launch covers a tensor. Shared by the launcher and the kernels.
#pragma once
#include "../channel.h"

namespace mmsyncnorm::cuda {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;        // Loads that a thread has in flight, for each tensor.
constexpr int kPartialTeam = 32;  // Threads that add up one statistic's partial sums.

// Threads load packs of adjacent elements. A column is every pack of one statistic or, where
// channels are interleaved, of one pack's worth of channels. A block takes `columns` of them, with
// `members` threads on each. Long columns are cut into `splits`, each with blocks of its own.
struct Grid {
  int columns, members;
  Index tiles, splits, packs_per_split;
  Sums* partials;  // [splits, stats], where splits > 1.
};

// Whether normalize can move the running buffers itself: no thread needs what another writes.
INLINE bool tracks_in_passing(const Call& call) {
  return call.shape.groups == 1 && call.shape.channels > 0 && call.momentum >= 0;
}

}  // namespace mmsyncnorm::cuda
