// The activations, one struct for each row of mmsyncnorm/activations.py. `F` is float on a GPU and
// a vector of floats on a CPU. NaN must pass through, as a loss scaler needs, and no finite input
// may give one.
#pragma once
#include "call.h"

namespace mmsyncnorm {

// cpu/simd.h specialises these for vectors.
template <class F>
struct Elementary {
  static INLINE F exp(F z) { return expf(z); }
  static INLINE F expm1(F z) { return expm1f(z); }  // For z <= 0.
  static INLINE F abs(F z) { return fabsf(z); }
  static INLINE F clamp(F z, float low, float high) { return z < low ? low : z > high ? high : z; }
};

template <class F>
INLINE F sigmoid(F z) {
  return 1.f / (1.f + Elementary<F>::exp(-z));
}

// The standard normal distribution. Its tail is exp(-z^2 / 2) times a polynomial in t, a minimax
// fit whose relative error is 1.1e-7 until the tail underflows.
template <class F>
struct Normal {
  F cumulative, density;

  INLINE explicit Normal(F z) {
    const F bell = Elementary<F>::exp(-0.5f * z * z);
    const F t = 1.f / (1.f + 0.30625f * Elementary<F>::abs(z));
    const F square = t * t;  // Two short chains take less time than one long one.
    const F low = (0.118069862f * t + 0.104591289f) * square + (0.12285077f * t + 0.12214504f);
    const F high = (0.0365029719f * t - 0.150154673f) * square + (0.177862665f * t - 0.0318678701f);
    const F tail = (high * (square * square) + low) * (t * bell);
    cumulative = z < 0.f ? tail : 1.f - tail;
    density = bell * 0.39894228f;
  }
};

// forward(z, param) is the activation, and gate(z, dy, param) is dy times its derivative at z.
// Where a gradient stops, gate selects and never multiplies: infinity times zero would be NaN.
struct NeedsInput {
  static constexpr bool kGatesByOutput = false, kIsCostly = false;
};

// Its derivative takes longer to work out again than to store and load.
struct Costly : NeedsInput {
  static constexpr bool kIsCostly = true;
};

// gate gives the same for the output as for the input, unless the parameter is negative.
struct GatesByOutput {
  static constexpr bool kGatesByOutput = true, kIsCostly = false;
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

struct Elu : Costly {
  template <class F>
  static INLINE F forward(F z, float alpha) {
    return z <= 0.f ? Elementary<F>::expm1(z) * alpha : z;
  }
  template <class F>
  static INLINE F gate(F z, F dy, float alpha) {
    return z <= 0.f ? dy * alpha * Elementary<F>::exp(z) : dy;
  }
};

struct Silu : Costly {
  template <class F>
  static INLINE F forward(F z, float) {
    return z / (1.f + Elementary<F>::exp(-z));
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    const F s = sigmoid(z);
    return dy * s * (1.f + z * (1.f - s));
  }
};

struct Gelu : Costly {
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
struct GeluTanh : Costly {
  static constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;

  template <class F>
  static INLINE F forward(F z, float) {
    return z / (1.f + Elementary<F>::exp(z * (-kLinear - kCubic * z * z)));
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    z = Elementary<F>::clamp(z, -20.f,
                             20.f);  // The derivative is 0 or 1 by then, and z^3 could overflow.
    const F s = sigmoid(z * (kLinear + kCubic * z * z));
    return dy * s * (1.f + z * (kLinear + 3 * kCubic * z * z) * (1.f - s));
  }
};

struct Relu6 : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return Elementary<F>::clamp(z, 0.f, 6.f);
  }
  template <class F>
  static INLINE F gate(F z, F dy, float) {
    return z <= 0.f ? F{} : z >= 6.f ? F{} : dy;
  }
};

struct Hardswish : NeedsInput {
  template <class F>
  static INLINE F forward(F z, float) {
    return z * Elementary<F>::clamp((z + 3.f) * (1.f / 6), 0.f, 1.f);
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
