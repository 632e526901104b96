// The instructions that C++ cannot express. The tests' emulation brings its own.
#pragma once
#include "../scalar.h"

#ifdef __CUDACC__
namespace mmsyncnorm::cuda {

constexpr bool kHasAsyncCopies = __CUDA_ARCH__ >= 800;

INLINE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

// Hides where the address came from, or the compiler would work it out again at each use.
INLINE unsigned shared_address(unsigned offset) {
  unsigned address = unsigned(__cvta_generic_to_shared(shared_memory())) + offset;
  asm volatile("mov.u32 %0, %0;" : "+r"(address));
  return address;
}

INLINE void* at_shared_address(unsigned address) { return __cvta_shared_to_generic(address); }

// From global to shared memory. Only 16 bytes can bypass the L1 cache. No eviction hint: some
// versions of ptxas turn one into an illegal instruction (triton-lang/triton#11660).
template <int kBytes>
INLINE void start_copy(unsigned to, const void* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
#endif
}

INLINE void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kGroupsLeft>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
#endif
}

INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

INLINE Index nanoseconds() {
  Index time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

INLINE void pause() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(100);
#endif
}

// Converting two at once is four times as fast as one by one.
template <Dtype kDtype>
INLINE unsigned encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  if constexpr (kDtype == Dtype::float16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
#else
  return encode(kDtype, low) | encode(kDtype, high) << 16;
#endif
}

}  // namespace mmsyncnorm::cuda
#endif
