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

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));
typedef unsigned short Shorts __attribute__((vector_size(2 * kLanes)));
typedef double HalfOfDoubles __attribute__((vector_size(4 * kLanes)));

INLINE Floats broadcast(float value) { return value - Floats{}; }

struct Doubles {
  HalfOfDoubles low, high;

  INLINE Doubles operator+(const Doubles& b) const { return {low + b.low, high + b.high}; }
  INLINE Doubles operator*(const Doubles& b) const { return {low * b.low, high * b.high}; }
  INLINE Doubles operator*(double b) const { return {low * b, high * b}; }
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

template <Dtype kDtype>
INLINE Floats unpack(Shorts bits) {
#if defined(__AVX512F__)
  if (kDtype == Dtype::float16) return _mm512_cvtph_ps(__m256i(bits));
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(__AVX2__)
  if (kDtype == Dtype::float16) return _mm256_cvtph_ps(__m128i(bits));
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
  if (kDtype == Dtype::bfloat16) return Floats(__builtin_convertvector(bits, Words) << 16);
  return Floats{from_float16(bits[0]), from_float16(bits[1]), from_float16(bits[2]),
                from_float16(bits[3])};
#endif
}

INLINE Shorts narrow(Words words) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi32_epi16(__m512i(words)));
#elif defined(__AVX2__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                 _mm256_extracti128_si256(__m256i(words), 1)));
#else
  return __builtin_convertvector(words, Shorts);
#endif
}

template <Dtype kDtype>
INLINE Shorts pack(Floats v) {
  if (kDtype == Dtype::bfloat16) {
    const Words bits = Words(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return narrow(v == v ? rounded : Words{} + 0x7fc0);
  }
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  return narrow(Words{to_float16(v[0]), to_float16(v[1]), to_float16(v[2]), to_float16(v[3])});
#endif
}

// How many lanes of a vector lie inside the tensor. The others load as zero.
struct AllLanes {
  template <class V>
  INLINE V load(const char* from) const {
    V v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
  }
  template <class V>
  INLINE void store(char* to, V v) const {
    __builtin_memcpy(to, &v, sizeof v);
  }
};

struct FirstLanes {
  Index count;

  template <class V>
  INLINE V load(const char* from) const {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == sizeof(Floats))
      return _mm512_maskz_loadu_ps((1u << count) - 1, from);
    else
      return V(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
    V v{};
    __builtin_memcpy(&v, from, count * sizeof v[0]);
    return v;
#endif
  }
  template <class V>
  INLINE void store(char* to, V v) const {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == sizeof(Floats))
      _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
    else
      _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(v));
#else
    __builtin_memcpy(to, &v, count * sizeof v[0]);
#endif
  }
};

template <Dtype kDtype>
struct Memory {
  template <class Lanes>
  static INLINE Floats load(const void* tensor, Index at, Lanes lanes) {
    const char* from = static_cast<const char*>(tensor) + at * size_of(kDtype);
    if constexpr (kDtype == Dtype::float32)
      return lanes.template load<Floats>(from);
    else
      return unpack<kDtype>(lanes.template load<Shorts>(from));
  }
  template <class Lanes>
  static INLINE void store(void* tensor, Index at, Lanes lanes, Floats v) {
    char* to = static_cast<char*>(tensor) + at * size_of(kDtype);
    if constexpr (kDtype == Dtype::float32)
      lanes.store(to, v);
    else
      lanes.store(to, pack<kDtype>(v));
  }
  // Integer arithmetic, since the address may lie past the tensor.
  static INLINE void prefetch(const void* tensor, Index at) {
    __builtin_prefetch(reinterpret_cast<const void*>(Index(tensor) + at * size_of(kDtype)), 0, 2);
  }
};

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
    z = z < -80.f ? cpu::broadcast(-80.f) : z;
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
