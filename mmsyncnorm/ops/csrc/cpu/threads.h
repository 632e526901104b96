// Runs a loop on torch's own worker threads.
#pragma once
#include "kernels.h"

namespace mmsyncnorm::cpu {

// What GCC makes of `#pragma omp parallel`, in the library that ops/openmp.py finds.
struct OpenMp {
  void (*parallel)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*team_size)();
  int (*thread_number)();
};
inline OpenMp openmp{};

namespace {

template <class Body>
void in_parallel(int threads, Index count, Body body) {
  auto work = [&] {
    // The team may be smaller than was asked for.
    const Range mine = share(count, openmp.thread_number(), openmp.team_size());
    for (Index i = 0; i < mine.size; ++i) body(mine.first + i);
  };
  const auto call = [](void* erased) { (*static_cast<decltype(work)*>(erased))(); };
  if (threads > 1 && openmp.parallel) return openmp.parallel(call, &work, threads, 0);
  for (Index i = 0; i < count; ++i) body(i);
}

}  // namespace
}  // namespace mmsyncnorm::cpu
