// A block's tile, and a thread's path through it.
#pragma once
#include "pack.cuh"

namespace mmsyncnorm::cuda {

// Besides its column, each of the block's first threads looks after one statistic.
struct Tile {
  unsigned number, split;
  int column, member;  // Neighbouring threads read adjacent packs.
  int stats, filled;   // Of a full tile, and of this one.
  unsigned first_stat, stat;
  bool has_stat;

  INLINE Tile(const Shape& shape, const Grid& grid, unsigned block)
      : number(block / grid.splits), split(block % grid.splits), stats(grid.columns * kLanes) {
    const int thread = threadIdx.x, side = kInterleaved ? grid.columns : grid.members;
    const int along = thread & (side - 1), across = thread >> __popc(side - 1);
    column = kInterleaved ? along : across, member = kInterleaved ? across : along;
    first_stat = number * stats, stat = first_stat + thread;
    filled = min(stats, int(shape.stats()) - int(first_stat)), has_stat = thread < filled;
  }

  INLINE unsigned stat_of(int lane) const { return first_stat + column * kLanes + lane; }
};

// A thread's position on its path.
struct Cursor {
  Index element;  // The plane's first, plus `position` packs.
  int position;

  INLINE Place place(const Shape& shape) const {
    if constexpr (!kRagged) return {element * size_of(kDtype), 0};
    const int first = position * kWidth - (int(element) & (kWidth - 1));  // Within the plane.
    const int before = max(-first, 0), end = max(min(int(shape.inner) - first, kWidth), 0);
    return {(element & -kWidth) * size_of(kDtype), ((1u << end) - 1) >> before << before};
  }

  INLINE Cursor after(int steps, const Path& path) const {
    return {element + steps * path.step,
            kRagged && !path.goes_down ? position + steps * int(path.across) : position};
  }
};

// One thread's packs in one split.
struct Walk {
  Cursor first;
  int packs;

  INLINE Walk(const Shape& shape, const Grid& grid, const Tile& tile, unsigned split) {
    const Path& path = grid.path;
    const unsigned thread = split * grid.members + tile.member, stat = tile.stat_of(0);
    const unsigned row = kInterleaved ? thread : thread / path.across;
    const unsigned position = kInterleaved ? 0 : thread - row * path.across;
    const Index group = shape.groups == 1 ? 0 : stat / unsigned(shape.channels);
    const Index plane = (group * (shape.rows - 1) + row) * shape.channels + stat;
    first = {plane * (kInterleaved ? 1 : shape.inner) + Index(position) * kWidth, int(position)};
    const bool ends_early = (path.goes_down ? row : position) >= path.last_reach;
    packs = tile.column * kLanes < tile.filled && row < path.down ? path.steps - ends_early : 0;
  }
};

}  // namespace mmsyncnorm::cuda
