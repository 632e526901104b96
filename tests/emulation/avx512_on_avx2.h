// The AVX-512 instructions that the CPU kernels use, for a compiler that has only AVX2.
// In the kernels' namespace these hide the real ones. Masked moves go element by element, so that
// AddressSanitizer sees them.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __AVX512F__ 1

namespace mmsyncnorm::cpu {
namespace {

template <class Half, class Whole>
Half half_of(Whole whole, int which) {
  Half half;
  std::memcpy(&half, reinterpret_cast<char*>(&whole) + which * sizeof half, sizeof half);
  return half;
}

template <class Whole, class Half>
Whole from_halves(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <int kBytes>
void copy_masked(void* to, const void* from, unsigned mask) {
  for (int at = 0; at < 64; at += kBytes, mask >>= 1)
    if (mask & 1)
      std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, kBytes);
}

__m256 _mm512_castps512_ps256(__m512 v) { return half_of<__m256>(v, 0); }
__m256 _mm512_extractf32x8_ps(__m512 v, int which) { return half_of<__m256>(v, which); }
__m256i _mm512_castsi512_si256(__m512i v) { return half_of<__m256i>(v, 0); }
__m256i _mm512_extracti64x4_epi64(__m512i v, int which) { return half_of<__m256i>(v, which); }

// The upper half is undefined, so it gets NaNs.
__m512i _mm512_castsi256_si512(__m256i v) { return from_halves<__m512i>(v, ~__m256i{}); }

__m512i _mm512_inserti64x4(__m512i v, __m256i half, int which) {
  return from_halves<__m512i>(which ? half_of<__m256i>(v, 0) : half,
                              which ? half : half_of<__m256i>(v, 1));
}

__m512d _mm512_cvtps_pd(__m256 v) { return __builtin_convertvector(v, __m512d); }

__m512 _mm512_cvtph_ps(__m256i v) {
  return from_halves<__m512>(_mm256_cvtph_ps(half_of<__m128i>(v, 0)),
                             _mm256_cvtph_ps(half_of<__m128i>(v, 1)));
}

// The rounding must stay a constant.
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding)                                     \
  from_halves<__m256i>(_mm256_cvtps_ph(half_of<__m256>(v, 0), rounding), \
                       _mm256_cvtps_ph(half_of<__m256>(v, 1), rounding))

__m512 _mm512_maskz_loadu_ps(__mmask16 mask, const void* from) {
  __m512 v{};
  copy_masked<4>(&v, from, mask);
  return v;
}

__m512i _mm512_maskz_loadu_epi16(__mmask32 mask, const void* from) {
  __m512i v{};
  copy_masked<2>(&v, from, mask);
  return v;
}

void _mm512_mask_storeu_ps(void* to, __mmask16 mask, __m512 v) { copy_masked<4>(to, &v, mask); }
void _mm512_mask_storeu_epi16(void* to, __mmask32 mask, __m512i v) { copy_masked<2>(to, &v, mask); }

void _mm512_stream_si512(void* to, __m512i v) {
  if (reinterpret_cast<std::uintptr_t>(to) % sizeof v) {
    std::fputs("A store past the caches does not start a line. A processor would fault.\n", stderr);
    std::abort();
  }
  std::memcpy(to, &v, sizeof v);
}

}  // namespace
}  // namespace mmsyncnorm::cpu
