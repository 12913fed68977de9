#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Matrix products, summed in float32. The two operands of a product share a dtype: bfloat16 or
// float16, or on the CPU float32 too. Every other tensor has any of those three. Strides are free.
namespace merganser {

/// The last two need a gate g and an up u: gpt-oss's swiglu_oai is g sigmoid(1.702 g) (u + 1), and
/// Kimi-K3's situ is 4 tanh(g / 4) sigmoid(g) 25 tanh(u / 25).
enum class Activation : std::uint8_t {
  identity,
  relu,
  relu_sq,
  gelu,
  gelu_tanh,
  quick_gelu,
  silu,
  sigmoid,
  tanh,
  swiglu_oai,
  situ,
};

/// How 2N columns hold N gates and N ups: all gates and then all ups, or gate, up, gate, up.
enum class GateLayout : std::uint8_t { concat, interleaved };

/// z = alpha row_scale column_scale (a b) + beta c + bias, and out = activation(z).
/// The leading axes of a, b and c broadcast together.
struct GemmArgs {
  Tensor a;  ///< [..., M, K]
  Tensor b;  ///< [..., K, N]
  /// Broadcasts to [..., M, N]. It may be `out` itself, and is not read if beta is 0.
  std::optional<Tensor> c{};
  std::optional<Tensor> bias{};          ///< [N]
  std::optional<Tensor> row_scale{};     ///< [..., M]
  std::optional<Tensor> column_scale{};  ///< [N]

  Tensor out;                              ///< [..., M, N], or with a gate [..., M, N / 2]
  std::optional<Tensor> pre_activation{};  ///< z, as [..., M, N]

  double alpha = 1;
  double beta = 1;
  std::optional<Activation> activation{};
  /// If given, z holds gates and ups, and out = activation(gate) up.
  std::optional<GateLayout> gate_layout{};
  bool transpose_a = false;  ///< a is [..., K, M]
  bool transpose_b = false;  ///< b is [..., N, K]
  /// In place of a GPU kernel's own choice: a tile such as "128x256". For the sm90 variant, the
  /// blocks of a cluster along M, N and K may follow, as in "128x256:2x1x1".
  std::optional<std::string_view> tiling{};
  std::optional<std::string_view> implementation{};
  /// With a limit L > 0, the activation takes min(gate, L) and clamp(up, -L, L), and a clamped
  /// element has no gradient. By default it is 7 for swiglu_oai, and otherwise infinite.
  std::optional<double> gate_limit{};
  /// On one model of card, a row's bits then depend only on that row and the weight. On a GPU, rows
  /// of a multiple of 16 bytes must be contiguous and aligned to that, and others run on sm80.
  bool batch_invariant = false;
};

/// The backward pass of `gemm`, and with `transpose_b` of `linear` and `gated_linear`. Only the
/// gradients that are given are computed. All but grad_bias have the leading axes of grad_out, so
/// to sum that of a shared b over the batches, pass them as the rows of one matrix.
///
/// In row_scale, pre_activation, grad_out, grad_pre_activation and grad_c, the axes before M must
/// merge into one.
struct GemmBackwardArgs {
  Tensor grad_out;
  std::optional<Tensor> grad_pre_activation{};  ///< if z had a use of its own
  std::optional<Tensor> a{};                    ///< needed for grad_b
  std::optional<Tensor> b{};                    ///< needed for grad_a
  std::optional<Tensor> row_scale{};
  std::optional<Tensor> column_scale{};
  std::optional<Tensor> pre_activation{};  ///< needed with an activation or a gate

  std::optional<Tensor> grad_a{};
  std::optional<Tensor> grad_b{};
  std::optional<Tensor> grad_c{};  ///< [..., M, N]
  std::optional<Tensor> grad_bias{};

  double alpha = 1;
  double beta = 1;
  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  bool transpose_a = false;
  bool transpose_b = false;
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
  bool batch_invariant = false;        ///< likewise, for grad_a
};

/// Takes a b as the gradient of activation(pre_activation), and carries it through the activation.
struct GemmActivationGradientArgs {
  Tensor a;               ///< [..., M, K]
  Tensor b;               ///< [..., K, N]
  Tensor pre_activation;  ///< [..., M, N], or with a gate [..., M, 2N]

  Tensor grad_pre_activation;
  std::optional<Tensor> activated{};  ///< activation(pre_activation), as [..., M, N]

  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  bool transpose_a = false;
  bool transpose_b = false;
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
};

/// Only the backward pass needs a workspace.
MERGANSER_API void gemm(const GemmArgs& args, const Context& context);
MERGANSER_API std::size_t gemm_backward_workspace_size(const GemmBackwardArgs& args);
MERGANSER_API void gemm_backward(const GemmBackwardArgs& args, const Context& context);
MERGANSER_API void gemm_activation_gradient(const GemmActivationGradientArgs& args,
                                            const Context& context);

/// out = activation(x weight^T + bias)
struct LinearArgs {
  Tensor x;                      ///< [..., K]
  Tensor weight;                 ///< [N, K]
  std::optional<Tensor> bias{};  ///< [N]

  Tensor out;                              ///< [..., N]
  std::optional<Tensor> pre_activation{};  ///< [..., N], for the backward pass

  std::optional<Activation> activation{};
  std::optional<std::string_view> implementation{};
  std::optional<std::string_view> tiling{};  ///< as in GemmArgs
  bool batch_invariant = false;              ///< likewise
};

/// out = activation(gate) up, where x weight^T + bias holds the gates and the ups.
struct GatedLinearArgs {
  Tensor x;                      ///< [..., K]
  Tensor weight;                 ///< [2N, K]
  std::optional<Tensor> bias{};  ///< [2N]

  Tensor out;                              ///< [..., N]
  std::optional<Tensor> pre_activation{};  ///< [..., 2N], for the backward pass

  Activation activation = Activation::silu;
  GateLayout layout = GateLayout::concat;
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};        ///< as in GemmArgs
  std::optional<std::string_view> tiling{};  ///< likewise
  bool batch_invariant = false;              ///< likewise
};

/// Neither needs a workspace.
MERGANSER_API void linear(const LinearArgs& args, const Context& context);
MERGANSER_API void gated_linear(const GatedLinearArgs& args, const Context& context);

/// `linear` with `up`, or given a layout `gated_linear`, and then `linear` with `down`.
struct MlpArgs {
  Tensor x;     ///< [..., K]
  Tensor up;    ///< [H, K], or with a gate [2H, K]
  Tensor down;  ///< [N, H]
  std::optional<Tensor> up_bias{};
  std::optional<Tensor> down_bias{};

  Tensor out;                              ///< [..., N]
  std::optional<Tensor> pre_activation{};  ///< [..., H] or [..., 2H], for the backward pass

  Activation activation = Activation::silu;
  std::optional<GateLayout> layout{};
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};                       ///< as in GemmArgs
  std::optional<std::string_view> tiling{}, down_tiling{};  ///< likewise, for each product
  bool batch_invariant = false;                             ///< as in GemmArgs
};

/// Only the gradients that are given are computed. Leading axes come as the rows of one matrix.
struct MlpBackwardArgs {
  Tensor grad_out;            ///< [M, N]
  std::optional<Tensor> x{};  ///< [M, K], needed for grad_up
  Tensor up;
  Tensor down;
  std::optional<Tensor> pre_activation{};  ///< needed for every gradient but grad_down_bias

  std::optional<Tensor> grad_x{};
  std::optional<Tensor> grad_up{};
  std::optional<Tensor> grad_down{};
  std::optional<Tensor> grad_up_bias{};
  std::optional<Tensor> grad_down_bias{};

  Activation activation = Activation::silu;
  std::optional<GateLayout> layout{};
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
  bool batch_invariant = false;        ///< likewise, for grad_x
};

MERGANSER_API std::size_t mlp_workspace_size(const MlpArgs& args);
MERGANSER_API void mlp(const MlpArgs& args, const Context& context);
MERGANSER_API std::size_t mlp_backward_workspace_size(const MlpBackwardArgs& args);
MERGANSER_API void mlp_backward(const MlpBackwardArgs& args, const Context& context);

}  // namespace merganser
