// Refuses a call that the kernels would answer wrongly, before any of them runs.
#pragma once
#include <stdexcept>
#include <string>

#include "activations.h"

namespace mmsyncnorm {

inline bool output_is_enough(const Call& call) {
  bool gates_by_output = false;
  Activations::visit(call.activation, [&](auto found) { gates_by_output = found.kGatesByOutput; });
  return gates_by_output && (call.activation != kLeakyRelu || call.activation_param >= 0);
}

inline void check_activation(const Call& call) {
  const auto refuse = [&](const char* reason) {
    throw std::invalid_argument("Activation number " + std::to_string(call.activation) + reason);
  };
  if (call.activation < 0 || call.activation >= Activations::kCount)
    refuse(
        " is unknown to the kernels. Add it to csrc/activations.h, and build the package again.");
  if (call.output && !output_is_enough(call))
    refuse(" cannot be differentiated from its output. Save the residual instead.");
  const bool is_invertible =
      call.activation == kIdentity || (call.activation == kLeakyRelu && call.activation_param > 0);
  if (call.from_output && !is_invertible) refuse(" cannot be inverted. Save the input instead.");
}

inline void check_pooling(const Call& call) {
  if (call.pooled_channels == 1) return;
  if (call.pooled_channels < 1 || call.shape.channels % call.pooled_channels)
    throw std::invalid_argument(std::to_string(call.shape.channels) +
                                " channels cannot be pooled in groups of " +
                                std::to_string(call.pooled_channels) + ".");
  if (!call.batch_statistics || call.running_mean.data)
    throw std::invalid_argument("Pooled channels cannot have running statistics.");
}

}  // namespace mmsyncnorm
