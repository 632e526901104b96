// The activations, one struct for each row of mmsyncnorm/activations.py. `F` is float on a GPU and
// a vector of floats on a CPU. NaN must pass through, as a loss scaler needs, and no finite input
// may give one.
#pragma once
#include "call.h"

namespace mmsyncnorm {

// exp(z) - 1 and exp(z) for z <= 0. cpu/simd.h specialises it for vectors.
template <class F>
struct Exponential {
  static INLINE F minus_one(F z) { return expm1f(z); }
  static INLINE F of(F z) { return expf(z); }
};

template <class F>
INLINE F clamped(F z, float low, float high) {
  z = z < low ? low - F{} : z;
  return z > high ? high - F{} : z;
}

// sigmoid(z) and 1 - sigmoid(z), each accurate where it is small.
template <class F>
struct Sigmoid {
  F value, complement;

  INLINE explicit Sigmoid(F z) {
    const F decay = Exponential<F>::of(z < 0.f ? z : -z), larger = 1.f / (1.f + decay);
    value = z < 0.f ? decay * larger : larger;
    complement = z < 0.f ? larger : decay * larger;
  }
};

// The standard normal distribution. Its tail is exp(-z^2 / 2) times a polynomial in t, a minimax
// fit whose relative error is 1.1e-7 until the tail underflows.
template <class F>
struct Normal {
  F cumulative, density;

  INLINE explicit Normal(F z) {
    const F bell = Exponential<F>::of(-0.5f * z * z);
    const F t = 1.f / (1.f + 0.30625f * (z < 0.f ? -z : z));
    F series = ((0.0365029719f * t - 0.150154673f) * t + 0.177862665f) * t - 0.0318678701f;
    series = (((series * t + 0.118069862f) * t + 0.104591289f) * t + 0.12285077f) * t + 0.12214504f;
    const F tail = series * t * bell;
    cumulative = z < 0.f ? tail : 1.f - tail;
    density = bell * 0.39894228f;
  }
};

// forward(z, param) is the activation, and gate(z, dy, param) is dy times its derivative at z.
// Where a gradient stops, gate selects and never multiplies: infinity times zero would be NaN.
struct NeedsInput {
  static constexpr bool kGatesByOutput = false;
};

// gate gives the same for the output as for the input, unless the parameter is negative.
struct GatesByOutput {
  static constexpr bool kGatesByOutput = true;
};

struct Identity : GatesByOutput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z;
  }
  template <class F>
  static INLINE F gate(F, F dy, float) {
    return dy;
  }
};

struct Relu : GatesByOutput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z <= 0.f ? F{} : z;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    return z <= 0.f ? F{} : dy;
  }
};

struct LeakyRelu : GatesByOutput {
  template <class F>
  static INLINE F forward(F z, float slope) {
    return z > 0.f ? z : z * slope;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float slope) {
    return z > 0.f ? dy : dy * slope;
  }
};

struct Elu : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float alpha) {
    return z <= 0.f ? Exponential<F>::minus_one(z) * alpha : z;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float alpha) {
    return z <= 0.f ? dy * alpha * Exponential<F>::of(z) : dy;
  }
};

struct Silu : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z * Sigmoid<F>(z).value;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    const Sigmoid<F> sigmoid(z);
    return dy * (sigmoid.value * (1.f + z * sigmoid.complement));
  }
};

struct Gelu : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z * Normal<F>(z).cumulative;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    const Normal<F> normal(z);
    return dy * (normal.cumulative + z * normal.density);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), and here 2u = z * (kLinear + kCubic * z^2).
struct GeluTanh : NeedsInput {
  static constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;

  template <class F>
  static INLINE F forward(F z, float) {
    return z * Sigmoid<F>(z * (kLinear + kCubic * z * z)).value;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    z = clamped(z, -20.f, 20.f);  // The derivative is 0 or 1 by then, and z^3 could overflow.
    const Sigmoid<F> sigmoid(z * (kLinear + kCubic * z * z));
    return dy * (sigmoid.value * (1.f + z * sigmoid.complement * (kLinear + 3 * kCubic * z * z)));
  }
};

struct Relu6 : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return clamped(z, 0.f, 6.f);
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    return z <= 0.f ? F{} : z >= 6.f ? F{} : dy;
  }
};

struct Hardswish : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z * clamped((z + 3.f) * (1.f / 6), 0.f, 1.f);
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    return z <= -3.f ? F{} : z >= 3.f ? dy : dy * (z * (1.f / 3) + 0.5f);
  }
};

template <class... Activation>
struct ActivationList {
  static constexpr int kCount = sizeof...(Activation);

  // Calls body(the activation of this number). The binding has refused any other number.
  template <class Body>
  static INLINE void visit(int number, Body body) {
    int position = 0;
    (void)((position++ == number && (body(Activation{}), true)) || ...);
  }
};

// In the order of the table in mmsyncnorm/activations.py.
using Activations =
    ActivationList<Identity, Relu, LeakyRelu, Elu, Silu, Gelu, GeluTanh, Relu6, Hardswish>;
constexpr int kIdentity = 0, kLeakyRelu = 2;

// Activations::visit for a number that is known when compiling.
template <int kNumber, class First, class... Rest>
INLINE auto activation_at(ActivationList<First, Rest...>) {
  if constexpr (kNumber == 0)
    return First{};
  else
    return activation_at<kNumber - 1>(ActivationList<Rest...>{});
}
template <int kNumber>
using ActivationAt = decltype(activation_at<kNumber>(Activations{}));

}  // namespace mmsyncnorm
