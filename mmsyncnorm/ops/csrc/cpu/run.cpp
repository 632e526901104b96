// Runs the stages of a call over its blocks.
#include "run.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "statistics.h"
#include "threads.h"
#include "tiling.h"

namespace mmsyncnorm::cpu {
namespace {

// A large output is often fresh memory, and faulting it in page by page takes longer than the pass.
// So ask for huge pages, and have the small ones at its ends mapped at once. Both are only hints.
void prepare_pages([[maybe_unused]] const Call& call, [[maybe_unused]] void* tensor) {
#ifdef __linux__
  constexpr Index kLeastBytes = 256 << 10, kHugePage = 2 << 20;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  const Index bytes = call.shape.elements() * size_of(call.dtype);
  if (!tensor || bytes < kLeastBytes) return;
  static const Index page = sysconf(_SC_PAGESIZE);
  const auto advise = [](Index begin, Index end, int advice) {
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
  };
  const Index begin = ceil_div(Index(tensor), page) * page,
              end = (Index(tensor) + bytes) / page * page;
  unsigned char is_mapped = 0;
  if (mincore(reinterpret_cast<void*>(end - page), page, &is_mapped) || is_mapped & 1) return;
  const Index huge_begin = lesser(ceil_div(begin, kHugePage) * kHugePage, end);
  const Index huge_end = greater(end / kHugePage * kHugePage, huge_begin);
  advise(huge_begin, huge_end, MADV_HUGEPAGE);
  advise(begin, huge_begin, kPopulateWrite);
  advise(huge_end, end, kPopulateWrite);
#endif
}

// Channels-first, the channels of a group lie together. So their moments are those of one plane.
void reduce_groups(Call call, Block block, Reduce* moments, Sums* pooled) {
  const Index size = call.pooled_channels;
  call.shape.channels /= size, call.shape.inner *= size;
  block.channels = {block.channels.first / size, block.channels.size / size};
  block.positions.size *= size;
  block.by_columns = is_faster_by_columns(call.shape);
  static BlockTerms unused;
  moments(call, block, unused, pooled);
  for (Index i = 0; i < block.channels.size; ++i)
    pooled[i] = {pooled[i].first / double(size), pooled[i].second / double(size)};
}

template <class Direction>
void run(const Call& call, const Tiling& tiling, Reduce* reduce, Map* map) {
  const bool reduces = call.stages & kReduce, maps = call.stages & kMap;
  const bool pools = maps && call.pooled_channels > 1 && call.sums;
  const Index blocks = tiling.blocks(), stats = call.shape.stats();
  const std::unique_ptr<Sums[]> pooled(pools ? new Sums[stats / call.pooled_channels] : nullptr);
  if (reduces) store_header(call);
  if ((reduces || call.is_frozen) && call.grad_residual != call.result)
    prepare_pages(call, call.grad_residual);
  if (maps) prepare_pages(call, call.result);

  const auto reduce_block = [&](const Block& block, Sums* sums) {
    BlockTerms terms;
    find_reduce_terms<Direction>(call, tiling.stats_of(block), terms);
    reduce(call, block, terms, sums);
  };
  const auto map_block = [&](const Block& block) {
    const bool is_owner = block.rows.first == 0 && block.positions.first == 0;
    BlockTerms terms;
    const auto find = is_owner ? find_map_terms<Direction, true> : find_map_terms<Direction, false>;
    if (pools)
      find_pooled_terms<Direction>(call, tiling.stats_of(block), pooled.get(), is_owner, terms);
    else
      find(call, tiling.stats_of(block), terms);
    if (call.result) map(call, block, terms);  // Otherwise only the coefficients are wanted.
  };

  if (tiling.splits == 1 && tiling.unit % call.pooled_channels == 0) {
    // Both stages in one visit, so that the second finds the tile in the cache.
    return in_parallel(tiling.threads, tiling.tiles, [&](Index tile) {
      const Block block = tiling.block(tile);
      const Range mine = tiling.stats_of(block);
      if (std::is_same_v<Direction, Forward> && reduces && pools && call.shape.rows == 1) {
        reduce_groups(call, block, reduce, &pooled[mine.first / call.pooled_channels]);
      } else {
        Sums sums[kMaxColumns];
        if (reduces) reduce_block(block, sums), store_all<Direction>(call, mine, sums);
        if (pools) pool_all<Direction>(call, mine, pooled.get());
      }
      if (maps) map_block(block);
    });
  }

  if (reduces) {
    std::vector<Sums> partials(tiling.splits * stats);
    in_parallel(tiling.threads, blocks, [&](Index i) {
      const Block block = tiling.block(i);
      reduce_block(block, &partials[i / tiling.tiles * stats + tiling.stats_of(block).first]);
    });
    for (Index split = 1; split < tiling.splits; ++split)
      for (Index stat = 0; stat < stats; ++stat) partials[stat].add(partials[split * stats + stat]);
    store_all<Direction>(call, {0, stats}, partials.data());
  }
  if (pools) pool_all<Direction>(call, {0, stats}, pooled.get());
  if (maps) in_parallel(tiling.threads, blocks, [&](Index i) { map_block(tiling.block(i)); });
}

std::unique_ptr<double[]> provide_sums(Call& call) {
  if (call.sums || !(call.stages & kReduce)) return nullptr;
  std::unique_ptr<double[]> sums(new double[2 * call.shape.stats() + 2]);
  call.sums = sums.get();
  return sums;
}

// A costly derivative is worked out once, and waits in dx for the map. A half type would round it.
bool should_store_gated(const Call& call) {
  bool is_costly = false;
  Activations::visit(call.activation, [&](auto found) { is_costly = found.kIsCostly; });
  return is_costly && call.stages == kBoth && call.dtype == Dtype::float32 && !call.grad_residual;
}

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const auto supported = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
      found.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#endif
    found.push_back(&kBaseline);
    return found;
  }();
  return supported;
}

void forward(Call call, const Kernels& kernels, int threads) {
  const auto sums = provide_sums(call);
  run<Forward>(call, Tiling(call, threads), kernels.moments, kernels.normalize);
  if (!(call.stages & kMap)) return;
  if (Forward::tracks(call)) update_all_running(call);
  if (call.batches) ++*call.batches;
}

void backward(Call call, const Kernels& kernels, int threads) {
  const auto sums = provide_sums(call);
  if (should_store_gated(call)) call.grad_residual = call.result;
  run<Backward>(call, Tiling(call, threads), kernels.grad_sums, kernels.grad_input);
  if (call.stages & kReduce && call.shape.groups != 1) add_all_groups(call);
}

}  // namespace mmsyncnorm::cpu
