// The four passes over one thread's packs.
#pragma once
#include "reduce.cuh"

namespace mmsyncnorm::cuda {

// A variant has the code of one activation, and of only the ways back that this one allows.
using Rule = FromInput<ActivationAt<VARIANT_ACTIVATION>>;

INLINE bool inverts(const Call& call) {
  return (VARIANT_ACTIVATION == kIdentity || VARIANT_ACTIVATION == kLeakyRelu) && call.from_output;
}
INLINE bool gates_by_output(const Call& call) {
  return ActivationAt<VARIANT_ACTIVATION>::kGatesByOutput && call.output;
}

struct ForwardPasses {
  using Maths = Forward;
  static constexpr bool kBackward = false;

  static INLINE Sources reduce_sources(const Call& call) { return {{call.input}, nullptr}; }
  static INLINE Sources map_sources(const Call& call) { return {{call.input}, call.residual}; }

  static INLINE Sums reduce(const Call& call, const Grid& grid, const Tile& tile,
                            Ring<false, false>& ring) {
    if (tile.has_stat && call.stages & kMap) prefetch_state(call, channel_of(call, tile.stat));
    Moments mine[kLanes] = {};
    float sums[kLanes] = {}, squares[kLanes] = {};
    int count = 0;
    const auto settle = [&] {
      if (count == 0) return;
      for_each_lane([&](int lane) {
        mine[lane].sum += sums[lane], mine[lane].squares += squares[lane];
        mine[lane].count = float(count);
        mine[lane].recentre();
        sums[lane] = squares[lane] = 0;
      });
    };
    const auto take_pivots = [&](const Place& place, const Pack& x) {
      for_each_element([&](int element, int lane) {
        if (place.has(element)) mine[lane].pivot = x[element];
      });
    };
    if (!kRagged && !ring.is_empty()) take_pivots({}, ring.peek());
    ring.for_each(
        [&](const Place& place, const Pack& x) {
          if (kRagged && count == 0) take_pivots(place, x);
          float sum[kLanes] = {}, square[kLanes] = {};
          for_each_element([&](int element, int lane) {
            const float centred = place.has(element) ? x[element] - mine[lane].pivot : 0.f;
            (kInterleaved ? sums : sum)[lane] += centred;
            (kInterleaved ? squares : square)[lane] += centred * centred;
          });
          if (!kInterleaved) sums[0] += sum[0], squares[0] += square[0];
          count += place.size();
        },
        // Packs with many values of one statistic also move the pivot whenever the count doubles.
        [&](int packs) {
          if (packs % kRun == 0 || (!kInterleaved && (packs & (packs - 1)) == 0)) settle();
        });
    settle();
    return add_over_block(grid, tile, mine);
  }

  static INLINE void map(const Call& call, const Terms<float> (&terms)[kLanes],
                         Ring<false, true>& ring) {
    const Rule rule{call.activation_param};
    const auto write = [&](const Place& place, const Pack& x, auto add_residual) {
      place.store(call.result, Pack::of([&](int element, int lane) {
                    const float z = rule.before_activation(terms[lane], x[element]);
                    return rule.activated(add_residual(z, element));
                  }));
    };
    if (call.residual)
      ring.for_each([&](const Place& place, const Pack& x) {
        const Pack residual = *place.in(call.residual);
        write(place, x, [&](float z, int element) { return z + residual[element]; });
      });
    else
      ring.for_each([&](const Place& place, const Pack& x) {
        write(place, x, [](float z, int) { return z; });
      });
  }

  // Once for each statistic, with a map.
  static INLINE void conclude(const Call& call, Index stat, const Sums& sums) {
    if (!tracks_in_passing(call)) return;
    if (Forward::tracks(call)) Forward::move_buffers(call, stat, batch_statistic(call, sums), 1);
    if (stat == 0 && call.batches) ++*call.batches;
  }

  static INLINE void prefetch_state(const Call& call, Index channel) {
    const auto one = [&](const Vector& vector) {
      if (!vector.data) return;
      prefetch(static_cast<char*>(vector.data) + channel * vector.stride * size_of(vector.dtype));
    };
    one(call.weight), one(call.bias), one(call.running_mean), one(call.running_var);
  }
};

struct BackwardPasses {
  using Maths = Backward;
  static constexpr bool kBackward = true;

  static INLINE Sources reduce_sources(const Call& call) {
    return {{call.input, call.grad_output}, call.output ? call.output : call.residual};
  }
  static INLINE Sources map_sources(const Call& call) {
    if (call.is_frozen) return {{call.output, call.grad_output}, nullptr};
    return {{call.input, call.grad_residual ? call.grad_residual : call.grad_output}, nullptr};
  }

  static INLINE Sums reduce(const Call& call, const Grid& grid, const Tile& tile,
                            Ring<true, false>& ring) {
    Terms<float> terms[kLanes] = {};
    if (tile.stat_of(0) < call.shape.stats())
      for_each_lane(
          [&](int lane) { terms[lane] = Backward::reduce_terms(call, tile.stat_of(lane)); });
    if (tile.has_stat)
      prefetch(&coefficient(call, kInvstd, tile.stat)),
          prefetch(&coefficient(call, kOffset, tile.stat));
    Products mine[kLanes] = {}, fresh[kLanes] = {};
    const auto settle = [&] {
      for_each_lane([&](int lane) { mine[lane].add(fresh[lane]), fresh[lane] = {}; });
    };
    const auto sum = [&](auto rule, auto prepare) {
      ring.for_each(
          [&](const Place& place, const Pack& saved, const Pack& given, Pack& slot) {
            const Pack dy = prepare(place, saved, given, slot);
            Products own{};
            for_each_element([&](int element, int lane) {
              if (!place.has(element)) return;
              (kInterleaved ? fresh[lane] : own)
                  .add(rule.gradient(terms[lane], saved[element], dy[element]));
            });
            if (!kInterleaved) fresh[0].add(own);
          },
          [&](int packs) {
            if (packs % kRun == 0) settle();
          });
    };
    const auto as_given = [](const Place&, const Pack&, const Pack& dy, Pack&) { return dy; };
    if (call.grad_residual)
      sum(FromInput<Identity>{0.f},
          [&](const Place& place, const Pack& x, const Pack& dy, Pack& slot) {
            const Pack gated = gate_residual(call, terms, place, x, dy);
            slot = gated;
            return gated;
          });
    else if (inverts(call))
      sum(inverse_rule(call), as_given);
    else
      sum(Rule{call.activation_param}, as_given);
    settle();
    return add_over_block(grid, tile, mine);
  }

  static INLINE Pack gate_residual(const Call& call, const Terms<float> (&terms)[kLanes],
                                   const Place& place, const Pack x, const Pack dy) {
    const Pack other = *place.in(call.output ? call.output : call.residual);
    const Rule rule{call.activation_param};
    const Pack gated = Pack::of([&](int element, int lane) {
      const float z = gates_by_output(call)
                          ? other[element]
                          : rule.before_activation(terms[lane], x[element]) + other[element];
      return rule.gated(z, dy[element]);
    });
    place.store(call.grad_residual, gated);
    return gated;
  }

  static INLINE void map(const Call& call, const Terms<float> (&terms)[kLanes],
                         Ring<true, true>& ring) {
    const auto write = [&](auto rule) {
      ring.for_each([&](const Place& place, const Pack& saved, const Pack& dy, Pack&) {
        place.store(call.result, Pack::of([&](int element, int lane) {
                      const auto gradient = rule.gradient(terms[lane], saved[element], dy[element]);
                      return input_gradient(statistics_of(call), terms[lane], gradient);
                    }));
      });
    };
    if (gates_by_output(call) && call.is_frozen)
      map_frozen(call, terms, ring);
    else if (inverts(call))
      write(inverse_rule(call));
    else if (call.grad_residual)
      write(FromInput<Identity>{0.f});  // Already gated.
    else
      write(Rule{call.activation_param});
  }

  static INLINE void map_frozen(const Call& call, const Terms<float> (&terms)[kLanes],
                                Ring<true, true>& ring) {
    const Rule rule{call.activation_param};
    ring.for_each([&](const Place& place, const Pack& y, const Pack& dy, Pack&) {
      const auto gated = [&](int element, int) { return rule.gated(y[element], dy[element]); };
      if (call.grad_residual) place.store(call.grad_residual, Pack::of(gated));
      place.store(call.result, Pack::of([&](int element, int lane) {
                    return gated(element, lane) * terms[lane].scale;
                  }));
    });
  }

  static INLINE void conclude(const Call&, Index, const Sums&) {}
};

}  // namespace mmsyncnorm::cuda
