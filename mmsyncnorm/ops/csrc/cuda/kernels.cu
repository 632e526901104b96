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
INLINE void run(const Call& call, const Grid& grid) {
  using Maths = typename Passes::Maths;
  const bool reduces = call.stages & kReduce, maps = call.stages & kMap;
  // A map on its own starts where the reduction ended, which is still in the L2 cache.
  const Tile tile(call.shape, grid, reduces ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const bool owns_stat = tile.has_stat && tile.split == 0;

  Pooled pooled{{}, false};
  if (reduces) {
    if (blockIdx.x == 0 && threadIdx.x == 0 && call.message) store_header(call);
    pooled = pool(grid, tile, maps, [&](unsigned split) {
      Ring<Passes::kBackward, false> ring(call.shape, grid, tile, split,
                                          Passes::reduce_sources(call));
      return Passes::reduce(call, grid, tile, ring);
    });
    if (!maps && grid.splits > 1) return;
    if (tile.has_stat) pooled.sums = Maths::for_message(call, tile.stat, pooled.sums);
    if (owns_stat) Maths::store(call, tile.stat, pooled.sums);
    if (!maps) return;
  }

  Ring<Passes::kBackward, true> ring(call.shape, grid, tile, tile.split, Passes::map_sources(call),
                                     pooled.ring_is_intact);
  Terms<float> own{}, terms[kLanes];
  if (tile.has_stat) {
    if (!reduces) pooled.sums = given_sums(call, tile.stat);
    own = Maths::map_terms(call, tile.stat, pooled.sums, owns_stat);
  }
  share_terms(tile, own, terms);
  Passes::map(call, terms, ring);
  if (owns_stat) Passes::conclude(call, tile.stat, pooled.sums);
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
    Maths::store(call, stat, Maths::for_message(call, stat, sums));
}

#define KERNEL(name)                                                                            \
  extern "C" __global__ void __launch_bounds__(kThreads, variant().blocks_per_multiprocessor()) \
      name(const Call call, const Grid grid)

KERNEL(forward) { run<ForwardPasses>(call, grid); }
KERNEL(backward) { run<BackwardPasses>(call, grid); }
KERNEL(add_moments) { add_partials<Forward>(call, grid); }
KERNEL(add_grad_sums) { add_partials<Backward>(call, grid); }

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
