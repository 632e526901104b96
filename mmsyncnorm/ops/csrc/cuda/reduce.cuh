// Float32 accumulators, and their sum over a block. Float64 starts at a few threads per statistic.
#pragma once
#include "ring.cuh"

namespace mmsyncnorm::cuda {

// A thread adds this many packs into fresh sums before it adds those to its totals.
constexpr int kRun = 16;

// The scratch memory as rows of one float for each thread.
INLINE float& scratch(int row, int thread) {
  return reinterpret_cast<float*>(shared_memory())[row * Staging::kScratchRow + thread];
}

// The same memory, later: the sums of each of the tile's statistics.
INLINE Sums* totals() { return reinterpret_cast<Sums*>(shared_memory()); }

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
    if (count == 0) pivot = other.pivot;
    const float step = other.count == 0 ? 0 : other.pivot - pivot,
                shifted = other.sum + other.count * step;
    squares += other.squares + step * (other.sum + shifted);
    sum += shifted, count += other.count;
  }
  INLINE Sums widened() const {
    const double total = double(count) * pivot + sum;
    return {total, pivot * (total + sum) + squares};
  }

  // A thread's lanes have one count.
  INLINE void put(int lane) const {
    scratch(lane, threadIdx.x) = pivot;
    scratch(kLanes + lane, threadIdx.x) = sum;
    scratch(2 * kLanes + lane, threadIdx.x) = squares;
    if (lane == 0) scratch(3 * kLanes, threadIdx.x) = count;
  }
  static INLINE Moments get(int lane, int thread) {
    return {scratch(lane, thread), scratch(kLanes + lane, thread),
            scratch(2 * kLanes + lane, thread), scratch(3 * kLanes, thread)};
  }
};

struct Products {
  float sum, products;

  INLINE void add(const Products& other) { sum += other.sum, products += other.products; }
  INLINE void add(const Gradient<float>& at) { sum += at.gated, products += at.gated * at.centred; }
  INLINE Sums widened() const { return {sum, products}; }

  INLINE void put(int lane) const {
    scratch(lane, threadIdx.x) = sum, scratch(kLanes + lane, threadIdx.x) = products;
  }
  static INLINE Products get(int lane, int thread) {
    return {scratch(lane, thread), scratch(kLanes + lane, thread)};
  }
};

// Adjacent threads of a warp that add up one statistic. Every thread of the block takes part.
struct Team {
  int size, number, member;

  explicit INLINE Team(int size)
      : size(size), number(threadIdx.x >> __popc(size - 1)), member(threadIdx.x & (size - 1)) {}

  // In a fixed tree. Every member gets the result.
  INLINE Sums add(Sums sums) const {
    for (int half = size / 2; half > 0; half /= 2)
      sums.add({__shfl_xor_sync(~0u, sums.first, half), __shfl_xor_sync(~0u, sums.second, half)});
    return sums;
  }

  // Leaves each team's sums in totals().
  INLINE void hand_over(const Sums& sums) const {
    __syncthreads();
    if (member == 0) totals()[number] = sums;
    __syncthreads();
  }
};

// Returns the block's sums of the statistic that has this thread's team number.
template <class Accumulator>
INLINE Sums add_over_block(const Grid& grid, const Tile& tile, const Accumulator (&mine)[kLanes]) {
  for_each_lane([&](int lane) { mine[lane].put(lane); });
  __syncthreads();
  const Team team(grid.team);
  const int column = team.number / kLanes, lane = team.number % kLanes;
  Accumulator total{};
  if (team.number < tile.stats) {
#pragma unroll 4
    for (int member = team.member; member < grid.members; member += team.size)
      total.add(Accumulator::get(
          lane, kInterleaved ? member * grid.columns + column : column * grid.members + member));
  }
  return team.add(total.widened());
}

}  // namespace mmsyncnorm::cuda
