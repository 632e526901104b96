// What each pass does to one element. `F` is float on a GPU and a vector of floats on a CPU.
#pragma once
#include "activations.h"

namespace mmsyncnorm {

// One statistic's constants. With d = value - centre:
//   before the activation   z  = d * scale + shift
//   input gradient          dx = (g - constant - d * gain) * scale
//   the same in group norm  dx = g * scale - constant - d * gain
template <class F>
struct Terms {
  F centre, scale, shift, constant, gain;
};

template <class F>
struct Gradient {
  F centred, gated;
};

// Backward from the saved input.
template <class Activation>
struct FromInput {
  static constexpr bool kGatesByOutput = Activation::kGatesByOutput;
  float param;

  template <class F>
  INLINE F before_activation(const Terms<F>& terms, F x) const {
    return (x - terms.centre) * terms.scale + terms.shift;
  }
  template <class F>
  INLINE F activated(F z) const {
    return Activation::forward(z, param);
  }
  // `z` may be the output instead, where that is enough.
  template <class F>
  INLINE F gated(F z, F dy) const {
    return Activation::gate(z, dy, param);
  }
  template <class F>
  INLINE Gradient<F> gradient(const Terms<F>& terms, F x, F dy) const {
    return {x - terms.centre, gated(before_activation(terms, x), dy)};
  }
};

// Backward from the saved output of a leaky ReLU. No activation is a slope of 1.
struct FromOutput {
  float slope, inverse_slope;

  template <class F>
  INLINE Gradient<F> gradient(const Terms<F>& terms, F y, F dy) const {
    return {(y > 0.f ? y : y * inverse_slope) - terms.centre, y > 0.f ? dy : dy * slope};
  }
};

enum class Statistics { running, batch, pooled };

INLINE Statistics statistics_of(const Call& call) {
  if (!call.batch_statistics) return Statistics::running;
  return call.pooled_channels > 1 ? Statistics::pooled : Statistics::batch;
}

// In group norm a channel of weight zero still has a gradient, through its neighbours.
template <class F>
INLINE F input_gradient(Statistics statistics, const Terms<F>& terms, const Gradient<F>& at) {
  if (statistics == Statistics::running) return at.gated * terms.scale;
  if (statistics == Statistics::pooled)
    return at.gated * terms.scale - terms.constant - at.centred * terms.gain;
  return (at.gated - terms.constant - at.centred * terms.gain) * terms.scale;
}

// This and with_backward_rule move the choice of activation out of the inner loops.
template <class Body>
INLINE void with_activation(const Call& call, Body body) {
  Activations::visit(call.activation, [&](auto activation) {
    body(FromInput<decltype(activation)>{call.activation_param});
  });
}

INLINE float slope_of(const Call& call) {
  return call.activation == kLeakyRelu ? call.activation_param : 1.f;
}

INLINE FromOutput inverse_rule(const Call& call) { return {slope_of(call), 1.f / slope_of(call)}; }

template <class Body>
INLINE void with_backward_rule(const Call& call, Body body) {
  if (call.from_output) return body(inverse_rule(call));
  if (call.grad_residual) return body(FromInput<Identity>{0.f});  // Already gated.
  with_activation(call, body);
}

}  // namespace mmsyncnorm
