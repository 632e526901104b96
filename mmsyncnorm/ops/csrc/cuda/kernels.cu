// The kernels. One serves each direction: it runs the reduction, the map or both, as the call says.
#include "passes.cuh"
#include "peer_sum.cuh"
#include "splits.cuh"

namespace mmsyncnorm::cuda {

// One thread has each statistic's terms, and the threads of its column copy them.
INLINE void share_terms(const Tile& tile, const Terms<float>& own, Terms<float> (&mine)[kLanes]) {
  Terms<float>* shared = reinterpret_cast<Terms<float>*>(shared_memory());
  __syncthreads();
  shared[threadIdx.x] = own;
  __syncthreads();
  for_each_lane([&](int lane) { mine[lane] = shared[tile.column * kLanes + lane]; });
}

template <class Passes>
INLINE bool reduce(const Call& call, const Grid& grid, const Tile& tile, const Walk& walk) {
  Ring<Passes::kBackward, false> ring(call.shape, grid, Passes::reduce_sources(call));
  ring.start(walk);
  if (blockIdx.x == 0 && threadIdx.x == 0 && call.sums) store_header(call);
  return pool(grid, tile, call.stages & kMap, [&](unsigned split) {
    if (split != tile.split) ring.start(Walk(call.shape, grid, tile, split));
    return Passes::reduce(call, grid, tile, ring);
  });
}

template <class Passes>
INLINE void run(const Call& call, const Grid& grid) {
  using Maths = typename Passes::Maths;
  const bool reduces = call.stages & kReduce, maps = call.stages & kMap;
  // A map on its own starts where the reduction ended, which is still in the L2 cache.
  const Tile tile(call.shape, grid, reduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const Walk walk(call.shape, grid, tile, tile.split);
  const bool ring_is_filled = reduces && reduce<Passes>(call, grid, tile, walk);
  if (!maps && grid.splits > 1) return;

  Ring<Passes::kBackward, true> ring(call.shape, grid, Passes::map_sources(call));
  const bool writes = maps && call.result;  // Without a result, a map gives only the coefficients.
  if (writes) ring.start(walk, ring_is_filled);
  const auto sums_of = [&](int number) {
    const unsigned stat = tile.first_stat + number;
    return reduces ? Maths::shareable(call, stat, totals()[number]) : given_sums(call, stat);
  };
  // The block's last threads keep the books, while its first ones work out the terms.
  if (const int number = kThreads - 1 - threadIdx.x; tile.split == 0 && number < tile.filled) {
    const Sums sums = sums_of(number);
    if (reduces) Maths::store(call, tile.first_stat + number, sums);
    if (maps) Passes::conclude(call, tile.first_stat + number, sums);
  }
  if (!maps) return;

  Terms<float> own{}, terms[kLanes];
  if (tile.has_stat) own = Maths::map_terms(call, tile.stat, sums_of(threadIdx.x), tile.split == 0);
  if (!writes) return;
  share_terms(tile, own, terms);
  Passes::map(call, terms, ring);
}

// Ends a reduction that had splits and no map. A warp adds up each statistic.
template <class Maths>
INLINE void add_partials(const Call& call, const Grid& grid) {
  const Team team(kWarp);
  const Index stat = Index(blockIdx.x) * (kThreads / kWarp) + team.number;
  const Index stats = grid.columns * kLanes;
  const Sums* partials = grid.partials + stat / stats * (grid.splits + 1) * stats + stat % stats;
  Sums sums{};
  if (stat < call.shape.stats()) {
#pragma unroll 4
    for (Index split = team.member; split < grid.splits; split += kWarp)
      sums.add(partials[split * stats]);
  }
  sums = team.add(sums);
  if (team.member == 0 && stat < call.shape.stats())
    Maths::store(call, stat, Maths::shareable(call, stat, sums));
}

// A thread pools the sums of one sample's group of channels.
template <class Maths>
INLINE void pool_channels(const Call& call, const Grid& grid) {
  const Index stats = call.shape.stats();
  const Index first = (Index(blockIdx.x) * kThreads + threadIdx.x) * call.pooled_channels;
  if (first >= stats) return;
  const Sums sums = pooled_sums<Maths>(call, first);
  for (Index stat = first; stat < first + call.pooled_channels; ++stat)
    grid.pooled[stat] = sums.first, grid.pooled[stats + stat] = sums.second;
  if (first == 0)
    for (Index at = 2 * stats; at < 2 * stats + 2; ++at) grid.pooled[at] = call.sums[at];
}

#define KERNEL(name)                                                               \
  extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) \
      name(const Call call, const Grid grid)

KERNEL(forward) { run<ForwardPasses>(call, grid); }
KERNEL(backward) { run<BackwardPasses>(call, grid); }
KERNEL(clear_partials) { mark_missing(grid); }
KERNEL(add_moments) { add_partials<Forward>(call, grid); }
KERNEL(add_grad_sums) { add_partials<Backward>(call, grid); }
KERNEL(pool_moments) { pool_channels<Forward>(call, grid); }
KERNEL(pool_grad_sums) { pool_channels<Backward>(call, grid); }

// One block, so that every thread has read the batch counter before it moves.
KERNEL(update_running) {
  if (Forward::tracks(call))
    for (Index channel = threadIdx.x; channel < call.shape.channels; channel += kThreads)
      Forward::update_running(call, channel, [&](Index stat) { return load_sums(call, stat); });
  __syncthreads();
  if (threadIdx.x == 0 && call.batches) ++*call.batches;
}

KERNEL(add_groups) {
  const Index channel = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (channel < call.shape.channels) Backward::add_groups(call, channel);
}

extern "C" __global__ void __launch_bounds__(kThreads) peer_sum(const PeerSum sum) {
  add_peers(sum);
}

}  // namespace mmsyncnorm::cuda
