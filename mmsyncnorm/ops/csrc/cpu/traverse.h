// The ways to walk a block: by planes or by columns, reducing or mapping.
//
// A map is called for each span. A reduction has an accumulator for a run of spans. It sets that
// up with start(), gives it each span with add(), and moves it to float64 with finish().
#pragma once
#include "memory.h"

namespace mmsyncnorm::cpu {
namespace {

// A lane sums at most this many values in float32 before they move to float64. More rows
// at once would crowd each other out of the L1 cache.
constexpr Index kPlaneRun = 32, kColumnRun = 16;
// How far ahead, in elements, a contiguous walk asks for memory.
constexpr Index kLookAhead = 1024;

using SpanTerms = Pair<Terms<Floats>>;

struct LaneSums {
  Doubles first, second;
  INLINE void add(const LaneSums& other) {
    first = first + other.first, second = second + other.second;
  }
};

INLINE SpanTerms broadcast(const Terms<float>& given) {
  const Terms<float> terms = with_plain_nans(given);
  const Terms<Floats> wide{broadcast(terms.centre), broadcast(terms.scale), broadcast(terms.shift),
                           broadcast(terms.constant), broadcast(terms.gain)};
  return {wide, wide};
}

// Calls visit(first element, span) for the spans of `length` adjacent elements.
template <class Visit>
INLINE void for_each_span(Index length, Visit visit) {
  Index first = 0;
  for (; first + kSpan <= length; first += kSpan) visit(first, WholeSpan{});
  if (first < length) visit(first, PartOfSpan{length - first});
}

// The contiguous stretches of one channel. `at` and `length` are what is left of the current one.
class Stretches {
  Index inner_, gap_, later_;

 public:
  Index at, length, ahead;

  INLINE Stretches(const Shape& shape, const Block& block, Index channel)
      : inner_(shape.inner), gap_((shape.channels - 1) * shape.inner) {
    const Index row = block.begin ? block.begin / inner_ : 0, skipped = block.begin - row * inner_;
    at = ((block.group * shape.rows + row) * shape.channels + channel) * inner_ + skipped;
    length = lesser(block.end - block.begin, inner_ - skipped);
    later_ = block.end - block.begin - length;
    // After a short plane the next channel's is wanted.
    ahead =
        inner_ < 2 * kLookAhead && shape.rows > 1 ? greater(inner_, kLookAhead / 4) : kLookAhead;
  }

  INLINE void advance(Index elements) {
    at += elements, length -= elements;
    if (length > 0) return;
    at += gap_, length = lesser(later_, inner_), later_ -= length;
  }
};

// Short planes share a run, if its first span has given a start to every lane that they use.
template <class Op>
void reduce_planes(const Shape shape, const Block block, const Terms<float>* terms, Sums* sums,
                   const Op op) {
  for (Index c = 0; c < block.channels; ++c) {
    const SpanTerms mine = broadcast(terms[c]);
    LaneSums total{};
    for (Stretches next(shape, block, block.first_channel + c); next.length > 0;) {
      const Index started = lesser(next.length, kSpan);
      typename Op::Run run;
      for_each_span(started, [&](Index, auto span) { op.start(run, next.at, span); });
      for (Index room = kPlaneRun;
           room > 0 && next.length > 0 && lesser(next.length, kSpan) <= started;) {
        const Index length = lesser(next.length, room * kSpan);
        for_each_span(length, [&](Index first, auto span) {
          op.add(run, mine, next.at + first, next.ahead, span);
        });
        room -= ceil_div(length, kSpan);
        next.advance(length);
      }
      total.add(run.finish(0)), total.add(run.finish(1));
    }
    sums[c] = {total.first.sum(), total.second.sum()};
  }
}

template <class Op>
void map_planes(const Shape shape, const Block block, const Terms<float>* terms, const Op op) {
  for (Index c = 0; c < block.channels; ++c) {
    const SpanTerms mine = broadcast(terms[c]);
    for (Stretches next(shape, block, block.first_channel + c); next.length > 0;
         next.advance(next.length))
      for_each_span(next.length,
                    [&](Index first, auto span) { op(mine, next.at + first, next.ahead, span); });
  }
}

// A block as a matrix. Narrow rows are joined, several to a line, so that spans are full.
template <class M>
struct Matrix {
  Index start, stride, width, lines;
  Index last_width;  // Of the short line after the others, made of the rows left over.
  Index inner, channels;
  SpanTerms terms[kMaxColumns / kSpan];

  Matrix(const Shape& shape, const Block& block, const Terms<float>* channel_terms)
      : inner(shape.inner), channels(block.channels) {
    const Index rows = block.end - block.begin, row_width = channels * inner;
    stride = shape.channels * inner;
    start = (block.group * shape.rows + block.begin) * stride + block.first_channel * inner;
    Index joined = 1;
    while (row_width == stride && (joined * row_width % kSpan || joined * row_width < 64) &&
           2 * joined * row_width <= kMaxColumns && 8 * joined <= rows)
      joined *= 2;
    stride *= joined, width = joined * row_width;
    lines = rows / joined, last_width = rows % joined * row_width;

    terms[(width - 1) / kSpan] = SpanTerms{};
    for_each_column([&](Index span, int half, int lane, Index channel) {
      const Terms<float> from = with_plain_nans(channel_terms[channel]);
      Terms<Floats>& to = terms[span][half];
      to.centre[lane] = from.centre, to.scale[lane] = from.scale, to.shift[lane] = from.shift;
      to.constant[lane] = from.constant, to.gain[lane] = from.gain;
    });
  }

  template <class Visit>
  INLINE void for_each_column(Visit visit) const {
    for (unsigned column = 0; column < width;)
      for (Index channel = 0; channel < channels; ++channel)
        for (Index i = 0; i < inner; ++i, ++column)
          visit(column / kSpan, M::half_of(column % kSpan), M::lane_of(column % kSpan), channel);
  }
};

template <class M, class Op>
void reduce_columns(const Shape& shape, const Block& block, const Terms<float>* terms, Sums* sums,
                    const Op op) {
  const Matrix<M> matrix(shape, block, terms);
  const Index stride = matrix.stride;
  Pair<LaneSums> totals[kMaxColumns / kSpan];
  for (Index span = 0; span * kSpan < matrix.width; ++span) totals[span] = {};
  for (Index line = 0; line <= matrix.lines;) {
    const bool last = line == matrix.lines;
    const Index count = last ? 1 : lesser(kColumnRun, matrix.lines - line);
    for_each_span(last ? matrix.last_width : matrix.width, [&](Index first, auto span) {
      const SpanTerms mine = matrix.terms[first / kSpan];
      Index at = matrix.start + line * stride + first;
      typename Op::Run run;
      op.start(run, at, span);
      for (Index i = 0; i < count; ++i, at += stride)
        op.add(run, mine, at, kColumnRun * stride, span);
      totals[first / kSpan][0].add(run.finish(0)), totals[first / kSpan][1].add(run.finish(1));
    });
    line += count;
  }
  for (Index c = 0; c < block.channels; ++c) sums[c] = {0, 0};
  matrix.for_each_column([&](Index span, int half, int lane, Index channel) {
    sums[channel].add({totals[span][half].first[lane], totals[span][half].second[lane]});
  });
}

// Works from the end in chunks: what the reduction read last is still in the cache.
template <class M, class Op>
void map_columns(const Shape& shape, const Block& block, const Terms<float>* terms, const Op op) {
  const Matrix<M> matrix(shape, block, terms);
  const Index stride = matrix.stride, chunk = ceil_div(32 * kLookAhead, matrix.width);
  const Index ahead = ceil_div(kLookAhead, matrix.width) * stride;
  for (Index end = matrix.lines + 1; end > 0; end -= chunk)
    for (Index line = greater(end - chunk, 0); line < end; ++line) {
      const Index at = matrix.start + line * stride;
      for_each_span(line < matrix.lines ? matrix.width : matrix.last_width,
                    [&](Index first, auto span) {
                      op(matrix.terms[first / kSpan], at + first, ahead, span);
                    });
    }
}

template <class M, class Op>
void reduce(const Shape& shape, const Block& block, const Terms<float>* terms, Sums* sums, Op op) {
  if (block.by_columns) return reduce_columns<M>(shape, block, terms, sums, op);
  reduce_planes(shape, block, terms, sums, op);
}

template <class M, class Op>
void map(const Shape& shape, const Block& block, const Terms<float>* terms, Op op) {
  if (block.by_columns) return map_columns<M>(shape, block, terms, op);
  map_planes(shape, block, terms, op);
}

}  // namespace
}  // namespace mmsyncnorm::cpu
