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
};

struct LaneSums {
  Doubles first, second;

  INLINE void add(const LaneSums& other) {
    first = first + other.first, second = second + other.second;
  }

  // Adds up the lanes, of both sums at once.
  INLINE Sums total() const {
    const HalfOfDoubles a = first.low + first.high, b = second.low + second.high;
#if defined(__AVX512F__)
    const __m512d pairs = _mm512_unpacklo_pd(a, b) + _mm512_unpackhi_pd(a, b);
    const __m256d two = _mm512_castpd512_pd256(pairs) + _mm512_extractf64x4_pd(pairs, 1);
#elif defined(__AVX2__)
    const __m256d two = _mm256_hadd_pd(a, b);
#else
    const double two[] = {a[0], b[0], a[1], b[1]};
#endif
    return {two[0] + two[2], two[1] + two[3]};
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
struct Elementary<cpu::Floats> {
  using Floats = cpu::Floats;

  static INLINE Floats abs(Floats z) { return Floats(cpu::Words(z) & 0x7fffffff); }

  // These instructions return their second operand if it is NaN.
  static INLINE Floats clamp(Floats z, float low, float high) {
    const Floats lows = cpu::broadcast(low), highs = cpu::broadcast(high);
#if defined(__AVX512F__)
    return _mm512_min_ps(highs, _mm512_max_ps(lows, z));
#elif defined(__AVX2__)
    return _mm256_min_ps(highs, _mm256_max_ps(lows, z));
#else
    return z < lows ? lows : z > highs ? highs : z;
#endif
  }

  // exp(z) = power * (1 + r + rest), where power = 2^n and r = z - n ln 2.
  struct Parts {
    Floats power, r, rest;
  };

  static INLINE Parts split(Floats z) {
    z = clamp(z, -88.f, 89.f);  // At these ends the power is zero and infinity.
    const Floats shifted = z * 1.44269504f + 0x1.8p23f;  // Rounds; n lands in the low bits.
    const Floats n = shifted - 0x1.8p23f;
    const Floats r = z - n * 0x1.62e4p-1f - n * 1.42860682e-6f;  // ln 2 in two parts.
    // A minimax fit, with a relative error of 1.3e-8 in r + rest.
    const Floats square = r * r,
                 high = square * 0.00138824763f + (r * 0.0083665141f + 0.0416672002f);
    const Floats series = high * square + (r * 0.166665437f + 0.499999982f);
    return {Floats((cpu::Words(shifted) + 127) << 23), r, series * square};
  }
  static INLINE Floats expm1(Floats z) {
    const Parts parts = split(z);
    return parts.power * (parts.r + parts.rest) + (parts.power - 1.f);
  }
  static INLINE Floats exp(Floats z) {
    const Parts parts = split(z);
    return parts.power * (1.f + parts.r + parts.rest);
  }
};

}  // namespace mmsyncnorm
