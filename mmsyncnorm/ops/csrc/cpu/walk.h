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
// Loops ask for their lines early, since processors prefetch only within a page. Streams, which
// are distant places that a loop reads side by side, share this distance.
template <class M>
constexpr Index kLookAhead = 4096 / M::kElementBytes;

using SpanTerms = Pair<Terms<Floats>>;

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

// The same for a map. Without AVX-512 a part of a span is slow to store, so the last one moves back
// until it is whole, unless the map works in place and must not see an element twice.
template <class Visit>
INLINE void cover_with_spans(Index length, bool in_place, Visit visit) {
  if (kHasFastMasks) return for_each_span(length, visit);
  const Index covered = in_place || length < kSpan ? length / kSpan * kSpan : length;
  for (Index first = 0; first < covered; first += kSpan)
    visit(lesser(first, length - kSpan), WholeSpan{});
  if (covered < length) visit(covered, PartOfSpan{length - covered});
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
