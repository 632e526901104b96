// A thread's path through a tensor, and its loads and stores.
#pragma once
#include "grid.h"

namespace mmsyncnorm::cuda {

constexpr Dtype kDtype = Dtype(VARIANT_DTYPE);
constexpr int kWidth = VARIANT_WIDTH;  // Elements in a pack.
constexpr bool kInterleaved = VARIANT_INTERLEAVED;
constexpr int kLanes = kInterleaved ? kWidth : 1;  // Statistics that one thread serves.

INLINE constexpr int lane_of(int element) { return kInterleaved ? element : 0; }

template <int kBytes>
struct WordFor {
  using Type = unsigned;
};
template <>
struct WordFor<2> {
  using Type = unsigned short;
};

// Plain words: were halves unpacked as they arrive, each load would wait for the one before.
struct alignas(kWidth* size_of(kDtype)) Pack {
  using Word = WordFor<kWidth * size_of(kDtype)>::Type;
  static constexpr int kPerWord = sizeof(Word) / size_of(kDtype);
  Word words[kWidth / kPerWord];

  INLINE float operator[](int element) const {
    const unsigned word = words[element / kPerWord];
    return decode(kDtype, kPerWord == 1 ? word : element % 2 ? word >> 16 : word & 0xffff);
  }
  // Elements must be set in order.
  INLINE void set(int element, float value) {
    if (element % kPerWord == 0)
      words[element / kPerWord] = encode(kDtype, value);
    else
      words[element / kPerWord] |= encode(kDtype, value) << 16;
  }
};

INLINE void store(void* tensor, Index at, const Pack& pack) {
  static_cast<Pack*>(tensor)[at] = pack;
}

// The places of up to kUnroll packs.
struct Batch {
  Index at[kUnroll];
  int size;

  INLINE void load(const void* tensor, Pack (&packs)[kUnroll]) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (u < size) packs[u] = static_cast<const Pack*>(tensor)[at[u]];
  }

  template <class Visit>
  INLINE void for_each_pack(Visit visit) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (u < size) visit(u);
  }
};

template <class Visit>
INLINE void for_each_element(Visit visit) {
#pragma unroll
  for (int element = 0; element < kWidth; ++element) visit(element, lane_of(element));
}

template <class Visit>
INLINE void for_each_lane(Visit visit) {
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) visit(lane);
}

struct Walk {
  Index split;
  int column, member;
  int member_stride;  // Threads between two members of a column. Neighbours read adjacent packs.
  // Besides its column, each of the block's first threads looks after one statistic.
  Index stat;
  bool has_stat;

  Index start, position, plane, row_stride;
  int packs, members;

  INLINE Walk(const Shape& shape, const Grid& grid, unsigned block) : members(grid.members) {
    const Index tile = block % unsigned(grid.tiles);
    const int thread = threadIdx.x;
    split = block / unsigned(grid.tiles);
    column = kInterleaved ? thread % grid.columns : thread / members;
    member = kInterleaved ? thread / grid.columns : thread % members;
    member_stride = kInterleaved ? grid.columns : 1;
    stat = tile * grid.columns * kLanes + thread;
    has_stat = thread < grid.columns * kLanes && stat < shape.stats();

    const Index per_row = shape.channels / kLanes, mine = tile * grid.columns + column;
    plane = kInterleaved ? 1 : greater(shape.inner / kWidth, 1);
    row_stride = per_row * plane;
    const Index length = shape.inner ? shape.rows * plane : 0;
    const Index first = split * grid.packs_per_split + member;
    const Index end = lesser(length, (split + 1) * grid.packs_per_split);
    packs = mine < shape.groups * per_row && first < end ? int(ceil_div(end - first, members)) : 0;
    position = first % plane;
    start = (mine / per_row * shape.rows + first / plane) * row_stride + mine % per_row * plane +
            position;
  }

  // The thread of the given column that ends up with the column's sums.
  INLINE int leader_of(int which) const { return kInterleaved ? which : which * members; }

  // Steps by additions alone: a 64-bit division would cost more than the load.
  template <class Visit>
  INLINE void for_each_batch(Visit visit) const {
    const Index within = members % plane, step = members / plane * row_stride + within;
    Index at = start, in_plane = position;
    for (int left = packs; left > 0; left -= kUnroll) {
      Batch batch;
      batch.size = left < kUnroll ? left : kUnroll;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        batch.at[u] = at;
        at += step, in_plane += within;
        if (!kInterleaved && in_plane >= plane) in_plane -= plane, at += row_stride - plane;
      }
      visit(batch);
    }
  }
};

}  // namespace mmsyncnorm::cuda
