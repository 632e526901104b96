// Walks a block as a matrix, whose lanes run across channels.
#pragma once
#include "walk.h"

namespace mmsyncnorm::cpu {
namespace {

constexpr Index kMaxSpans = kMaxColumns / kSpan;
constexpr Index kCachedBytes = 4 << 20;

// Narrow rows are joined, several to a line, so that spans are full.
template <class M>
struct Matrix {
  Index start, stride, width, lines;
  Index last_width;  // Of the short line after the others, made of the rows left over.
  Index streams;
  Index part;  // The lines of each stream.
  Index inner, channels;
  Index ahead, turn;  // From column `turn` on, looking ahead passes the end of one more line.

  INLINE Matrix(const Shape& shape, const Block& block)
      : inner(shape.inner), channels(block.channels.size) {
    const Index rows = block.rows.size, row_width = channels * inner;
    stride = shape.channels * inner;
    start = start_of(shape, block);
    Index joined = 1;
    while (row_width == stride && (joined * row_width % kSpan || joined * row_width < 256) &&
           2 * joined * row_width <= kCachedColumns && 8 * joined <= rows)
      joined *= 2;
    stride *= joined, width = joined * row_width;
    lines = rows / joined, last_width = rows % joined * row_width;
    // Streams share the loads of a column's terms. That pays until memory is the limit.
    streams = shape.elements() * M::kElementBytes <= kCachedBytes ? 4 : 1;
    // Streams that are a multiple of 4 KiB apart share L1 sets, and evict each other's lines.
    part = lines / streams;
    if (part >= 8 && part % 2 == 0) --part;
    const Index distance = kLookAhead<M> / streams, rest = distance % width;
    ahead = distance / width * stride + rest, turn = width - rest;
  }

  // After the streams, each line that they leave is a bundle of its own. The short one is last.
  INLINE Index bundles() const { return lines - (streams - 1) * part + 1; }
  INLINE Bundle bundle(Index index) const {
    if (index < part) return {start + index * stride, part * stride, streams, width};
    const Index line = index + (streams - 1) * part;
    return {start + line * stride, stride, 1, line < lines ? width : last_width};
  }

  // How far off in memory its stream will be a little later, past the columns of other blocks.
  INLINE Index ahead_of(Index column) const { return ahead + (column < turn ? 0 : stride - width); }
};

// Gives each lane one field of its channel's terms.
template <class M>
void spread(const Matrix<M>& matrix, const float* of_channels, Floats Terms<Floats>::* field,
            SpanTerms* terms) {
  using Buffer = Memory<Dtype::float32>;
  const Index inner = matrix.inner, channels = matrix.channels, width = matrix.width;
  float of_columns[kMaxColumns + kSpan];
  if (inner == 1) {
    __builtin_memcpy(of_columns, of_channels, channels * sizeof(float));
  } else {  // From the end, since a channel's last vector may run on into the next channel.
    for (Index i = (inner - 1) / kLanes * kLanes; i >= 0; i -= kLanes)
      for (Index c = 0; c < channels; ++c) {
        const Floats copies = broadcast(of_channels[c]);
        __builtin_memcpy(of_columns + c * inner + i, &copies, sizeof copies);
      }
  }
  for (Index filled = channels * inner; filled < width; filled *= 2)
    __builtin_memcpy(of_columns + filled, of_columns, filled * sizeof(float));
  __builtin_memset(of_columns + width, 0, kSpan * sizeof(float));
  for (Index first = 0; first < width; first += kSpan, ++terms) {
    const Pair<Floats> lanes = M::into_lanes(Buffer::load(of_columns, first, WholeSpan{}));
    for_each_half([&](int h) { (*terms)[h].*field = lanes[h]; });
  }
}

template <class M>
void spread(const Matrix<M> matrix, const BlockTerms& from, SpanTerms* terms) {
  spread(matrix, from.centre, &Terms<Floats>::centre, terms);
  spread(matrix, from.scale, &Terms<Floats>::scale, terms);
  spread(matrix, from.shift, &Terms<Floats>::shift, terms);
  spread(matrix, from.constant, &Terms<Floats>::constant, terms);
  spread(matrix, from.gain, &Terms<Floats>::gain, terms);
}

// Not inlined, since GCC would vectorise across spans, which is far slower for bfloat16.
template <class M>
[[gnu::noinline]] void out_of_lanes(const Pair<LaneSums>& totals, Sums* __restrict sums) {
  for_each_half([&](int h) {
    for (int lane = 0; lane < kLanes; ++lane)
      sums[M::element_of(h, lane)] = {totals[h].first[lane], totals[h].second[lane]};
  });
}

// Adds up the lanes of each channel.
template <class M>
void gather(const Matrix<M> matrix, const Pair<LaneSums>* totals, Sums* sums) {
  const Index inner = matrix.inner, channels = matrix.channels;
  Sums of_columns[kMaxColumns];
  for (Index first = 0; first < matrix.width; first += kSpan)
    out_of_lanes<M>(*totals++, of_columns + first);
  for (Index c = 0; c < channels; ++c) sums[c] = {0, 0};
  for (Index row = 0; row < matrix.width; row += channels * inner)
    for (Index i = row; i < row + inner; ++i)
      for (Index c = 0; c < channels; ++c) sums[c].add(of_columns[i + c * inner]);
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
void reduce_columns(const Shape& shape, const Block& block, const BlockTerms& channel_terms,
                    Sums* sums, const Op op) {
  const Matrix<M> matrix(shape, block);
  const Index spans = ceil_div(matrix.width, kSpan);
  SpanTerms terms[kMaxSpans];
  if (Op::kReadsTerms) spread(matrix, channel_terms, terms);
  typename Op::Run runs[kMaxSpans];
  Pair<LaneSums> totals[kMaxSpans];
  for (Index span = 0; span < spans; ++span) totals[span] = {};

  const Index bundles_in_run = kRun / matrix.streams;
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

  gather(matrix, totals, sums);
}

// Works from the end in chunks: what the reduction read last is still in the cache.
template <class M, class Op>
void map_columns(const Shape& shape, const Block& block, const BlockTerms& channel_terms,
                 const Op op) {
  constexpr Index kChunkElements = 131072;
  const Matrix<M> matrix(shape, block);
  SpanTerms terms[kMaxSpans];
  spread(matrix, channel_terms, terms);
  const Index chunk = ceil_div(kChunkElements, matrix.streams * matrix.width);
  for (Index end = matrix.bundles(); end > 0; end -= chunk)
    for (Index i = greater(end - chunk, 0); i < end; ++i) {
      const Bundle bundle = matrix.bundle(i);
      for_each_span(bundle.width, [&](Index first, auto span) {
        const SpanTerms mine = in_registers(terms[span_at(first)]);
        bundle.for_each_line(first, [&](Index at) { op(mine, at, matrix.ahead_of(first), span); });
      });
    }
}

}  // namespace
}  // namespace mmsyncnorm::cpu
