// Has cpu/run.cpp find the processor that EMULATED_PROCESSOR names.
#pragma once
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <string>

namespace emulation {

struct Processor {
  std::string vendor;
  long l2_bytes;
  bool has_avx512;
  unsigned signature;  // CPUID's family, model and stepping.
};

inline const Processor& processor() {
  static const std::map<std::string, Processor> known = {
      {"skylake", {"intel", 1 << 20, true, 0x50654}},
      {"xeon", {"intel", 2 << 20, true, 0x806f8}},
      {"zen3", {"amd", 1 << 19, false, 0xa00f11}},
      {"zen4", {"amd", 1 << 20, true, 0xa10f11}},
      {"zen5", {"amd", 1 << 20, true, 0xb00f21}}};
  return known.at(std::getenv("EMULATED_PROCESSOR"));
}

inline bool supports(const std::string& feature) {
  return feature == "avx2" || feature == "fma" || processor().has_avx512;
}

inline long setting(int name) {
  return name == _SC_LEVEL2_CACHE_SIZE ? processor().l2_bytes : sysconf(name);
}

}  // namespace emulation

#define __builtin_cpu_is(name) (emulation::processor().vendor == name)
#define __builtin_cpu_supports emulation::supports
#define sysconf emulation::setting
