// How each kind of processor is best fed. Each choice was measured on the one that it names.
#pragma once
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "kernels.h"

namespace mmsyncnorm::cpu {
namespace {

constexpr Index kKiB = 1 << 10, kMiB = 1 << 20;

struct Processor {
  enum Family { other, intel, zen3, zen4, zen5 } family;
  Index l2_bytes;  // Of one core, or 0 if unknown.
};

#ifdef __x86_64__
// The "cpu family" of /proc/cpuinfo. Compilers older than a processor have no name for it.
unsigned family_number() {
  unsigned signature = 0, unused;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  return (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
}
#endif

Processor this_processor() {
  static const Processor found = [] {
    Processor processor{};
#ifdef __x86_64__
    if (__builtin_cpu_is("intel")) processor.family = Processor::intel;
    if (__builtin_cpu_is("amd")) processor.family = Processor::zen3;  // Or an older one.
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f"))
      processor.family = family_number() >= 26 ? Processor::zen5 : Processor::zen4;
#endif
#ifdef __GLIBC__
    processor.l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return processor;
  }();
  return found;
}

Index bytes_of(const Call& call) { return call.shape.elements() * size_of(call.dtype); }

Streams best_streams([[maybe_unused]] Processor processor, [[maybe_unused]] const Kernels& kernels,
                     const Call& call, [[maybe_unused]] bool by_columns,
                     [[maybe_unused]] Index threads) {
  const auto sharing = [&](Index count, Index look_ahead_bytes) {
    return Streams{count, look_ahead_bytes / count / size_of(call.dtype)};
  };
#ifdef __x86_64__
  if (&kernels == &kAvx512 && processor.family == Processor::zen5) {  // Wants few that look far.
    const bool is_channels_first = call.shape.inner > 1;
    if (!by_columns) return sharing(2, 4 * kKiB);
    // Streams share the work on a column's terms, which pays where arithmetic is the limit: within
    // the L2 cache for channels-last float32, and otherwise within the L3.
    const Index cached_bytes = call.dtype == Dtype::float32 && !is_channels_first ? kMiB : 8 * kMiB;
    return sharing(bytes_of(call) / threads <= cached_bytes ? 4 : 1, 4 * kKiB);
  }
  if (&kernels == &kAvx2 && by_columns) return sharing(4, kKiB);  // Zen 3.
#endif
  return sharing(4, 2 * kKiB);  // A Xeon with AVX-512, and Zen 4.
}

// Whether a thread with so many channels-last rows should read them uncut.
// On Zen 3, two threads that work on parts of the same rows can take twice as long.
bool should_leave_rows_uncut(Processor processor, Index rows) {
  return processor.family == Processor::zen3 && rows >= 96;
}

// Writing past the caches saves reading each line first, but the next layer must then fetch it from
// memory. So the limits were measured with that layer, except that Zen 4 borrows Zen 5's.
bool should_bypass_caches(Processor processor, const Call& call, bool by_columns, Index threads) {
  const Shape& shape = call.shape;
  const Index size = size_of(call.dtype), bytes = bytes_of(call);
  if (Index(call.result) % kLineBytes) return false;
  const bool has_rows_of_lines = shape.inner == 1 && shape.channels * size % kLineBytes == 0;
  if (processor.family == Processor::intel)  // A Xeon with 2 MiB of L2 gains, and Skylake does not.
    return has_rows_of_lines && processor.l2_bytes >= 2 * kMiB &&
           bytes / threads >= processor.l2_bytes * 3 / 2;
  // The ends of a plane go through the caches, which costs a small one more than it gains.
  const bool has_large_planes = !by_columns && shape.inner * size >= 2 * kKiB;
  constexpr Index kL3BytesPerCore = 4 * kMiB;
  const bool gains = processor.family == Processor::zen4 || processor.family == Processor::zen5;
  return gains && (has_rows_of_lines || has_large_planes) &&
         bytes >= greater(threads, 2) * kL3BytesPerCore;
}

}  // namespace
}  // namespace mmsyncnorm::cpu
