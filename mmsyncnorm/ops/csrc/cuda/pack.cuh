// What a thread loads and stores at once. The VARIANT_* macros choose its type, width and layout.
#pragma once
#include "grid.h"
#include "hardware.cuh"

namespace mmsyncnorm::cuda {

constexpr Dtype kDtype = Dtype(VARIANT_DTYPE);
constexpr int kWidth = VARIANT_WIDTH;
constexpr Layout kLayout = Layout(VARIANT_LAYOUT);
constexpr bool kInterleaved = kLayout == Layout::interleaved, kRagged = kLayout == Layout::ragged;

// Nothing that is asked of it here depends on the activation.
INLINE constexpr Variant variant() { return {kDtype, kWidth, kLayout, kIdentity}; }
constexpr int kLanes = variant().lanes();

template <class Visit>
INLINE void for_each_element(Visit visit) {
#pragma unroll
  for (int element = 0; element < kWidth; ++element) visit(element, kInterleaved ? element : 0);
}

template <class Visit>
INLINE void for_each_lane(Visit visit) {
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) visit(lane);
}

template <int kBytes>
struct WordFor {
  using Type = unsigned;
};
template <>
struct WordFor<2> {
  using Type = unsigned short;
};

// Plain words: were halves unpacked as they arrive, each load would wait for the one before.
struct alignas(variant().pack_bytes()) Pack {
  using Word = WordFor<variant().pack_bytes()>::Type;
  static constexpr int kPerWord = sizeof(Word) / size_of(kDtype);
  Word words[kWidth / kPerWord];

  // Takes a function of the element and its lane.
  template <class Value>
  static INLINE Pack of(Value value) {
    float values[kWidth];
    for_each_element([&](int element, int lane) { values[element] = value(element, lane); });
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWidth / kPerWord; ++word) {
      if constexpr (kPerWord == 1)
        pack.words[word] = encode(kDtype, values[word]);
      else
        pack.words[word] = encode_pair<kDtype>(values[2 * word], values[2 * word + 1]);
    }
    return pack;
  }

  INLINE unsigned bits(int element) const {
    const unsigned word = words[element / kPerWord];
    return kPerWord == 1 ? word : element % 2 ? word >> 16 : word & 0xffff;
  }
  INLINE float operator[](int element) const { return decode(kDtype, bits(element)); }
};

// Where a pack lies in each of a call's tensors, and which of its elements are this column's.
struct Place {
  Index offset;  // In bytes.
  unsigned mask;

  INLINE bool is_empty() const { return kRagged && mask == 0; }
  INLINE bool has(int element) const { return !kRagged || mask >> element & 1; }
  INLINE int size() const { return kRagged ? __popc(mask) : kWidth / kLanes; }  // In one lane.
  INLINE const Pack* in(const void* tensor) const {
    return reinterpret_cast<const Pack*>(static_cast<const char*>(tensor) + offset);
  }

  INLINE void store(void* tensor, const Pack& pack) const {
    char* to = static_cast<char*>(tensor) + offset;
    if (!kRagged || mask == (1u << kWidth) - 1) {
      *reinterpret_cast<Pack*>(to) = pack;
      return;
    }
    for_each_element([&](int element, int) {
      if (has(element))
        reinterpret_cast<WordFor<size_of(kDtype)>::Type*>(to)[element] = pack.bits(element);
    });
  }
};

}  // namespace mmsyncnorm::cuda
