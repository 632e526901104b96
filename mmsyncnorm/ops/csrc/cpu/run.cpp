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

template <class Direction>
void run(const Call& call, const Tiling& tiling, Reduce* reduce, Map* map) {
  const bool reduces = call.stages & kReduce, maps = call.stages & kMap;
  const bool pools = maps && call.pooled_channels > 1 && call.sums;
  const Index blocks = tiling.blocks(), stats = call.shape.stats();
  const std::unique_ptr<Sums[]> pooled(pools ? new Sums[stats / call.pooled_channels] : nullptr);
  if (reduces) store_header(call);
  if (reduces || call.is_frozen) prepare_pages(call, call.grad_residual);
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
      if (reduces) {
        Sums sums[kMaxColumns];
        reduce_block(block, sums);
        store_all<Direction>(call, tiling.stats_of(block), sums);
      }
      if (pools) pool_all<Direction>(call, tiling.stats_of(block), pooled.get());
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
  run<Backward>(call, Tiling(call, threads), kernels.grad_sums, kernels.grad_input);
  if (call.stages & kReduce && call.shape.groups != 1)
    for (Index channel = 0; channel < call.shape.channels; ++channel)
      Backward::add_groups(call, channel);
}

}  // namespace mmsyncnorm::cpu
