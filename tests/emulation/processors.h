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
  std::string lacks;  // How the names of the features that it lacks begin.
};

inline const Processor& processor() {
  static const std::map<std::string, Processor> known = {
      {"skylake", {"intel", 1 << 20, "avx512vp2intersect"}},
      {"xeon", {"intel", 2 << 20, "avx512vp2intersect"}},
      {"zen3", {"amd", 1 << 19, "avx512"}},
      {"zen4", {"amd", 1 << 20, "avx512vp2intersect"}},
      {"zen5", {"amd", 1 << 20, "amx"}}};
  return known.at(std::getenv("EMULATED_PROCESSOR"));
}

inline bool supports(const std::string& feature) { return feature.find(processor().lacks) != 0; }

inline long setting(int name) {
  return name == _SC_LEVEL2_CACHE_SIZE ? processor().l2_bytes : sysconf(name);
}

}  // namespace emulation

#define __builtin_cpu_is(name) (emulation::processor().vendor == name)
#define __builtin_cpu_supports emulation::supports
#define sysconf emulation::setting
