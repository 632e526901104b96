// Stands in for the compiler's header, and gives the signature of the emulated processor.
#pragma once
#include "processors.h"

inline void __get_cpuid(unsigned /*leaf*/, unsigned* eax, unsigned*, unsigned*, unsigned*) {
  *eax = emulation::processor().signature;
}
