// The ways to walk a block: by planes or by columns, reducing or mapping.
#pragma once
#include "simd.h"

namespace mmsyncnorm::cpu {
namespace {

// A lane sums at most this many values in float32 before they move to float64.
constexpr Index kRun = 16;
// How far ahead, in elements, a contiguous walk asks for memory.
constexpr Index kLookAhead = 1024;

// `count` vectors, `stride` elements apart. Memory `ahead` elements on is needed soon.
struct Run {
  Index at, stride, count, ahead;
};

struct LaneSums {
  Doubles first, second;
  INLINE void add(const LaneSums& other) {
    first = first + other.first, second = second + other.second;
  }
};

INLINE Terms<Floats> broadcast(const Terms<float>& terms) {
  return {broadcast(terms.centre), broadcast(terms.scale), broadcast(terms.shift),
          broadcast(terms.constant), broadcast(terms.gain)};
}

// Calls visit(at, length, ahead) for each contiguous stretch of one channel.
template <class Visit>
INLINE void for_each_stretch(const Shape& shape, const Block& block, Index channel, Visit visit) {
  const Index row_stride = shape.channels * shape.inner;
  const Index row = block.begin ? block.begin / shape.inner : 0;
  const Index ahead = shape.inner < 2 * kLookAhead && shape.rows > 2 ? row_stride : kLookAhead;
  Index plane = (block.group * shape.rows + row) * row_stride + channel * shape.inner;
  Index skipped = block.begin - row * shape.inner;
  for (Index left = block.end - block.begin; left > 0; plane += row_stride, skipped = 0) {
    const Index length = lesser(left, shape.inner - skipped);
    visit(plane + skipped, length, ahead);
    left -= length;
  }
}

template <class Op>
void reduce_planes(const Shape shape, const Block block, const Terms<float>* terms, Sums* sums,
                   const Op op) {
  for (Index c = 0; c < block.channels; ++c) {
    const Terms<Floats> mine = broadcast(terms[c]);
    LaneSums total{};
    for_each_stretch(
        shape, block, block.first_channel + c, [&](Index at, Index length, Index ahead) {
          for (; length >= kRun * kLanes; at += kRun * kLanes, length -= kRun * kLanes)
            total.add(op(mine, Run{at, kLanes, kRun, ahead}, AllLanes{}));
          const Index vectors = length / kLanes, rest = length % kLanes;
          if (vectors) total.add(op(mine, Run{at, kLanes, vectors, ahead}, AllLanes{}));
          if (rest) total.add(op(mine, Run{at + length - rest, 0, 1, ahead}, FirstLanes{rest}));
        });
    sums[c] = {total.first.sum(), total.second.sum()};
  }
}

template <class Op>
void map_planes(const Shape shape, const Block block, const Terms<float>* terms, const Op op) {
  for (Index c = 0; c < block.channels; ++c) {
    const Terms<Floats> mine = broadcast(terms[c]);
    for_each_stretch(shape, block, block.first_channel + c,
                     [&](Index at, Index length, Index ahead) {
                       for (; length >= kLanes; at += kLanes, length -= kLanes)
                         op(mine, at, ahead, AllLanes{});
                       if (length) op(mine, at, ahead, FirstLanes{length});
                     });
  }
}

// A block as a matrix. Narrow rows are joined, several to a line, so that vectors are full.
struct Matrix {
  Index start, stride, width, lines;
  Index last_width;  // Of the short line after the others, made of the rows left over.
  Index inner, channels;
  Terms<Floats> terms[kMaxColumns / kLanes];

  Matrix(const Shape& shape, const Block& block, const Terms<float>* channel_terms)
      : inner(shape.inner), channels(block.channels) {
    const Index rows = block.end - block.begin, row_width = channels * inner;
    stride = shape.channels * inner;
    start = (block.group * shape.rows + block.begin) * stride + block.first_channel * inner;
    Index joined = 1;
    while (row_width == stride && (joined * row_width % kLanes || joined * row_width < 64) &&
           2 * joined * row_width <= kMaxColumns && 8 * joined <= rows)
      joined *= 2;
    stride *= joined, width = joined * row_width;
    lines = rows / joined, last_width = rows % joined * row_width;

    terms[(width - 1) / kLanes] = Terms<Floats>{};
    for_each_column([&](Index vector, int lane, Index channel) {
      const Terms<float>& from = channel_terms[channel];
      Terms<Floats>& to = terms[vector];
      to.centre[lane] = from.centre, to.scale[lane] = from.scale, to.shift[lane] = from.shift;
      to.constant[lane] = from.constant, to.gain[lane] = from.gain;
    });
  }

  template <class Visit>
  INLINE void for_each_column(Visit visit) const {
    for (unsigned column = 0; column < width;)
      for (Index channel = 0; channel < channels; ++channel)
        for (Index i = 0; i < inner; ++i, ++column)
          visit(column / kLanes, column % kLanes, channel);
  }
};

template <class Visit>
INLINE void for_each_vector(Index width, Visit visit) {
  const Index vectors = width / kLanes;
  for (Index vector = 0; vector < vectors; ++vector) visit(vector, AllLanes{});
  if (width % kLanes) visit(vectors, FirstLanes{width % kLanes});
}

template <class Op>
void reduce_columns(const Shape& shape, const Block& block, const Terms<float>* terms, Sums* sums,
                    const Op op) {
  const Matrix matrix(shape, block, terms);
  const Index stride = matrix.stride;
  LaneSums totals[kMaxColumns / kLanes];
  for (Index vector = 0; vector * kLanes < matrix.width; ++vector) totals[vector] = LaneSums{};
  for (Index line = 0; line <= matrix.lines;) {
    const bool last = line == matrix.lines;
    const Index count = last ? 1 : lesser(kRun, matrix.lines - line);
    const Index at = matrix.start + line * stride;
    for_each_vector(last ? matrix.last_width : matrix.width, [&](Index vector, auto lanes) {
      const Run run{at + vector * kLanes, stride, count, kRun * stride};
      totals[vector].add(op(matrix.terms[vector], run, lanes));
    });
    line += count;
  }
  for (Index c = 0; c < block.channels; ++c) sums[c] = {0, 0};
  matrix.for_each_column([&](Index vector, int lane, Index channel) {
    sums[channel].add({totals[vector].first[lane], totals[vector].second[lane]});
  });
}

// Works from the end in chunks: what the reduction read last is still in the cache.
template <class Op>
void map_columns(const Shape& shape, const Block& block, const Terms<float>* terms, const Op op) {
  const Matrix matrix(shape, block, terms);
  const Index stride = matrix.stride, chunk = ceil_div(32 * kLookAhead, matrix.width);
  const Index ahead = ceil_div(kLookAhead, matrix.width) * stride;
  for (Index end = matrix.lines + 1; end > 0; end -= chunk)
    for (Index line = greater(end - chunk, 0); line < end; ++line) {
      const Index at = matrix.start + line * stride;
      const Index width = line < matrix.lines ? matrix.width : matrix.last_width;
      for_each_vector(width, [&](Index vector, auto lanes) {
        op(matrix.terms[vector], at + vector * kLanes, ahead, lanes);
      });
    }
}

template <class Op>
void reduce(const Shape& shape, const Block& block, const Terms<float>* terms, Sums* sums, Op op) {
  if (block.by_columns) return reduce_columns(shape, block, terms, sums, op);
  reduce_planes(shape, block, terms, sums, op);
}

template <class Op>
void map(const Shape& shape, const Block& block, const Terms<float>* terms, Op op) {
  if (block.by_columns) return map_columns(shape, block, terms, op);
  map_planes(shape, block, terms, op);
}

}  // namespace
}  // namespace mmsyncnorm::cpu
