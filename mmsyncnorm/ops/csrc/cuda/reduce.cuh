// Float32 accumulators, and their sum over a block. Float64 starts at one thread per statistic.
#pragma once
#include "walk.cuh"

namespace mmsyncnorm::cuda {

// Sums around a pivot that follows the mean, so neither a large mean nor an outlier costs digits.
struct Moments {
  float pivot, sum, squares, count;

  INLINE void recentre() {
    const float moved = pivot + __fdividef(sum, count), step = moved - pivot;
    const float rest = sum - count * step;
    squares -= step * (sum + rest);
    pivot = moved, sum = rest;
  }
  INLINE void add(const Moments& other) {
    if (other.count == 0) return;
    if (count == 0) pivot = other.pivot;
    const float step = other.pivot - pivot, shifted = other.sum + other.count * step;
    squares += other.squares + step * (other.sum + shifted);
    sum += shifted, count += other.count;
    recentre();
  }
  INLINE Sums widened() const {
    const double total = double(count) * pivot + sum;
    return {total, pivot * (total + sum) + squares};
  }
};

struct Products {
  float sum, products;

  INLINE void add(const Products& other) { sum += other.sum, products += other.products; }
  INLINE void add(const Gradient<float>& at) { sum += at.gated, products += at.gated * at.centred; }
  INLINE Sums widened() const { return {sum, products}; }
};

// Adds up each team's values in a fixed tree. The team's first member gets the result.
template <class Accumulator, int kRows>
INLINE void add_in_tree(Accumulator (&shared)[kRows][kThreads], int member, int members,
                        int member_stride) {
  __syncthreads();
  for (int half = members / 2; half > 0; half /= 2) {
    if (member < half) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        shared[row][threadIdx.x].add(shared[row][threadIdx.x + half * member_stride]);
    }
    __syncthreads();
  }
}

// Ends a reduction: the block's sums go to the message or, with splits, to the partials.
template <class Direction, class Accumulator>
INLINE void finish(const Call& call, const Grid& grid, const Walk& walk,
                   const Accumulator (&mine)[kLanes]) {
  __shared__ Accumulator shared[kLanes][kThreads];
  for_each_lane([&](int lane) { shared[lane][threadIdx.x] = mine[lane]; });
  add_in_tree(shared, walk.member, walk.members, walk.member_stride);
  if (blockIdx.x == 0 && threadIdx.x == 0) store_header(call);
  if (!walk.has_stat) return;
  const Sums sums = shared[threadIdx.x % kLanes][walk.leader_of(threadIdx.x / kLanes)].widened();
  if (grid.splits == 1)
    Direction::store(call, walk.stat, sums);
  else
    grid.partials[walk.split * call.shape.stats() + walk.stat] = sums;
}

// A kernel of its own, so that the order is fixed with no atomics and no state between launches.
template <class Direction>
INLINE void add_partials(const Call& call, const Grid& grid) {
  constexpr int kStats = kThreads / kPartialTeam;
  __shared__ Sums shared[1][kThreads];
  const int member = threadIdx.x / kStats;
  const Index stats = call.shape.stats(), stat = Index(blockIdx.x) * kStats + threadIdx.x % kStats;
  Sums sums{0, 0};
  if (stat < stats)
    for (Index split = member; split < grid.splits; split += kPartialTeam)
      sums.add(grid.partials[split * stats + stat]);
  shared[0][threadIdx.x] = sums;
  add_in_tree(shared, member, kPartialTeam, kStats);
  if (member == 0 && stat < stats) Direction::store(call, stat, shared[0][threadIdx.x]);
}

}  // namespace mmsyncnorm::cuda
