#pragma once

#include <optional>
#include <string_view>

#include "merganser/gemm.h"
#include "merganser/rowwise.h"

// The gate of a gated product by itself, on [..., N] tensors that lie as the row operators' do. All
// have one floating dtype. None of these needs a workspace.
namespace merganser {

/// What every form takes. The activation and its limit are as in GemmArgs.
struct GatedActivationCommon {
  Tensor gate;
  Tensor up;
  Activation activation = Activation::silu;
  std::optional<double> gate_limit{};
  std::optional<std::string_view> implementation{};
};

struct GatedActivationArgs : GatedActivationCommon {
  Tensor out;
};

struct GatedActivationBackwardArgs : GatedActivationCommon {
  Tensor grad_out;
  Tensor grad_gate;
  Tensor grad_up;
};

struct GatedActivationQuantizedArgs : GatedActivationCommon, QuantizedResult {};

MERGANSER_API void gated_activation(const GatedActivationArgs& args, const Context& context);
MERGANSER_API void gated_activation_backward(const GatedActivationBackwardArgs& args,
                                             const Context& context);
MERGANSER_API void gated_activation_quantized(const GatedActivationQuantizedArgs& args,
                                              const Context& context);

}  // namespace merganser
