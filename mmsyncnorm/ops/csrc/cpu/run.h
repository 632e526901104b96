// Runs a call on the CPU.
#pragma once
#include <vector>

#include "kernels.h"

namespace mmsyncnorm::cpu {

// The instruction sets that this processor has, best first.
const std::vector<const Kernels*>& supported_kernels();

// Where nothing is exchanged `call.sums` may be null.
void forward(Call call, const Kernels& kernels, int threads);
void backward(Call call, const Kernels& kernels, int threads);

}  // namespace mmsyncnorm::cpu
