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
  Index lines;  // The most in a bundle. Short planes come in as many as fill a run.

  INLINE Planes(const Shape& shape, const Block& block)
      : stride_(shape.channels * shape.inner),
        inner_(shape.inner),
        rows_(block.rows.size),
        width_(block.positions.size) {
    start_ = (block.group * shape.rows + block.rows.first) * stride_ +
             block.channels.first * inner_ + block.positions.first;
    const bool is_cut = rows_ == 1 && width_ >= kStreams * kLeastPiece;
    piece_ = is_cut ? width_ / (kStreams * kSpan) * kSpan : 0;
    const Index fill_a_run = kRun / greater(ceil_div(width_, kSpan), 1);
    lines = is_cut ? kStreams : lesser(greater(kStreams, fill_a_run), greater(rows_, 1));
  }

  template <class Visit>
  INLINE void for_each_bundle(Index channel, Visit visit) const {
    const Index start = start_ + channel * inner_, cut = kStreams * piece_;
    // A cut plane's pieces come as a step before row 0, so that `visit` is inlined only once.
    for (Index row = piece_ ? -lines : 0; row < rows_; row += lines)
      visit(row < 0 ? Bundle{start, piece_, kStreams, piece_}
                    : Bundle{start + row * stride_ + cut, stride_, lesser(lines, rows_ - row),
                             width_ - cut});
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
    planes.for_each_bundle(c, [&](const Bundle bundle) {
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
    });
    sums[c] = {total.first.sum(), total.second.sum()};
  }
}

template <class Op>
void map_planes(const Shape& shape, const Block& block, const Terms<float>* terms, const Op op) {
  const Planes planes(shape, block);
  for (Index c = 0, channels = block.channels.size; c < channels; ++c) {
    const SpanTerms mine = broadcast(terms[c]);
    planes.for_each_bundle(c, [&](const Bundle bundle) {
      for_each_span(bundle.width, [&](Index first, auto span) {
        bundle.for_each_line(first, [&](Index at) { op(mine, at, kLookAhead, span); });
      });
    });
  }
}

}  // namespace
}  // namespace mmsyncnorm::cpu
