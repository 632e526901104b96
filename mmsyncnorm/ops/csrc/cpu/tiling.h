// Cuts a call into blocks and spreads them over threads.
#pragma once
#include <numeric>

#include "kernels.h"

namespace mmsyncnorm::cpu {
namespace {

// Below this, waking a thread costs more than it saves.
constexpr Index kElementsPerThread = 16384;
constexpr Index kElementsPerTile = 32768;  // Small planes share a tile, to spread its overhead.
constexpr Index kTilesPerThread = 8;       // With so many, an uneven share matters little.
constexpr Index kChannelsPerUnit = 32;     // Whole cache lines of a channels-last row.

// Columns take time to set up for each position of a channel, and planes for each of its rows.
// Measured, the two break even at about the same place in every instruction set.
bool is_faster_by_columns(const Shape& shape) {
  const Index break_even = greater(shape.rows + 1, 6);
  return shape.elements() > 0 && shape.inner <= lesser(break_even, kCachedColumns / 2);
}

// A tile is all the data of some adjacent channels. It is split only to feed idle threads.
struct Tiling {
  Shape shape;
  bool by_columns, splits_rows;
  int threads;
  Index unit, units;  // Tiles are as even as whole units of channels allow.
  Index tiles_per_group, tiles, splits;

  Tiling(const Call& call, int max_threads) : shape(call.shape) {
    threads = int(greater(1, lesser(max_threads, shape.elements() / kElementsPerThread)));
    by_columns = is_faster_by_columns(shape);
    unit = shape.inner == 1 ? kChannelsPerUnit : 1;
    // Where it can, a tile holds whole groups of pooled channels, so that one visit does for both
    // stages.
    const Index whole_groups = std::lcm(unit, call.pooled_channels);
    if (whole_groups * (by_columns ? shape.inner : 1) <= kMaxColumns) unit = whole_groups;
    units = ceil_div(shape.channels, unit);
    const Index enough_tiles = threads == 1 ? 1 : kTilesPerThread * threads;
    tiles_per_group = by_columns ? tiles_of_columns(enough_tiles) : tiles_of_planes(enough_tiles);
    tiles = shape.groups * tiles_per_group;
    // Of uneven tiles, every thread takes a part of each.
    const Index teams = are_even(tiles_per_group) ? std::gcd(tiles, Index(threads)) : 1;
    splits = tiles >= enough_tiles ? 1 : threads / teams;
    splits_rows = by_columns || shape.rows % splits == 0 || shape.rows >= kTilesPerThread * splits;
    splits = greater(1, lesser(splits, splits_rows ? shape.rows : shape.inner));
  }

  bool are_even(Index count) const {
    if (count <= 1) return true;
    const Index widest = ceil_div(units, count) * unit;
    return count <= units && widest * count <= shape.channels + shape.channels / kTilesPerThread;
  }

  Index tiles_of_at_most(Index channels) const {
    return ceil_div(units, greater(channels / unit, 1));
  }

  Index tiles_of_planes(Index enough_tiles) const {
    const Index elements = lesser(kElementsPerTile, shape.elements() / enough_tiles);
    return tiles_of_at_most(lesser(kMaxColumns, elements / greater(shape.count(), 1)));
  }

  // Narrow blocks read memory badly, and short ones repeat the work on each column's terms. So
  // threads divide the columns as far as that leaves blocks even, and wider than they are long.
  Index tiles_of_columns(Index enough_tiles) const {
    constexpr Index kLeastWholeRows = 1024;  // Fewer do not repay terms that leave the L1 cache.
    const Index sharing = threads / std::gcd(shape.groups, Index(threads));
    const bool row_fits = shape.inner == 1 && shape.channels <= kMaxColumns;
    const bool keeps_rows_whole = row_fits && shape.rows >= kLeastWholeRows;
    const Index fewest = keeps_rows_whole ? 1 : tiles_of_at_most(kCachedColumns / shape.inner);
    if (shape.groups * fewest >= enough_tiles) return fewest;
    for (Index across = sharing; across > 1; --across) {
      if (sharing % across) continue;
      const Index count = ceil_div(fewest, across) * across, rows = shape.rows * across / sharing;
      if (are_even(count) && shape.channels * shape.inner >= count * rows) return count;
    }
    return fewest;
  }

  Index blocks() const { return tiles * splits; }

  Block block(Index index) const {
    const Index tile = index % tiles, split = index / tiles;
    const Range mine = share(units, tile % tiles_per_group, tiles_per_group);
    const Index first = mine.first * unit, group = tile / tiles_per_group;
    const Range channels{first, lesser(mine.size * unit, shape.channels - first)};
    const Range rows{0, shape.rows}, positions{0, shape.inner};
    Block block{by_columns, group, channels, rows, positions};
    Range& side = splits_rows ? block.rows : block.positions;
    side = share(side.size, split, splits);
    return block;
  }

  Range stats_of(const Block& block) const {
    return {block.group * shape.channels + block.channels.first, block.channels.size};
  }
};

}  // namespace
}  // namespace mmsyncnorm::cpu
