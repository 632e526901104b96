// Runs a loop on torch's own worker threads, which are GNU OpenMP's.
#pragma once
#include "kernels.h"

// What GCC makes of `#pragma omp parallel`. Clang would call LLVM's library instead, whose second
// set of threads competes with torch's for the cores.
extern "C" {
void GOMP_parallel(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace mmsyncnorm::cpu {
namespace {

template <class Body>
void in_parallel([[maybe_unused]] int threads, Index count, Body body) {
#ifdef __linux__
  auto work = [&] {
    // The team may be smaller than was asked for.
    const Range mine = share(count, omp_get_thread_num(), omp_get_num_threads());
    for (Index i = 0; i < mine.size; ++i) body(mine.first + i);
  };
  const auto call = [](void* erased) { (*static_cast<decltype(work)*>(erased))(); };
  if (threads > 1) return GOMP_parallel(call, &work, threads, 0);
#endif
  for (Index i = 0; i < count; ++i) body(i);
}

}  // namespace
}  // namespace mmsyncnorm::cpu
