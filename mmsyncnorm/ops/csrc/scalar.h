// Conversions between float and the 16-bit types, which are held as plain bits.
#pragma once
#include "call.h"

namespace mmsyncnorm {

#ifdef __CUDACC__
INLINE unsigned bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(unsigned bits) { return __uint_as_float(bits); }

INLINE float from_float16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}

INLINE unsigned to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#else
template <class To, class From>
INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
INLINE unsigned bits_of(float value) { return reinterpret<unsigned>(value); }
INLINE float float_of(unsigned bits) { return reinterpret<float>(bits); }

INLINE float from_float16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude >= 0x7c00) return float_of(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return float_of(sign | bits_of(float(magnitude) * 0x1p-24f));
  return float_of(sign | ((magnitude << 13) + (112u << 23)));  // The biases differ by 112.
}

INLINE unsigned to_float16(float value) {
  const unsigned sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7e00;
  if (magnitude >= bits_of(65520.f)) return sign | 0x7c00;
  // Floats near 0.5 step by 2^-24, as subnormal halves do, so the addition rounds for us.
  if (magnitude < bits_of(0x1p-14f))
    return sign | (bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f));
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}
#endif

INLINE float from_bfloat16(unsigned bits) { return float_of(bits << 16); }

INLINE unsigned to_bfloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const unsigned bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE float decode(Dtype dtype, unsigned bits) {
  if (dtype == Dtype::float32) return float_of(bits);
  return dtype == Dtype::float16 ? from_float16(bits) : from_bfloat16(bits);
}

INLINE unsigned encode(Dtype dtype, float value) {
  if (dtype == Dtype::float32) return bits_of(value);
  return dtype == Dtype::float16 ? to_float16(value) : to_bfloat16(value);
}

INLINE float read(const Vector& vector, Index channel, float absent = 0) {
  if (!vector.data) return absent;
  const Index at = channel * vector.stride;
  if (vector.dtype == Dtype::float32) return static_cast<const float*>(vector.data)[at];
  return decode(vector.dtype, static_cast<const unsigned short*>(vector.data)[at]);
}

INLINE void write(const Vector& vector, Index channel, float value) {
  if (!vector.data) return;
  const Index at = channel * vector.stride;
  if (vector.dtype == Dtype::float32)
    static_cast<float*>(vector.data)[at] = value;
  else
    static_cast<unsigned short*>(vector.data)[at] = encode(vector.dtype, value);
}

INLINE bool is_finite(float value) { return (bits_of(value) & 0x7f800000) != 0x7f800000; }

}  // namespace mmsyncnorm
