// The steps of channel.h over a range of statistics. In a wide layer with small planes they take
// longer than the passes.
#pragma once
#include "kernels.h"

namespace mmsyncnorm::cpu {
namespace {

INLINE bool is_dense_float32(const Vector& vector) {
  return vector.data && vector.stride == 1 && vector.dtype == Dtype::float32;
}

INLINE bool has_dense_parameters(Forward, const Call& call) {
  return is_dense_float32(call.weight) && is_dense_float32(call.bias);
}

INLINE bool has_dense_parameters(Backward, const Call& call) {
  return is_dense_float32(call.grad_weight) && is_dense_float32(call.grad_bias);
}

INLINE bool has_dense_vectors(Forward, const Call& call) {
  return has_dense_parameters(Forward{}, call) && is_dense_float32(call.running_mean) &&
         is_dense_float32(call.running_var);
}

INLINE bool has_dense_vectors(Backward, const Call& call) {
  return has_dense_parameters(Backward{}, call);
}

// Calls step(call, index in the range, statistic). Batch norm in training gets a loop of its own,
// and so do the norms of single samples. There the compiler knows how a step's branches go, and so
// can use vectors. Clang inlines the step only if told to flatten.
template <class Direction, class Step>
[[gnu::flatten]] INLINE void for_each_stat(Call call, Range stats, Step step) {
  call.stages = kMap;  // On a CPU the header is written first, so the totals are always in it.
  if (has_dense_vectors(Direction{}, call) && call.shape.groups == 1 && call.batch_statistics &&
      call.momentum >= 0 && call.coefficients && !call.repeats && !call.from_output && call.sums &&
      total_weight(call) != 0) {
#pragma GCC ivdep
    for (Index i = 0; i < stats.size; ++i) step(call, i, stats.first + i);
  } else if (call.shape.groups != 1 && call.sums && !call.from_output && !call.rank_weighted) {
#pragma GCC ivdep
    for (Index i = 0; i < stats.size; ++i) step(call, i, stats.first + i);
  } else {
    for (Index i = 0; i < stats.size; ++i) step(call, i, stats.first + i);
  }
}

// Rounding to bfloat16 needs a NaN to have no low bits.
INLINE Terms<float> with_plain_nans(const Terms<float>& terms) {
  const auto plain = [](float value) { return value == value ? value : float_of(0x7fc00000); };
  return {plain(terms.centre), plain(terms.scale), plain(terms.shift), plain(terms.constant),
          plain(terms.gain)};
}

// GCC makes slower loops of these four if it may inline them.
template <class Direction>
[[gnu::noinline, gnu::flatten]] void find_reduce_terms(const Call& call, Range stats,
                                                       BlockTerms& terms) {
  for_each_stat<Direction>(call, stats, [&](const Call& call, Index i, Index stat) {
    terms.set(i, Direction::reduce_terms(call, stat));
  });
}

template <class Direction>
[[gnu::noinline, gnu::flatten]] void store_all(const Call& call, Range stats, const Sums* sums) {
  for_each_stat<Direction>(call, stats, [&](const Call& call, Index i, Index stat) {
    Direction::store(call, stat, Direction::shareable(call, stat, sums[i]));
  });
}

template <class Direction, bool kIsOwner>
[[gnu::noinline, gnu::flatten]] void find_map_terms(const Call& call, Range stats,
                                                    BlockTerms& terms) {
  for_each_stat<Direction>(call, stats, [&](const Call& call, Index i, Index stat) {
    terms.set(i,
              with_plain_nans(Direction::map_terms(call, stat, given_sums(call, stat), kIsOwner)));
  });
}

// `pooled` has the sums of each group of channels. The range lies within one sample.
template <class Direction>
[[gnu::noinline, gnu::flatten]] void find_pooled_terms(const Call call, Range stats,
                                                       const Sums* pooled, bool is_owner,
                                                       BlockTerms& terms) {
  const Index first_channel = channel_of(call, stats.first), size = call.pooled_channels;
  const auto find = [&](bool owner) {
    pooled += stats.first / size;
    for (Index begin = -(stats.first % size); begin < stats.size; begin += size) {
      const auto common = Direction::common(call, *pooled++);
      const Index end = lesser(begin + size, stats.size);
#pragma GCC ivdep
      for (Index i = greater(begin, 0); i < end; ++i)
        terms.set(i, with_plain_nans(Direction::terms_from(call, stats.first + i, first_channel + i,
                                                           common, owner)));
    }
  };
  if (has_dense_parameters(Direction{}, call) && is_owner && call.coefficients && !call.from_output)
    return find(true);
  find(is_owner);
}

// The range holds whole groups.
template <class Direction>
void pool_all(const Call& call, Range stats, Sums* pooled) {
  pooled += stats.first / call.pooled_channels;
  for (Index i = 0; i < stats.size; i += call.pooled_channels)
    *pooled++ = pooled_sums<Direction>(call, stats.first + i);
}

// Backward::add_groups for every channel, in the order of memory.
void add_all_groups(const Call& call) {
  const Index channels = call.shape.channels;
  for (Index first = 0; first < channels; first += kCachedColumns) {
    const Index size = lesser(kCachedColumns, channels - first);
    Sums totals[kCachedColumns];
    for (Index i = 0; i < size; ++i) totals[i] = {0, 0};
    for (Index group = 0; group < call.shape.groups; ++group)
      for (Index i = 0; i < size; ++i) totals[i].add(load_sums(call, group * channels + first + i));
    for (Index i = 0; i < size; ++i)
      Backward::store_parameter_gradients(call, first + i, totals[i]);
  }
}

[[gnu::noinline, gnu::flatten]] void update_all_running(const Call& call) {
  for_each_stat<Forward>(
      call, {0, call.shape.channels}, [](const Call& call, Index channel, Index) {
        Forward::update_running(call, channel, [&](Index stat) { return load_sums(call, stat); });
      });
}

}  // namespace
}  // namespace mmsyncnorm::cpu
