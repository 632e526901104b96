// Adds up a tile's splits, whose blocks meet through global memory. The order of the sum is fixed.
//
// Nothing promises that those blocks run at the same time: other streams may hold multiprocessors.
// So a block that has waited too long works out the missing sums itself, which gives the same bits.
#pragma once
#include "reduce.cuh"

namespace mmsyncnorm::cuda {

// Cycles that a block waits, besides twice what its own reduction took.
constexpr long long kPatience = 60000;

// A sum is its own flag: the launcher fills the memory with ones, a NaN that is never published.
class Partials {
  static constexpr long long kMissing = -1, kNan = 0x7ff8000000000000;
  volatile long long* words_;
  int stats_;

 public:
  INLINE Partials(const Grid& grid, const Tile& tile)
      : words_(reinterpret_cast<long long*>(grid.partials +
                                            Index(tile.number) * (grid.splits + 1) * tile.stats)),
        stats_(tile.stats) {}

  INLINE void publish(unsigned row, int stat, const Sums& sums) const {
    const auto bits = [](double value) {
      return value == value ? __double_as_longlong(value) : kNan;
    };
    volatile long long* words = words_ + 2 * (Index(row) * stats_ + stat);
    words[0] = bits(sums.first), words[1] = bits(sums.second);
  }

  // Adds the rows begin, begin + step and so on. False if one is still missing at the deadline.
  INLINE bool add_rows(int stat, unsigned begin, unsigned end, int step, long long deadline,
                       Sums& sums) const {
    sums = {};
    if (stat >= stats_) return true;
    for (;; sums = {}, pause()) {
      bool complete = true;
#pragma unroll 4
      for (unsigned row = begin; row < end; row += step) {
        const volatile long long* words = words_ + 2 * (Index(row) * stats_ + stat);
        const long long first = words[0], second = words[1];
        complete &= (first != kMissing) & (second != kMissing);
        sums.add({__longlong_as_double(first), __longlong_as_double(second)});
      }
      if (complete || clock64() >= deadline) return complete;
    }
  }

  INLINE bool await_row(int stat, unsigned row, long long deadline, Sums& sums) const {
    return add_rows(stat, row, row + 1, 1, deadline, sums);
  }
};

// Each team adds all splits of one statistic, from `first_stat` on. All threads give one answer.
INLINE bool add_splits(const Grid& grid, const Partials& partials, const Team& team, int first_stat,
                       long long deadline, Sums& sums) {
  const bool complete = partials.add_rows(first_stat + team.number, team.member, grid.splits,
                                          team.size, deadline, sums);
  if (!__syncthreads_and(complete)) return false;
  sums = team.add(sums);
  return true;
}

// Gives each statistic's thread its total. With no deadline, the block relies on no other's relay.
INLINE bool gather(const Grid& grid, const Tile& tile, long long deadline, Sums& sums) {
  const Partials partials(grid, tile);
  const Team team(grid.relayed ? kWarp : grid.team);
  if (!grid.relayed) {
    if (!add_splits(grid, partials, team, 0, deadline, sums)) return false;
    sums = team.hand_over(sums);
    return true;
  }
  constexpr int kChunk = kThreads / kWarp;
  const unsigned chunks = ceil_div(tile.stats, kChunk), step = deadline ? grid.splits : 1;
  for (unsigned chunk = deadline ? tile.split : 0; chunk < chunks; chunk += step) {
    if (!add_splits(grid, partials, team, chunk * kChunk, deadline, sums)) return false;
    const int stat = chunk * kChunk + team.number;
    if (team.member == 0 && stat < tile.stats) partials.publish(grid.splits, stat, sums);
  }
  __syncthreads();
  return __syncthreads_and(partials.await_row(threadIdx.x, grid.splits, deadline, sums));
}

struct Pooled {
  Sums sums;
  bool ring_is_intact;  // It still holds this block's own split.
};

// `reduce(split)` returns what add_over_block does. Without `waits`, a split is only published.
template <class Reduce>
INLINE Pooled pool(const Grid& grid, const Tile& tile, bool waits, Reduce reduce) {
  const long long start = clock64();
  const Team team(grid.team);
  Pooled pooled{{}, true};
  unsigned split = tile.split;
  bool is_missing = true;
  for (unsigned attempt = 0;; ++attempt) {
    const Partials partials(grid, tile);
    if (is_missing) {
      const Sums sums = reduce(split);
      if (grid.splits == 1) return {team.hand_over(sums), true};
      if (team.member == 0 && team.number < tile.stats) partials.publish(split, team.number, sums);
      if (!waits) return pooled;
      pooled.ring_is_intact = attempt == 0;
    }
    const long long deadline = attempt ? 0 : 3 * clock64() - 2 * start + kPatience;
    if (gather(grid, tile, deadline, pooled.sums)) return pooled;
    // The last splits are the likeliest to be missing, and each block starts at another.
    split = grid.splits - 1 - (tile.split + attempt) % grid.splits;
    is_missing = !__syncthreads_and(partials.await_row(threadIdx.x, split, 0, pooled.sums));
  }
}

}  // namespace mmsyncnorm::cuda
