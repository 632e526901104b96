// Walks a block as a matrix, whose lanes run across channels.
#pragma once
#include "walk.h"

namespace mmsyncnorm::cpu {
namespace {

constexpr Index kMaxSpans = kMaxColumns / kSpan;

// Narrow rows are joined, several to a line, so that spans are full.
template <class M>
struct Matrix {
  Index start, stride, width, lines;
  Index last_width;  // Of the short line after the others, made of the rows left over.
  Index part;        // The lines of each stream.
  Index inner, channels;
  Streams streams;
  Index ahead, turn;  // From column `turn` on, looking ahead passes the end of one more line.

  INLINE Matrix(const Shape& shape, const Block& block)
      : inner(shape.inner), channels(block.channels.size), streams(block.streams) {
    const Index rows = block.rows.size, row_width = channels * inner;
    stride = shape.channels * inner;
    start = start_of(shape, block);
    Index joined = 1;
    while (row_width == stride && (joined * row_width % kSpan || joined * row_width < 256) &&
           2 * joined * row_width <= kCachedColumns && 8 * joined <= rows)
      joined *= 2;
    stride *= joined, width = joined * row_width;
    lines = rows / joined, last_width = rows % joined * row_width;
    // Streams that are a multiple of 4 KiB apart share L1 sets, and evict each other's lines.
    part = lines / streams.count;
    if (part >= 8 && part % 2 == 0) --part;
    const Index rest = streams.look_ahead % width;
    ahead = streams.look_ahead / width * stride + rest, turn = width - rest;
  }

  // After the streams, each line that they leave is a bundle of its own. The short one is last.
  INLINE Index bundles() const { return lines - (streams.count - 1) * part + 1; }
  INLINE Bundle bundle(Index index) const {
    if (index < part) return {start + index * stride, part * stride, streams.count, width};
    const Index line = index + (streams.count - 1) * part;
    return {start + line * stride, stride, 1, line < lines ? width : last_width};
  }

  // How far off in memory its stream will be a little later, past the columns of other blocks.
  INLINE Index ahead_of(Index column) const { return ahead + (column < turn ? 0 : stride - width); }

  template <class Visit>
  INLINE void for_each_column(Visit visit) const {
    for (unsigned column = 0; column < width;)
      for (Index channel = 0; channel < channels; ++channel)
        for (Index i = 0; i < inner; ++i, ++column)
          visit(column / kSpan, M::half_of(column % kSpan), M::lane_of(column % kSpan), channel);
  }
};

// Gives each lane the terms of its channel.
template <class M>
void spread(const Matrix<M> matrix, const Terms<float>* channel_terms, SpanTerms* terms) {
  terms[(matrix.width - 1) / kSpan] = SpanTerms{};
  matrix.for_each_column([&](Index span, int half, int lane, Index channel) {
    const Terms<float> from = channel_terms[channel];
    Terms<Floats>& to = terms[span][half];
    to.centre[lane] = from.centre, to.scale[lane] = from.scale, to.shift[lane] = from.shift;
    to.constant[lane] = from.constant, to.gain[lane] = from.gain;
  });
}

// Field by field, since GCC copies so large a struct through the stack.
INLINE SpanTerms in_registers(const SpanTerms& terms) {
  return both([&](int h) {
    const Terms<Floats>& from = terms[h];
    return Terms<Floats>{from.centre, from.scale, from.shift, from.constant, from.gain};
  });
}

INLINE Index span_at(Index column) { return unsigned(column) / kSpan; }

template <class M, class Op>
void reduce_columns(const Shape& shape, const Block& block, const Terms<float>* channel_terms,
                    Sums* sums, const Op op) {
  const Matrix<M> matrix(shape, block);
  const Index spans = ceil_div(matrix.width, kSpan);
  SpanTerms terms[kMaxSpans];
  if (Op::kReadsTerms) spread(matrix, channel_terms, terms);
  typename Op::Run runs[kMaxSpans];
  Pair<LaneSums> totals[kMaxSpans];
  for (Index span = 0; span < spans; ++span) totals[span] = {};

  const Index bundles_in_run = kRun / matrix.streams.count;
  for (Index begin = 0; begin < matrix.bundles(); begin += bundles_in_run) {
    const Index whole_line = matrix.start + lesser(begin, matrix.lines - 1) * matrix.stride;
    for_each_span(matrix.width, [&](Index first, auto span) {
      op.start(runs[span_at(first)], whole_line + first, span);
    });
    for (Index i = begin; i < lesser(begin + bundles_in_run, matrix.bundles()); ++i) {
      const Bundle bundle = matrix.bundle(i);
      for_each_span(bundle.width, [&](Index first, auto span) {
        const SpanTerms mine = Op::kReadsTerms ? in_registers(terms[span_at(first)]) : SpanTerms{};
        typename Op::Run part;  // Unlike those in the array, it stays in registers.
        part.branch_from(runs[span_at(first)]);
        bundle.for_each_line(
            first, [&](Index at) { op.add(part, mine, at, matrix.ahead_of(first), span); });
        runs[span_at(first)].merge(part, span);
      });
    }
    for (Index span = 0; span < spans; ++span)
      for_each_half([&](int h) { totals[span][h].add(runs[span].finish(h)); });
  }

  for (Index c = 0; c < matrix.channels; ++c) sums[c] = {0, 0};
  matrix.for_each_column([&](Index span, int half, int lane, Index channel) {
    sums[channel].add({totals[span][half].first[lane], totals[span][half].second[lane]});
  });
}

// Works from the end in chunks: what the reduction read last is still in the cache.
template <class M, class Whole, class Op>
void map_columns(const Shape& shape, const Block& block, const Terms<float>* channel_terms,
                 const Op op) {
  constexpr Index kChunkElements = 131072;
  const Matrix<M> matrix(shape, block);
  SpanTerms terms[kMaxSpans];
  spread(matrix, channel_terms, terms);
  const Index chunk = ceil_div(kChunkElements, matrix.streams.count * matrix.width);
  for (Index end = matrix.bundles(); end > 0; end -= chunk)
    for (Index i = greater(end - chunk, 0); i < end; ++i) {
      const Bundle bundle = matrix.bundle(i);
      for_each_span<Whole>(bundle.width, [&](Index first, auto span) {
        const SpanTerms mine = in_registers(terms[span_at(first)]);
        bundle.for_each_line(first, [&](Index at) { op(mine, at, matrix.ahead_of(first), span); });
      });
    }
}

}  // namespace
}  // namespace mmsyncnorm::cpu
