// What the walks by planes and by columns share.
//
// A map is called for each span. A reduction has a Run for some spans. It sets that up with
// start(), gives it each span with add(), and moves it to float64 with finish(). A part of a
// run may be summed apart, between branch_from() and merge().
#pragma once
#include "memory.h"

namespace mmsyncnorm::cpu {
namespace {

// A lane sums at most this many values in float32 before they move to float64.
constexpr Index kRun = 32;
// A core uses all its bandwidth only if it reads several distant places side by side, and asks for
// their lines early. The streams share the look-ahead.
constexpr Index kStreams = 4, kLookAheadBytes = 2048;
template <class M>
constexpr Index kLookAhead = kLookAheadBytes / M::kElementBytes;

using SpanTerms = Pair<Terms<Floats>>;

struct LaneSums {
  Doubles first, second;
  INLINE void add(const LaneSums& other) {
    first = first + other.first, second = second + other.second;
  }
};

INLINE Index start_of(const Shape& shape, const Block& block) {
  const Index row = block.group * shape.rows + block.rows.first;
  return (row * shape.channels + block.channels.first) * shape.inner + block.positions.first;
}

// Calls visit(first element, span) for the spans of `length` adjacent elements.
template <class Visit>
INLINE void for_each_span(Index length, Visit visit) {
  Index first = 0;
  for (; first + kSpan <= length; first += kSpan) visit(first, WholeSpan{});
  if (first < length) visit(first, PartOfSpan{length - first});
}

// The same for a map, which may write an element twice. Without AVX-512 a part of a span is slow to
// store, so the last one moves back until it is whole.
template <class Visit>
INLINE void cover_with_spans(Index length, Visit visit) {
  if (kHasFastMasks || length < kSpan) return for_each_span(length, visit);
  for (Index first = 0; first < length - kSpan; first += kSpan) visit(first, WholeSpan{});
  visit(length - kSpan, WholeSpan{});
}

// Lines of one width that are walked side by side. It has at least one.
struct Bundle {
  Index start, stride, lines, width;

  template <class Visit>
  INLINE void for_each_line(Index first, Visit visit) const {
    Index at = start + first, left = lines;
    do {
      visit(at);
      at += stride;
    } while (--left);
  }
};

}  // namespace
}  // namespace mmsyncnorm::cpu
