// Loads and stores of two vectors at a time, which keeps two chains of arithmetic going.
#pragma once
#include "simd.h"

namespace mmsyncnorm::cpu {
namespace {

constexpr int kSpan = 2 * kLanes;  // Adjacent elements in a Pair.
constexpr int kLineBytes = 64;

template <class T>
struct Pair {
  T half[2];
  INLINE T& operator[](int which) { return half[which]; }
  INLINE const T& operator[](int which) const { return half[which]; }
};

template <class Visit>
INLINE void for_each_half(Visit visit) {
  visit(0), visit(1);
}

template <class Make>
INLINE auto both(Make make) {
  return Pair<decltype(make(0))>{{make(0), make(1)}};
}

// How many elements of a span lie inside the tensor. The others load as zero.
struct WholeSpan {
  template <class V>
  INLINE V load(const char* from, int /*first*/) const {
    V v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
  }
  template <class V>
  INLINE void store(char* to, int /*first*/, V v) const {
    __builtin_memcpy(to, &v, sizeof v);
  }
};

// A vector that starts at element `first` has its own share of `count`.
struct PartOfSpan {
  Index count;

#if defined(__AVX512F__)
  template <class V>
  INLINE V load(const char* from, int first) const {
    if constexpr (sizeof(V{}[0]) == 4)
      return _mm512_maskz_loadu_ps(mask(first), from);
    else
      return V(_mm512_maskz_loadu_epi16(mask(first), from));
  }
  template <class V>
  INLINE void store(char* to, int first, V v) const {
    if constexpr (sizeof(V{}[0]) == 4)
      _mm512_mask_storeu_ps(to, mask(first), v);
    else
      _mm512_mask_storeu_epi16(to, mask(first), __m512i(v));
  }

 private:
  INLINE unsigned mask(int first) const { return ((1u << count) - 1) >> first; }
#elif defined(__AVX2__)
  // The masks select 32-bit words, so the last of an odd count of 16-bit elements moves alone.
  template <class V>
  INLINE V load(const char* from, int first) const {
    const auto words = _mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask<V>(first));
    if (sizeof(V{}[0]) == 4 || count % 2 == 0) return V(words);
    const unsigned last = WholeSpan{}.load<unsigned short>(from + 2 * (count - 1), 0);
    return V(kPlaces == int(count / 2) ? last + Words{} : Words(words));
  }
  template <class V>
  INLINE void store(char* to, int first, V v) const {
    _mm256_maskstore_epi32(reinterpret_cast<int*>(to), mask<V>(first), __m256i(v));
    if constexpr (sizeof(V{}[0]) == 2) WholeSpan{}.store(to + 2 * (count - 1), 0, v[count - 1]);
  }

 private:
  static constexpr __v8si kPlaces = {0, 1, 2, 3, 4, 5, 6, 7};
  template <class V>
  INLINE __m256i mask(int first) const {
    return __m256i(kPlaces < int(sizeof(V{}[0]) == 4 ? count - first : count / 2));
  }
#else
  template <class V>
  INLINE V load(const char* from, int first) const {
    V v{};
    __builtin_memcpy(&v, from, bytes<V>(first));
    return v;
  }
  template <class V>
  INLINE void store(char* to, int first, V v) const {
    __builtin_memcpy(to, &v, bytes<V>(first));
  }

 private:
  template <class V>
  INLINE Index bytes(int first) const {
    return lesser(greater(count - first, 0) * sizeof(V{}[0]), sizeof(V));
  }
#endif
};

typedef unsigned short Shorts __attribute__((vector_size(2 * kSpan)));

// The baseline converts element by element. Inlined in every loop, that would double its build
// time.
#ifdef __AVX2__
#define CONVERSION INLINE
#else
#define CONVERSION [[gnu::noinline]]
#endif

CONVERSION Pair<Floats> from_float16(Shorts bits) {
#if defined(__AVX512F__)
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(bits))),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(bits), 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits))),
          _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1))};
#else
  Pair<Floats> values;
  for (int i = 0; i < kSpan; ++i)
    values[i / kLanes][i % kLanes] = mmsyncnorm::from_float16(bits[i]);
  return values;
#endif
}

CONVERSION Shorts to_float16(const Pair<Floats>& values) {
#if defined(__AVX512F__)
  return Shorts(_mm512_inserti64x4(
      _mm512_castsi256_si512(_mm512_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT)),
      _mm512_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT), 1));
#elif defined(__AVX2__)
  return Shorts(_mm256_set_m128i(_mm256_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT)));
#else
  Shorts bits;
  for (int i = 0; i < kSpan; ++i) bits[i] = mmsyncnorm::to_float16(values[i / kLanes][i % kLanes]);
  return bits;
#endif
}

template <class Span>
INLINE Pair<Floats> load_float16(const char* from, Span span) {
  return from_float16(span.template load<Shorts>(from, 0));
}

template <class Span>
INLINE void store_float16(char* to, Span span, const Pair<Floats>& values) {
  span.store(to, 0, to_float16(values));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// Half by half, since shuffles between the halves would compete with the conversions.
INLINE Pair<Floats> load_float16(const char* from, WholeSpan span) {
  return both([&](int h) -> Floats {
    return _mm256_cvtph_ps(span.load<__m128i>(from + h * sizeof(__m128i), 0));
  });
}

INLINE void store_float16(char* to, WholeSpan span, const Pair<Floats>& values) {
  for_each_half([&](int h) {
    span.store(to + h * sizeof(__m128i), 0, _mm256_cvtps_ph(values[h], _MM_FROUND_TO_NEAREST_INT));
  });
}
#endif

// Even and odd elements, which takes no shuffle.
INLINE Pair<Floats> from_bfloat16(Shorts bits) {
  return {Floats(Words(bits) << 16), Floats(Words(bits) & 0xffff0000)};
}

// To nearest, ties to even. A NaN must have no low bits, or it could round to a number. So it is
// with those that come from bfloat16, from arithmetic and from `with_plain_nans`.
INLINE Shorts to_bfloat16(const Pair<Floats>& values) {
  const Words even = Words(values[0]), odd = Words(values[1]);
#if defined(__AVX2__) && !defined(__AVX512F__)
  const Shorts kept = Shorts(_mm256_blend_epi16(__m256i(even >> 16), __m256i(odd), 0xaa));
  const __m256i lost = _mm256_blend_epi16(__m256i(even), __m256i(odd << 16), 0xaa);
  // The top bit of `lost` is the carry, once a tie beside an even number is pushed below it.
  return kept + (Shorts(_mm256_subs_epu16(lost, __m256i(~kept & 1))) >> 15);
#else
  const Shorts kept = Shorts(even >> 16 | (odd & 0xffff0000));
  const Shorts lost = Shorts((even & 0xffff) | odd << 16);
  return (lost | (kept & 1)) > 0x8000 ? kept + 1 : kept;
#endif
}

template <Dtype kDtype>
struct Memory {
  static constexpr bool kAlternates = kDtype == Dtype::bfloat16;
  static constexpr Index kElementBytes = size_of(kDtype);

  // Which element of a span a lane holds, or each of a vector of lanes.
  template <class Half, class Lane>
  static INLINE Lane element_of(Half half, Lane lane) {
    return kAlternates ? 2 * lane + half : half * kLanes + lane;
  }

  // Moves a span's values, given in order, to the lanes in which load() puts its elements.
  static INLINE Pair<Floats> into_lanes(const Pair<Floats>& values) {
    if (!kAlternates) return values;
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC 9 compiles the general form badly.
    const auto in_order = [](Floats v) { return Floats(_mm256_permute4x64_pd(__m256d(v), 0xd8)); };
    return {in_order(_mm256_shuffle_ps(values[0], values[1], 0x88)),
            in_order(_mm256_shuffle_ps(values[0], values[1], 0xdd))};
#else
    unsigned long long neighbours __attribute__((vector_size(sizeof values)));
    __builtin_memcpy(&neighbours, &values, sizeof values);
    return both(
        [&](int h) { return Floats(__builtin_convertvector(neighbours >> 32 * h, Words)); });
#endif
  }

  // One in the lanes that have an element, and zero in the others.
  static INLINE Pair<Floats> presence(PartOfSpan span) {
    static constexpr float kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats lanes = WholeSpan{}.load<Floats>(reinterpret_cast<const char*>(kCounting), 0);
    const Pair<Floats> elements = both([&](int h) { return element_of(float(h), lanes); });
    return both([&](int h) { return elements[h] < float(span.count) ? broadcast(1) : Floats{}; });
  }

  template <class Span>
  static INLINE Pair<Floats> load(const void* tensor, Index at, Span span) {
    const char* from = static_cast<const char*>(tensor) + at * size_of(kDtype);
    if constexpr (kDtype == Dtype::float32)
      return both(
          [&](int h) { return span.template load<Floats>(from + h * sizeof(Floats), h * kLanes); });
    else if constexpr (kDtype == Dtype::float16)
      return load_float16(from, span);
    else
      return from_bfloat16(span.template load<Shorts>(from, 0));
  }

  template <class Span>
  static INLINE void store(void* tensor, Index at, Span span, const Pair<Floats>& values) {
    char* to = static_cast<char*>(tensor) + at * size_of(kDtype);
    if constexpr (kDtype == Dtype::float32)
      span.store(to, 0, values[0]), span.store(to + sizeof(Floats), kLanes, values[1]);
    else if constexpr (kDtype == Dtype::float16)
      store_float16(to, span, values);
    else
      span.store(to, 0, to_bfloat16(values));
  }

  // Integer arithmetic, since the address may lie past the tensor.
  static INLINE void prefetch(const void* tensor, Index at) {
    for (int byte = 0; byte < kSpan * size_of(kDtype); byte += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const void*>(Index(tensor) + at * size_of(kDtype) + byte),
                         0, 3);
  }
};

}  // namespace
}  // namespace mmsyncnorm::cpu
