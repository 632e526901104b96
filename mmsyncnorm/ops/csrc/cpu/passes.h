// The four passes over one block. Compiled once for each instruction set.
#pragma once
#include "traverse.h"

namespace mmsyncnorm::cpu {
namespace {

template <class Body>
INLINE void with_memory(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) return body(Memory<Dtype::float32>{});
  if (dtype == Dtype::float16) return body(Memory<Dtype::float16>{});
  body(Memory<Dtype::bfloat16>{});
}

// Each lane sums around its first value of the run, so a large mean cancels before it is squared.
// Runs are short, so an outlier in that place costs little.
template <class M>
struct Moments {
  const void* x;

  template <class Lanes>
  INLINE LaneSums operator()(const Terms<Floats>&, const Run& run, Lanes lanes) const {
    const Floats pivot = M::load(x, run.at, lanes);
    M::prefetch(x, run.at + run.ahead);
    Floats sum{}, squares{};
    for (Index i = 1, at = run.at + run.stride; i < run.count; ++i, at += run.stride) {
      M::prefetch(x, at + run.ahead);
      const Floats centred = M::load(x, at, lanes) - pivot;
      sum += centred, squares += centred * centred;
    }
    const Doubles wide_pivot = widen(pivot), wide_sum = widen(sum);
    const Doubles total = wide_pivot * double(run.count) + wide_sum;
    return {total, wide_pivot * (total + wide_sum) + widen(squares)};
  }
};

template <class M, class Rule>
struct Normalize {
  const void *x, *residual;
  void* y;
  Rule rule;

  template <class Lanes>
  INLINE void operator()(const Terms<Floats>& terms, Index at, Index ahead, Lanes lanes) const {
    M::prefetch(x, at + ahead), M::prefetch(y, at + ahead);
    Floats z = rule.before_activation(terms, M::load(x, at, lanes));
    if (residual) z += M::load(residual, at, lanes);
    M::store(y, at, lanes, rule.activated(z));
  }
};

// `Load` gives the gradient at one place.
template <class M, class Load>
struct GradSums {
  Load load;

  template <class Lanes>
  INLINE LaneSums operator()(const Terms<Floats> terms, const Run& run, Lanes lanes) const {
    Floats sum{}, products{};
    for (Index i = 0, at = run.at; i < run.count; ++i, at += run.stride) {
      const Gradient<Floats> gradient = load(terms, at, run.ahead, lanes);
      sum += gradient.gated, products += gradient.gated * gradient.centred;
    }
    return {widen(sum), widen(products)};
  }
};

template <class M, class Rule>
struct LoadGradient {
  const void *saved, *dy;
  Rule rule;

  template <class Lanes>
  INLINE Gradient<Floats> operator()(const Terms<Floats>& terms, Index at, Index ahead,
                                     Lanes lanes) const {
    M::prefetch(saved, at + ahead), M::prefetch(dy, at + ahead);
    return rule.gradient(terms, M::load(saved, at, lanes), M::load(dy, at, lanes));
  }
};

template <class M>
struct GateResidual {
  const void *x, *dy, *y;
  void* grad_residual;
  Activation activation;
  float param;

  template <class Lanes>
  INLINE Gradient<Floats> operator()(const Terms<Floats>& terms, Index at, Index ahead,
                                     Lanes lanes) const {
    M::prefetch(x, at + ahead), M::prefetch(dy, at + ahead), M::prefetch(y, at + ahead);
    const Floats gated =
        gate_by_output(activation, param, M::load(y, at, lanes), M::load(dy, at, lanes));
    M::store(grad_residual, at, lanes, gated);
    return {M::load(x, at, lanes) - terms.centre, gated};
  }
};

template <class M, class Rule>
struct GradInput {
  LoadGradient<M, Rule> load;
  void* dx;
  bool batch_statistics;

  template <class Lanes>
  INLINE void operator()(const Terms<Floats>& terms, Index at, Index ahead, Lanes lanes) const {
    M::prefetch(dx, at + ahead);
    M::store(dx, at, lanes, input_gradient(batch_statistics, terms, load(terms, at, ahead, lanes)));
  }
};

void moments(const Call& call, const Block& block, const Terms<float>* terms, Sums* sums) {
  with_memory(call.dtype, [&](auto memory) {
    reduce(call.shape, block, terms, sums, Moments<decltype(memory)>{call.input});
  });
}

void normalize(const Call& call, const Block& block, const Terms<float>* terms) {
  with_memory(call.dtype, [&](auto memory) {
    with_activation(call, [&](auto rule) {
      using Op = Normalize<decltype(memory), decltype(rule)>;
      map(call.shape, block, terms, Op{call.input, call.residual, call.result, rule});
    });
  });
}

void grad_sums(const Call& call, const Block& block, const Terms<float>* terms, Sums* sums) {
  with_memory(call.dtype, [&](auto memory) {
    using M = decltype(memory);
    const auto sum = [&](auto load) {
      reduce(call.shape, block, terms, sums, GradSums<M, decltype(load)>{load});
    };
    if (call.grad_residual)
      return sum(GateResidual<M>{call.input, call.grad_output, call.output, call.grad_residual,
                                 call.activation, call.activation_param});
    with_backward_rule(call, [&](auto rule) {
      sum(LoadGradient<M, decltype(rule)>{call.input, call.grad_output, rule});
    });
  });
}

void grad_input(const Call& call, const Block& block, const Terms<float>* terms) {
  const void* dy = call.grad_residual ? call.grad_residual : call.grad_output;
  with_memory(call.dtype, [&](auto memory) {
    with_backward_rule(call, [&](auto rule) {
      using Op = GradInput<decltype(memory), decltype(rule)>;
      map(call.shape, block, terms, Op{{call.input, dy, rule}, call.result, call.batch_statistics});
    });
  });
}

}  // namespace
}  // namespace mmsyncnorm::cpu
