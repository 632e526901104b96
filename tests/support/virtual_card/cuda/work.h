// How kernels, copies and collectives reach a stream. Statuses are CUDA's error numbers.
#pragma once
#include <functional>

namespace virtual_card {

using Work = std::function<void()>;

// Runs the work now, or adds it to the graph that the stream is capturing.
int enqueue(void* stream, Work work);
bool is_capturing(void* stream);

// Not 0 once a kernel has crashed, which a card reports at each later wait.
int kernel_fault();

}  // namespace virtual_card
