// Walks a block one plane at a time, so that all lanes share one channel's terms.
#pragma once
#include "walk.h"

namespace mmsyncnorm::cpu {
namespace {

INLINE SpanTerms broadcast(const Terms<float>& terms) {
  return both([&](int) {
    return Terms<Floats>{broadcast(terms.centre), broadcast(terms.scale), broadcast(terms.shift),
                         broadcast(terms.constant), broadcast(terms.gain)};
  });
}

constexpr Index kStreams = 2;  // Of a reduction.

// How a reduction reads each channel.
class Planes {
  static constexpr Index kLeastPiece = 1024;  // Shorter streams would share a page.
  Index start_, stride_, inner_, rows_, width_;
  Index piece_;  // A lone plane is cut in pieces of this length, one for each stream.

 public:
  Index lines;    // The most in a bundle. Short planes come in as many as fill a run.
  Index bundles;  // Of each channel. A cut plane has two: its pieces, and what they leave.

  INLINE Planes(const Shape& shape, const Block& block)
      : start_(start_of(shape, block)),
        stride_(shape.channels * shape.inner),
        inner_(shape.inner),
        rows_(block.rows.size),
        width_(block.positions.size) {
    const bool is_cut = rows_ == 1 && width_ >= kStreams * kLeastPiece;
    piece_ = is_cut ? width_ / (kStreams * kSpan) * kSpan : 0;
    const Index fill_a_run = kRun / greater(ceil_div(width_, kSpan), 1);
    lines = is_cut ? kStreams : lesser(greater(kStreams, fill_a_run), greater(rows_, 1));
    bundles = is_cut ? 2 : ceil_div(rows_, lines);
  }

  INLINE Bundle bundle(Index channel, Index index) const {
    const Index start = start_ + channel * inner_, row = index * lines, cut = kStreams * piece_;
    if (!piece_) return {start + row * stride_, stride_, lesser(lines, rows_ - row), width_};
    if (index == 0) return {start, piece_, kStreams, piece_};
    return {start + cut, stride_, 1, width_ - cut};
  }
};

template <class Op>
INLINE void start_run(const Op& op, typename Op::Run& run, Index at, Index width) {
  if (width >= kSpan) return op.start(run, at, WholeSpan{});
  op.start(run, at, PartOfSpan{width});
}

// A lone plane that fits in one run would take less time than setting up the loops below.
template <class M, class Op>
void reduce_short_planes(const Shape& shape, const Block& block, const BlockTerms& terms,
                         Sums* sums, const Op op) {
  const Index inner = shape.inner, width = block.positions.size, channels = block.channels.size;
  for (Index c = 0, plane = start_of(shape, block); c < channels; ++c, plane += inner) {
    const SpanTerms mine = broadcast(terms.at(c));
    typename Op::Run run;
    start_run(op, run, plane, width);
    for_each_span(width, [&](Index first, auto span) {
      op.add(run, mine, plane + first, kLookAhead<M>, span);
    });
    sums[c] = run.finish_both().total();
  }
}

template <class M, class Op>
void reduce_planes(const Shape& shape, const Block& block, const BlockTerms& terms, Sums* sums,
                   const Op op) {
  if (block.rows.size == 1 && ceil_div(block.positions.size, kRun * kSpan) == 1)
    return reduce_short_planes<M>(shape, block, terms, sums, op);
  const Planes planes(shape, block);
  const Index run_width = kRun / planes.lines * kSpan, ahead = kLookAhead<M> / kStreams;
  for (Index c = 0, channels = block.channels.size; c < channels; ++c) {
    const SpanTerms mine = broadcast(terms.at(c));
    LaneSums lanes{};
    for (Index i = 0; i < planes.bundles; ++i) {
      const Bundle bundle = planes.bundle(c, i);
      for (Index begin = 0; begin < bundle.width; begin += run_width) {
        const Index width = lesser(run_width, bundle.width - begin);
        typename Op::Run run;
        start_run(op, run, bundle.start + begin, width);
        for_each_span(width, [&](Index first, auto span) {
          bundle.for_each_line(begin + first,
                               [&](Index at) { op.add(run, mine, at, ahead, span); });
        });
        lanes.add(run.finish_both());
      }
    }
    sums[c] = lanes.total();
  }
}

// Where the walk of map_planes will be a little later: past the end of a row it is in the next,
// and past the last row in the next block.
class RowsAhead {
  Index stride_, rows_, length_, whole_rows_, rest_;

  INLINE Index start_of_row(Index row) const {
    return row < rows_ ? row * stride_ : (row - rows_) * stride_ + length_;
  }

 public:
  struct InRow {
    Index turn, before, after;
    INLINE Index of(Index at) const { return at < turn ? before : after; }
  };

  INLINE RowsAhead(const Shape& shape, const Block& block, Index distance)
      : stride_(shape.channels * shape.inner),
        rows_(block.rows.size),
        length_(greater((block.channels.size - 1) * shape.inner + block.positions.size, 1)),
        whole_rows_(lesser(distance / length_, rows_ - 1)),
        rest_(lesser(distance - whole_rows_ * length_, length_)) {}

  INLINE InRow in_row(Index row, Index start) const {
    const Index turn = length_ - rest_, here = start_of_row(row);
    return {start + turn, start_of_row(row + whole_rows_) + rest_ - here,
            start_of_row(row + whole_rows_ + 1) - turn - here};
  }
};

// One stream, in the order of memory. Rows side by side are mostly a multiple of 4 KiB apart, and
// with an output they need more ways than an L1 set has.
template <class M, class Op>
void map_planes(const Shape& shape, const Block& block, const BlockTerms& terms, const Op op) {
  const Index inner = shape.inner, stride = shape.channels * inner;
  const Index rows = block.rows.size, channels = block.channels.size, width = block.positions.size;
  const RowsAhead rows_ahead(shape, block, kLookAhead<M>);
  for (Index row = 0, start = start_of(shape, block); row < rows; ++row, start += stride) {
    const RowsAhead::InRow ahead = rows_ahead.in_row(row, start);
    for (Index c = 0, plane = start; c < channels; ++c, plane += inner) {
      const SpanTerms mine = broadcast(terms.at(c));
      cover_with_spans(width, op.works_in_place(), [&](Index first, auto span) {
        op(mine, plane + first, ahead.of(plane + first), span);
      });
    }
  }
}

}  // namespace
}  // namespace mmsyncnorm::cpu
