// setup.py gives each instruction set's file its own compiler flags.
#include "passes.h"

namespace mmsyncnorm::cpu {
const Kernels kAvx512{"avx512", moments, normalize, grad_sums, grad_input};
}
