// Walks a block one channel at a time, so that all lanes share that channel's terms.
#pragma once
#include "walk.h"

namespace mmsyncnorm::cpu {
namespace {

INLINE SpanTerms broadcast(const Terms<float>& given) {
  const Terms<float> terms = with_plain_nans(given);
  return both([&](int) {
    return Terms<Floats>{broadcast(terms.centre), broadcast(terms.scale), broadcast(terms.shift),
                         broadcast(terms.constant), broadcast(terms.gain)};
  });
}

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
void reduce_planes(const Shape& shape, const Block& block, const Terms<float>* terms, Sums* sums,
                   const Op op) {
  const Planes planes(shape, block);
  const Index run_width = kRun / planes.lines * kSpan;
  for (Index c = 0, channels = block.channels.size; c < channels; ++c) {
    const SpanTerms mine = broadcast(terms[c]);
    LaneSums total{};
    for (Index i = 0; i < planes.bundles; ++i) {
      const Bundle bundle = planes.bundle(c, i);
      for (Index begin = 0; begin < bundle.width; begin += run_width) {
        const Index width = lesser(run_width, bundle.width - begin);
        typename Op::Run run;
        if (width >= kSpan)
          op.start(run, bundle.start + begin, WholeSpan{});
        else
          op.start(run, bundle.start + begin, PartOfSpan{width});
        for_each_span(width, [&](Index first, auto span) {
          bundle.for_each_line(begin + first,
                               [&](Index at) { op.add(run, mine, at, kLookAhead, span); });
        });
        total.add(run.finish(0)), total.add(run.finish(1));
      }
    }
    sums[c] = {total.first.sum(), total.second.sum()};
  }
}

template <class Op>
void map_planes(const Shape& shape, const Block& block, const Terms<float>* terms, const Op op) {
  const Planes planes(shape, block);
  for (Index c = 0, channels = block.channels.size; c < channels; ++c) {
    const SpanTerms mine = broadcast(terms[c]);
    for (Index i = 0; i < planes.bundles; ++i) {
      const Bundle bundle = planes.bundle(c, i);
      for_each_span(bundle.width, [&](Index first, auto span) {
        bundle.for_each_line(first, [&](Index at) { op(mine, at, kLookAhead, span); });
      });
    }
  }
}

}  // namespace
}  // namespace mmsyncnorm::cpu
