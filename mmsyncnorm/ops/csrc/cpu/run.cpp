// Cuts a call into blocks and spreads them over threads.
#include "run.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>
#include <numeric>

namespace mmsyncnorm::cpu {
namespace {

// Below this, waking a thread costs more than it saves.
constexpr Index kElementsPerThread = 16384;
constexpr Index kElementsPerTile = 32768;  // Small planes share a tile, to spread its overhead.
constexpr Index kTilesPerThread = 8;       // With so many, an uneven share matters little.

// Each choice was measured on the processor that it names.
Streams best_streams([[maybe_unused]] const Kernels& kernels, Dtype dtype,
                     [[maybe_unused]] bool by_columns, [[maybe_unused]] Index elements_per_thread) {
  const auto sharing = [&](Index count, Index look_ahead_bytes) {
    return Streams{count, look_ahead_bytes / count / size_of(dtype)};
  };
#ifdef __x86_64__
  if (&kernels == &kAvx512 && __builtin_cpu_is("amd")) {  // Zen 5 wants few that look far.
    if (!by_columns) return sharing(2, 4096);
    // Streams share the work on a column's terms, which pays where arithmetic is the limit: within
    // the L2 cache for float32, and within the L3 for half precision.
    const Index cached_bytes = dtype == Dtype::float32 ? 1 << 20 : 8 << 20;
    return sharing(elements_per_thread * size_of(dtype) <= cached_bytes ? 4 : 1, 4096);
  }
  if (&kernels == &kAvx2 && by_columns) return sharing(4, 1024);  // Zen 3.
#endif
  return sharing(4, 2048);  // A Xeon with AVX-512.
}

// Writing past the caches saves reading each line first, but the next layer must then fetch it from
// memory. Measured with that layer on a Xeon with 2 MiB of L2, so only such processors do it.
bool should_bypass_caches([[maybe_unused]] const Call& call, [[maybe_unused]] Index threads) {
#if defined(__x86_64__) && defined(__GLIBC__)
  static const Index l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  const Index size = size_of(call.dtype);
  const bool rows_start_lines = (Index(call.result) | call.shape.channels * size) % kLineBytes == 0;
  return __builtin_cpu_is("intel") && l2_bytes >= 2 << 20 && call.shape.inner == 1 &&
         rows_start_lines && call.shape.elements() * size / threads >= l2_bytes * 3 / 2;
#else
  return false;
#endif
}

// A tile is all the data of some adjacent channels. It is split only to feed idle threads.
struct Tiling {
  Shape shape;
  bool by_columns, splits_rows, bypasses_caches;
  int threads;
  Index tile_channels, tiles_per_group, tiles, splits;
  Streams streams;

  Tiling(const Call& call, const Kernels& kernels, int max_threads) : shape(call.shape) {
    threads = int(greater(1, lesser(max_threads, shape.elements() / kElementsPerThread)));
    by_columns = shape.count() > 0 && (shape.inner < 4 || (shape.inner < 128 && shape.rows >= 16));
    streams = best_streams(kernels, call.dtype, by_columns, shape.elements() / threads);
    bypasses_caches = should_bypass_caches(call, threads);
    const Index enough_tiles = threads == 1 ? 1 : kTilesPerThread * threads;
    const Index tile_elements = lesser(kElementsPerTile, shape.elements() / enough_tiles);
    const Index most_channels =
        by_columns ? kMaxColumns / shape.inner
                   : lesser(kMaxColumns, tile_elements / greater(shape.count(), 1));
    tile_channels = greater(1, lesser(most_channels, shape.channels));
    tiles_per_group = ceil_div(shape.channels, tile_channels);
    tiles = shape.groups * tiles_per_group;
    splits = tiles >= enough_tiles ? 1 : threads / std::gcd(tiles, Index(threads));
    splits_rows = by_columns || shape.rows % splits == 0 || shape.rows >= kTilesPerThread * splits;
    splits = greater(1, lesser(splits, splits_rows ? shape.rows : shape.inner));
  }

  Block block(Index tile, Index split) const {
    const Index first = tile % tiles_per_group * tile_channels;
    const Range channels{first, lesser(tile_channels, shape.channels - first)};
    const Index group = tile / tiles_per_group;
    const Range rows{0, shape.rows}, positions{0, shape.inner};
    Block block{by_columns, group, channels, rows, positions, streams, bypasses_caches};
    Range& side = splits_rows ? block.rows : block.positions;
    const Index begin = side.size * split / splits, end = side.size * (split + 1) / splits;
    side = {begin, end - begin};
    return block;
  }

  Index first_stat(const Block& block) const {
    return block.group * shape.channels + block.channels.first;
  }

  template <class Body>
  void in_parallel(Index count, Body body) const {
    if (threads == 1) {
      for (Index i = 0; i < count; ++i) body(i);
      return;
    }
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Index i = 0; i < count; ++i) body(i);
  }
};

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

// Rounding to bfloat16 needs a NaN to have no low bits.
INLINE Terms<float> with_plain_nans(const Terms<float>& terms) {
  const auto plain = [](float value) { return value == value ? value : float_of(0x7fc00000); };
  return {plain(terms.centre), plain(terms.scale), plain(terms.shift), plain(terms.constant),
          plain(terms.gain)};
}

template <class Direction>
void run(const Call& call, const Tiling& tiling, Reduce* reduce, Map* map) {
  const bool reduces = call.stages & kReduce, maps = call.stages & kMap;
  if (reduces) store_header(call), prepare_pages(call, call.grad_residual);
  if (maps) prepare_pages(call, call.result);

  const auto reduce_block = [&](const Block& block, Sums* sums) {
    Terms<float> terms[kMaxColumns];
    for (Index c = 0; c < block.channels.size; ++c)
      terms[c] = Direction::reduce_terms(call, tiling.first_stat(block) + c);
    reduce(call, block, terms, sums);
  };
  const auto store = [&](Index stat, const Sums& sums) {
    Direction::store(call, stat, Direction::for_message(call, stat, sums));
  };
  const auto map_block = [&](const Block& block) {
    const bool is_owner = block.rows.first == 0 && block.positions.first == 0;
    Terms<float> terms[kMaxColumns];
    for (Index c = 0, stat = tiling.first_stat(block); c < block.channels.size; ++c, ++stat)
      terms[c] =
          with_plain_nans(Direction::map_terms(call, stat, given_sums(call, stat), is_owner));
    map(call, block, terms);
  };

  if (tiling.splits == 1) {
    // Both stages in one visit, so that the second finds the tile in the cache.
    return tiling.in_parallel(tiling.tiles, [&](Index tile) {
      const Block block = tiling.block(tile, 0);
      if (reduces) {
        Sums sums[kMaxColumns];
        reduce_block(block, sums);
        for (Index c = 0; c < block.channels.size; ++c)
          store(tiling.first_stat(block) + c, sums[c]);
      }
      if (maps) map_block(block);
    });
  }

  const Index blocks = tiling.tiles * tiling.splits, stats = call.shape.stats();
  const auto block_at = [&](Index i) { return tiling.block(i % tiling.tiles, i / tiling.tiles); };
  if (reduces) {
    std::vector<Sums> partials(tiling.splits * stats);
    tiling.in_parallel(blocks, [&](Index i) {
      const Block block = block_at(i);
      reduce_block(block, &partials[i / tiling.tiles * stats + tiling.first_stat(block)]);
    });
    for (Index stat = 0; stat < stats; ++stat) {
      for (Index split = 1; split < tiling.splits; ++split)
        partials[stat].add(partials[split * stats + stat]);
      store(stat, partials[stat]);
    }
  }
  if (maps) tiling.in_parallel(blocks, [&](Index i) { map_block(block_at(i)); });
}

std::unique_ptr<double[]> provide_message(Call& call) {
  if (call.message || !(call.stages & kReduce)) return nullptr;
  std::unique_ptr<double[]> message(new double[2 * call.shape.stats() + 2]);
  call.message = message.get();
  return message;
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
  const auto message = provide_message(call);
  run<Forward>(call, Tiling(call, kernels, threads), kernels.moments, kernels.normalize);
  if (!(call.stages & kMap)) return;
  if (Forward::tracks(call))
    for (Index channel = 0; channel < call.shape.channels; ++channel)
      Forward::update_running(call, channel, [&](Index stat) { return load_sums(call, stat); });
  if (call.batches) ++*call.batches;
}

void backward(Call call, const Kernels& kernels, int threads) {
  const auto message = provide_message(call);
  run<Backward>(call, Tiling(call, kernels, threads), kernels.grad_sums, kernels.grad_input);
  if (call.stages & kReduce && call.shape.groups != 1)
    for (Index channel = 0; channel < call.shape.channels; ++channel)
      Backward::add_groups(call, channel);
}

}  // namespace mmsyncnorm::cpu
