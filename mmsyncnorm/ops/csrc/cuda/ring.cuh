// Streams a thread's packs through its own slots of shared memory, so it needs no barrier.
// A reduction ascends and leaves its last packs there. The map descends, and so starts with those,
// and goes on with what is freshest in the L2 cache.
#pragma once
#include "walk.cuh"

namespace mmsyncnorm::cuda {

template <bool kBackward>
INLINE constexpr Staging staging() {
  return {variant(), kBackward, kHasAsyncCopies};
}

struct Sources {
  const void* staged[2];  // The input, and in backward the gradient.
  const void* extra;      // Null, or a tensor that only this pass reads. It is only prefetched.
};

template <bool kBackward, bool kDescending>
class Ring {
  static constexpr int kTensors = staging<kBackward>().tensors();
  static constexpr int kBatch = staging<kBackward>().batch();
  static constexpr int kAhead = staging<kBackward>().batches_ahead();

  using Batch = Pack[kBatch][kTensors];

  // Batches count in the order of their visit.
  struct Position {
    Cursor cursor;
    int batch, slot;
  };

  const Shape& shape_;
  const Grid& grid_;
  Sources sources_;
  int packs_, batches_, held_;
  Position requested_, visited_;

  static INLINE Pack& staged(const Position& at, int u, int tensor) {
    Pack* ring = reinterpret_cast<Pack*>(shared_memory() + staging<kBackward>().scratch_bytes());
    return (ring + at.slot * kBatch * kTensors * kThreads +
            threadIdx.x)[(u * kTensors + tensor) * kThreads];
  }

  // Calls visit(u, place) for the packs of a batch that exist.
  template <class Visit>
  INLINE void for_each_in_batch(Position& at, Visit visit) const {
    const int size = packs_ - (kDescending ? batches_ - 1 - at.batch : at.batch) * kBatch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, at.cursor.template advance<kDescending>(grid_.stride)) {
      const int u = kDescending ? kBatch - 1 - i : i;
      const Place place = at.cursor.place(shape_);
      if (u < size && !place.is_empty()) visit(u, place);
    }
  }

  INLINE void next_slot(Position& at) const {
    ++at.batch;
    if (kDescending)
      at.slot = (at.slot == 0 ? grid_.slots : at.slot) - 1;
    else
      at.slot = at.slot + 1 == grid_.slots ? 0 : at.slot + 1;
  }

  INLINE void request_batch() {
    if (requested_.batch < batches_ && (held_ < batches_ || sources_.extra)) {
      if (sources_.extra) {
        Position at = requested_;
        for_each_in_batch(at, [&](int, const Place& place) { prefetch(place.in(sources_.extra)); });
      }
      if (requested_.batch < held_)
        for_each_in_batch(requested_, [](int, const Place&) {});
      else
        load_batch();
      next_slot(requested_);
    }
    end_group_of_copies();
  }

  INLINE void load_batch() {
    Batch loaded = {};
    for_each_in_batch(requested_, [&](int u, const Place& place) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const Pack* from = place.in(sources_.staged[tensor]);
        if constexpr (kAhead == 0)
          loaded[u][tensor] = *from;
        else
          start_copy<sizeof(Pack)>(&staged(requested_, u, tensor), from);
      }
    });
    if constexpr (kAhead == 0)
      for_each_staged(
          [&](int u, int tensor) { staged(requested_, u, tensor) = loaded[u][tensor]; });
  }

  template <class Visit>
  static INLINE void for_each_staged(Visit visit) {
#pragma unroll
    for (int i = 0; i < kBatch * kTensors; ++i) visit(i / kTensors, i % kTensors);
  }

 public:
  // Starts loading at once. With `is_filled`, this block has just reduced the same packs.
  INLINE Ring(const Shape& shape, const Grid& grid, const Tile& tile, unsigned split,
              Sources sources, bool is_filled = false)
      : shape_(shape), grid_(grid), sources_(sources) {
    const Walk walk(shape, grid, tile, split);
    packs_ = walk.packs, batches_ = (packs_ + kBatch - 1) / kBatch;
    held_ = is_filled ? grid.slots : 0;
    const int first = kDescending && packs_ ? batches_ * kBatch - 1 : 0;
    requested_ = visited_ = {walk.cursor_at(first), 0, first / kBatch % grid.slots};
#pragma unroll 1
    for (int batch = 0; batch < kAhead; ++batch) request_batch();
  }

  // Calls visit(place, x) for each pack or, in backward, visit(place, x, dy, dy's place in the
  // ring). After each batch it calls after_batch(packs so far).
  template <class Visit, class AfterBatch>
  INLINE void for_each(Visit visit, AfterBatch after_batch) {
#pragma unroll 1
    while (visited_.batch < batches_) {
      request_batch();
      wait_for_copies<kAhead>();
      Batch packs;
      for_each_staged([&](int u, int tensor) { packs[u][tensor] = staged(visited_, u, tensor); });
      for_each_in_batch(visited_, [&](int u, const Place& place) {
        if constexpr (kBackward)
          visit(place, packs[u][0], packs[u][1], staged(visited_, u, 1));
        else
          visit(place, packs[u][0]);
      });
      next_slot(visited_);
      after_batch(visited_.batch * kBatch);
    }
  }

  template <class Visit>
  INLINE void for_each(Visit visit) {
    for_each(visit, [](int) {});
  }
};

}  // namespace mmsyncnorm::cuda
