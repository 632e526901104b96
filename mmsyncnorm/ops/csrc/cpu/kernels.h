// The boundary between the threading code and the loops compiled for each instruction set.
#pragma once
#include <math.h>

#include "../channel.h"

namespace mmsyncnorm::cpu {

constexpr Index kCachedColumns = 1024;  // Keeps a block's terms and sums in the L1 cache.
constexpr Index kMaxColumns = 2048;     // Up to here a channels-last row is still faster uncut.
constexpr Index kLineBytes = 64;

struct Range {
  Index first, size;
};

// Some processors use all their bandwidth only if a core reads several distant places side by side.
struct Streams {
  Index count;
  Index look_ahead;  // Elements that each one asks for before it needs them.
};

// A part of one group. By columns it has whole rows of `inner` positions, and vector lanes run
// across channels. By planes the lanes share a channel.
struct Block {
  bool by_columns;
  Index group;
  Range channels, rows, positions;
  Streams streams;
  bool bypasses_caches;  // With an output that starts a cache line. By columns, so must each row.
};

using Reduce = void(const Call&, const Block&, const Terms<float>*, Sums*);
using Map = void(const Call&, const Block&, const Terms<float>*);

struct Kernels {
  const char* name;
  Reduce* moments;
  Map* normalize;
  Reduce* grad_sums;
  Map* grad_input;
};

extern const Kernels kBaseline, kAvx2, kAvx512;

}  // namespace mmsyncnorm::cpu
