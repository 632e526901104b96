// The boundary between the threading code and the loops compiled for each instruction set.
#pragma once
#include <math.h>

#include "../channel.h"

#if __GNUC__ < 9 && !defined(__clang__)
#error "The CPU kernels need GCC 9 or later. Install one, and name it in the variables CC and CXX."
#endif

namespace mmsyncnorm::cpu {

constexpr Index kCachedColumns = 1024;  // Keeps a block's terms and sums in the L1 cache.
constexpr Index kMaxColumns = 2048;     // Up to here a channels-last row is still faster uncut.

struct Range {
  Index first, size;
};

INLINE Range share(Index size, Index part, Index parts) {
  const Index begin = size * part / parts;
  return {begin, size * (part + 1) / parts - begin};
}

// A part of one group. By columns it has whole rows of `inner` positions, and vector lanes run
// across channels. By planes the lanes share a channel.
struct Block {
  bool by_columns;
  Index group;
  Range channels, rows, positions;
};

// The terms of a block's channels, field by field, so that they move as vectors. The padding keeps
// the fields in different sets of the L1 cache.
struct BlockTerms : Terms<float[kMaxColumns + 64]> {
  INLINE Terms<float> at(Index c) const {
    return {centre[c], scale[c], shift[c], constant[c], gain[c]};
  }
  INLINE void set(Index c, const Terms<float>& terms) {
    centre[c] = terms.centre, scale[c] = terms.scale, shift[c] = terms.shift;
    constant[c] = terms.constant, gain[c] = terms.gain;
  }
};

using Reduce = void(const Call&, const Block&, const BlockTerms&, Sums*);
using Map = void(const Call&, const Block&, const BlockTerms&);

struct Kernels {
  const char* name;
  Reduce* moments;
  Map* normalize;
  Reduce* grad_sums;
  Map* grad_input;
};

extern const Kernels kBaseline, kAvx2, kAvx512;

}  // namespace mmsyncnorm::cpu
