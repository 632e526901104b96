// The boundary between the threading code and the loops compiled for each instruction set.
#pragma once
#include <math.h>

#include "../channel.h"

namespace mmsyncnorm::cpu {

constexpr Index kMaxColumns = 1024;  // Keeps a block's terms and sums in the L1 cache.

// Adjacent channels of one group. By columns, [begin, end) are rows and vector lanes run across
// channels. By planes, they are positions in rows * inner and the lanes share a channel.
struct Block {
  bool by_columns;
  Index group, first_channel, channels, begin, end;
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
