// Adds up a tile's splits, whose blocks meet through global memory. The order of the sum is fixed.
//
// Nothing promises that those blocks run at the same time: other streams may hold multiprocessors.
// So a block that has waited too long works out the missing sums itself, which gives the same bits.
#pragma once
#include "reduce.cuh"

namespace mmsyncnorm::cuda {

// Cycles that a block waits, besides five times what its own reduction took.
constexpr long long kPatience = 60000;

// A sum is its own flag: the memory starts as a NaN that is never published.
constexpr long long kMissing = -1;

INLINE void mark_missing(const Grid& grid) {
  const Index at = Index(blockIdx.x) * kThreads + threadIdx.x;
  const double missing = __longlong_as_double(kMissing);
  if (at < Index(grid.tiles) * (grid.splits + 1) * grid.columns * kLanes)
    grid.partials[at] = {missing, missing};
}

class Partials {
  static constexpr long long kNan = 0x7ff8000000000000;
  static constexpr int kAtOnce = 4;
  volatile long long* words_;
  int stats_;

  // Whether all have come. Rows past the end give zero.
  INLINE bool read(int stat, unsigned row, unsigned end, int step, Sums (&parts)[kAtOnce]) const {
    bool complete = true;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, row += step) {
      const volatile long long* words = words_ + 2 * (row * stats_ + stat);
      const long long first = row < end ? words[0] : 0, second = row < end ? words[1] : 0;
      complete &= (first != kMissing) & (second != kMissing);
      parts[i] = {__longlong_as_double(first), __longlong_as_double(second)};
    }
    return complete;
  }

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
    // After a comma, the compiler would read the second volatile store back.
    words[0] = bits(sums.first);
    words[1] = bits(sums.second);
  }

  // Adds the rows begin, begin + step and so on. False if one is still missing at the deadline.
  INLINE bool add_rows(int stat, unsigned begin, unsigned end, int step, long long deadline,
                       Sums& sums) const {
    sums = {};
    if (stat >= stats_) return true;
    for (unsigned row = begin; row < end; row += kAtOnce * step) {
      Sums parts[kAtOnce];
      for (; !read(stat, row, end, step, parts); pause())
        if (clock64() >= deadline) return false;
      for (const Sums& part : parts) sums.add(part);
    }
    return true;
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

// Fills totals(). With no deadline, the block relies on no other's relay.
INLINE bool gather(const Grid& grid, const Tile& tile, long long deadline) {
  const Partials partials(grid, tile);
  const Team team(grid.relayed ? kWarp : grid.team);
  Sums sums;
  if (!grid.relayed) {
    if (!add_splits(grid, partials, team, 0, deadline, sums)) return false;
    team.hand_over(sums);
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
  const bool complete =
      partials.await_row(threadIdx.x, grid.splits, deadline, totals()[threadIdx.x]);
  return __syncthreads_and(complete);
}

// `reduce(split)` returns what add_over_block does. Fills totals() or, without `waits`, only
// publishes a split. Returns whether the block's own split is the last that it reduced.
template <class Reduce>
INLINE bool pool(const Grid& grid, const Tile& tile, bool waits, Reduce reduce) {
  const long long start = clock64();
  const Team team(grid.team);
  unsigned split = tile.split;
  bool is_missing = true, ended_on_own = true;
  for (unsigned attempt = 0;; ++attempt) {
    const Partials partials(grid, tile);
    if (is_missing) {
      const Sums sums = reduce(split);
      if (grid.splits == 1) return team.hand_over(sums), true;
      if (team.member == 0 && team.number < tile.stats) partials.publish(split, team.number, sums);
      if (!waits) return true;
      ended_on_own = attempt == 0;
    }
    const long long deadline = attempt ? 0 : 6 * clock64() - 5 * start + kPatience;
    if (gather(grid, tile, deadline)) return ended_on_own;
    // The last splits are the likeliest to be missing, and each block starts at another.
    split = grid.splits - 1 - (tile.split + attempt) % grid.splits;
    Sums unused;
    is_missing = !__syncthreads_and(partials.await_row(threadIdx.x, split, 0, unused));
  }
}

}  // namespace mmsyncnorm::cuda
