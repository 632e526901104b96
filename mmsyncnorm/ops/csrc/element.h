// What each pass does to one element. `F` is float on a GPU and a vector of floats on a CPU.
#pragma once
#include "call.h"

namespace mmsyncnorm {

// One statistic's constants. With d = value - centre:
//   before the activation   z  = d * scale + shift
//   input gradient          dx = (g - constant - d * gain) * scale
template <class F>
struct Terms {
  F centre, scale, shift, constant, gain;
};

// exp(z) - 1 and exp(z) for z <= 0. cpu/simd.h specialises it for vectors.
template <class F>
struct Exponential {
  static INLINE F minus_one(F z) { return expm1f(z); }
  static INLINE F of(F z) { return expf(z); }
};

// The comparisons are written so that NaN passes through, as a loss scaler needs.
template <class F>
INLINE F activate(Activation activation, float param, F z) {
  if (activation == Activation::relu) return z <= 0.f ? F{} : z;
  if (activation == Activation::leaky_relu) return z > 0.f ? z : z * param;
  if (activation == Activation::elu) return z <= 0.f ? Exponential<F>::minus_one(z) * param : z;
  return z;
}

// ReLU selects and never multiplies: an infinite gradient times zero would be NaN.
template <class F>
INLINE F gate_by_input(Activation activation, float param, F z, F dy) {
  if (activation == Activation::relu) return z <= 0.f ? F{} : dy;
  if (activation == Activation::leaky_relu) return z > 0.f ? dy : dy * param;
  if (activation == Activation::elu) return z <= 0.f ? dy * param * Exponential<F>::of(z) : dy;
  return dy;
}

template <class F>
INLINE F gate_by_output(Activation activation, float param, F y, F dy) {
  if (activation == Activation::elu) return y <= 0.f ? dy * (y + param) : dy;
  return gate_by_input(activation, param, y, dy);
}

template <class F>
struct Gradient {
  F centred, gated;
};

// Backward from the saved input.
template <Activation kActivation>
struct FromInput {
  float param;

  template <class F>
  INLINE F before_activation(const Terms<F>& terms, F x) const {
    return (x - terms.centre) * terms.scale + terms.shift;
  }
  template <class F>
  INLINE F activated(F z) const {
    return activate(kActivation, param, z);
  }
  template <class F>
  INLINE Gradient<F> gradient(const Terms<F>& terms, F x, F dy) const {
    return {x - terms.centre, gate_by_input(kActivation, param, before_activation(terms, x), dy)};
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

template <class F>
INLINE F input_gradient(bool batch_statistics, const Terms<F>& terms, const Gradient<F>& at) {
  if (!batch_statistics) return at.gated * terms.scale;
  return (at.gated - terms.constant - at.centred * terms.gain) * terms.scale;
}

// These two move the choice of activation out of the inner loops.
template <class Body>
INLINE void with_activation(const Call& call, Body body) {
  const float param = call.activation_param;
  switch (call.activation) {
    case Activation::none:
      return body(FromInput<Activation::none>{param});
    case Activation::relu:
      return body(FromInput<Activation::relu>{param});
    case Activation::leaky_relu:
      return body(FromInput<Activation::leaky_relu>{param});
    case Activation::elu:
      return body(FromInput<Activation::elu>{param});
  }
}

INLINE float slope_of(const Call& call) {
  return call.activation == Activation::leaky_relu ? call.activation_param : 1.f;
}

template <class Body>
INLINE void with_backward_rule(const Call& call, Body body) {
  if (call.from_output) return body(FromOutput{slope_of(call), 1.f / slope_of(call)});
  if (call.grad_residual) return body(FromInput<Activation::none>{0.f});  // Already gated.
  with_activation(call, body);
}

}  // namespace mmsyncnorm
