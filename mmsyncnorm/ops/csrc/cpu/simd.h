// Vectors of the widest kind that this translation unit's compiler flags allow.
#pragma once
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

// Unnamed, so that the linker cannot hand one instruction set's code to another.
namespace mmsyncnorm::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr bool kHasFastMasks = kLanes == 16;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));
typedef double HalfOfDoubles __attribute__((vector_size(4 * kLanes)));

INLINE Floats broadcast(float value) { return value - Floats{}; }

struct Doubles {
  HalfOfDoubles low, high;

  INLINE Doubles operator+(const Doubles& b) const { return {low + b.low, high + b.high}; }
  INLINE Doubles operator*(const Doubles& b) const { return {low * b.low, high * b.high}; }
  INLINE double operator[](int lane) const {
    return lane < kLanes / 2 ? low[lane] : high[lane - kLanes / 2];
  }
  INLINE double sum() const {
    const HalfOfDoubles pairs = low + high;
    double even = 0, odd = 0;
    for (int lane = 0; lane < kLanes / 2; lane += 2) even += pairs[lane], odd += pairs[lane + 1];
    return even + odd;
  }
};

INLINE Doubles widen(Floats v) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)),
          _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
#else
  return {HalfOfDoubles{v[0], v[1]}, HalfOfDoubles{v[2], v[3]}};
#endif
}

}  // namespace
}  // namespace mmsyncnorm::cpu

namespace mmsyncnorm {

template <>
struct Exponential<cpu::Floats> {
  using Floats = cpu::Floats;

  // exp(z) = power * (1 + rest), where power = 2^n and rest = exp(z - n ln 2) - 1.
  struct Parts {
    Floats power, rest;
  };

  static INLINE Parts split(Floats z) {
    z = z < -88.f ? cpu::broadcast(-88.f) : z;           // There the power is exactly zero.
    const Floats shifted = z * 1.44269504f + 0x1.8p23f;  // Rounds; n lands in the low bits.
    const Floats n = shifted - 0x1.8p23f;
    const Floats r = z - n * 0x1.62e4p-1f - n * 1.42860682e-6f;  // ln 2 in two parts.
    Floats series = r * (1.f / 5040) + 1.f / 720;
    series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
    return {Floats((cpu::Words(shifted) + 127) << 23), (series * r + 0.5f) * r * r + r};
  }
  static INLINE Floats minus_one(Floats z) {
    const Parts parts = split(z);
    return parts.power * parts.rest + (parts.power - 1.f);
  }
  static INLINE Floats of(Floats z) {
    const Parts parts = split(z);
    return parts.power * parts.rest + parts.power;
  }
};

}  // namespace mmsyncnorm
