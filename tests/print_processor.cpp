// Prints this processor's family, as CPUID numbers it and as cpu/processor.h does.
#include <iostream>

#include "cpu/processor.h"

namespace mmsyncnorm::cpu {
const Kernels kAvx2{}, kAvx512{};
}

int main() {
  using namespace mmsyncnorm::cpu;
  std::cout << family_number() << ' ' << this_processor().family << '\n';
}
