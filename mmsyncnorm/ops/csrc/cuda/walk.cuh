// A block's tile, and a thread's path through it.
#pragma once
#include "pack.cuh"

namespace mmsyncnorm::cuda {

// Besides its column, each of the block's first threads looks after one statistic.
struct Tile {
  unsigned number, split;
  int column, member;  // Neighbouring threads read adjacent packs.
  int stats;           // Of a full tile.
  Index first_stat, stat;
  bool has_stat;

  INLINE Tile(const Shape& shape, const Grid& grid, unsigned block)
      : number(block / grid.splits), split(block % grid.splits), stats(grid.columns * kLanes) {
    const int thread = threadIdx.x, side = kInterleaved ? grid.columns : grid.members;
    const int along = thread & (side - 1), across = thread >> __popc(side - 1);
    column = kInterleaved ? along : across, member = kInterleaved ? across : along;
    first_stat = Index(number) * stats, stat = first_stat + thread;
    has_stat = thread < stats && stat < shape.stats();
  }

  INLINE Index stat_of(int lane) const { return first_stat + column * kLanes + lane; }
};

// Steps by additions alone: a 64-bit division would cost more than the load.
struct Cursor {
  Index element;  // The plane's first, plus `position` packs.
  int position;

  INLINE Place place(const Shape& shape) const {
    const Index offset = (element & -kWidth) * size_of(kDtype);
    if constexpr (!kRagged) return {element * size_of(kDtype), 0};
    const int first = position * kWidth - (int(element) & (kWidth - 1));  // Within the plane.
    const int before = max(-first, 0), end = max(min(int(shape.inner) - first, kWidth), 0);
    return {offset, ((1u << end) - 1) >> before << before};
  }

  template <bool kDescending>
  INLINE void advance(const Stride& stride) {
    constexpr int kSign = kDescending ? -1 : 1;
    position += kSign * stride.packs;
    const bool leaps = !kInterleaved && (kDescending ? position < 0 : position >= stride.plane);
    if (leaps) position -= kSign * stride.plane;
    element += kSign * (leaps ? stride.leap : stride.step);
  }
};

// One thread's packs in one split.
class Walk {
  const Shape& shape_;
  const Grid& grid_;
  Index stat_, begin_;

 public:
  int packs;

  INLINE Walk(const Shape& shape, const Grid& grid, const Tile& tile, unsigned split)
      : shape_(shape),
        grid_(grid),
        stat_(tile.stat_of(0)),
        begin_(split * grid.packs_per_split + tile.member) {
    const int left = int(lesser(grid.length, (split + 1) * grid.packs_per_split) - begin_);
    packs = stat_ < shape.stats() && left > 0
                ? (left + grid.members - 1) >> __popc(grid.members - 1)
                : 0;
  }

  INLINE Cursor cursor_at(int pack) const {
    const Index index = begin_ + pack * grid_.members;
    const Index row = kInterleaved ? index : divide(index, grid_.plane);
    const Index position = kInterleaved ? 0 : index - row * grid_.plane;
    const Index group = shape_.groups == 1 ? 0 : divide(stat_, shape_.channels);
    const Index plane = (group * (shape_.rows - 1) + row) * shape_.channels + stat_;
    const Index shortened =
        greater(lesser(position, kLongestPlane / 2), position + grid_.stride.plane - grid_.plane);
    return {plane * shape_.inner + position * kWidth, int(shortened)};
  }

 private:
  static INLINE Index divide(unsigned long long a, unsigned long long b) { return a / b; }
};

}  // namespace mmsyncnorm::cuda
