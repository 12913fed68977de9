#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/gemm.h"
#include "merganser/quantized.h"
#include "merganser/tensor.h"

// The products of a mixture-of-experts layer.
//
// Indices and sizes are int32 or int64. No shape, and no workspace's size, depends on their values.
// MERGANSER_CHECK=1 reports the values that give NaN.
// The axes written "..." must merge into one, and so must all axes of expert_ids and weights.
namespace merganser {

/// Rows that are cut into groups, which follow one another from row 0.
struct GroupedRowsArgs {
  Tensor x;  ///< [M, K], or with row_indices [R, K]
  /// [E]. If a size is negative, or they sum past M, the product is all NaN.
  Tensor group_sizes;
  /// [M]. Row i is x[row_indices[i]], or zeros for a negative index, or NaN for one too large.
  std::optional<Tensor> row_indices{};
};

struct GroupedGemmCommon : GroupedRowsArgs {
  Tensor weight;                 ///< [E, K, N] in x's dtype, or with transpose_weight [E, N, K]
  std::optional<Tensor> bias{};  ///< [E, N], of any floating dtype

  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  bool transpose_weight = false;
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
  bool batch_invariant = false;        ///< likewise, whatever the groups' sizes
};

/// out[i] = activation(x[i] weight[e] + bias[e]) for the rows i of each group e. The rows past
/// the last group give zeros. The outputs are of any floating dtype.
struct GroupedGemmArgs : GroupedGemmCommon {
  Tensor out;                                ///< [M, N], or with a gate [M, N / 2]
  std::optional<Tensor> pre_activation{};    ///< [M, N], for the backward pass
  std::optional<std::string_view> tiling{};  ///< as in GemmArgs
};

MERGANSER_API std::size_t grouped_gemm_workspace_size(const GroupedGemmArgs& args);
MERGANSER_API void grouped_gemm(const GroupedGemmArgs& args, const Context& context);

/// The same for x and a weight in float8_e4m3fn, with scales in float32. K' is ceil(K / 128), and
/// N' likewise. Concatenated gates must be a multiple of 128 wide.
struct GroupedGemmScaledArgs : GroupedGemmCommon {
  Tensor x_scale;       ///< [M, K'], or with row_indices [R, K']
  Tensor weight_scale;  ///< [E, K', N'], or if it is transposed [E, N', K']
  Tensor out;
  std::optional<bool> transpose_weight_scale{};  ///< by default as transpose_weight
  std::optional<std::string_view> tiling{};
};

MERGANSER_API std::size_t grouped_gemm_scaled_workspace_size(const GroupedGemmScaledArgs& args);
MERGANSER_API void grouped_gemm_scaled(const GroupedGemmScaledArgs& args, const Context& context);

struct GroupedGemmBackwardArgs : GroupedGemmCommon {
  Tensor grad_out;                         ///< in x's dtype
  std::optional<Tensor> pre_activation{};  ///< needed with an activation or a gate

  std::optional<Tensor> grad_x{};  ///< in x's dtype
  std::optional<Tensor> grad_weight{};
  std::optional<Tensor> grad_bias{};
};

MERGANSER_API std::size_t grouped_gemm_backward_workspace_size(const GroupedGemmBackwardArgs& args);
MERGANSER_API void grouped_gemm_backward(const GroupedGemmBackwardArgs& args,
                                         const Context& context);

/// A piece of a backward pass. With g = the grouped product and s = row_scale, it takes s g as the
/// gradient of h = activation(pre_activation). The matrices are in x's dtype. Past the last group,
/// g is zero.
struct GroupedGemmActivationGradientArgs : GroupedRowsArgs {
  Tensor weight;                      ///< [E, K, N], or with transpose_weight [E, N, K]
  Tensor pre_activation;              ///< [M, N], or with a gate [M, 2N]
  std::optional<Tensor> row_scale{};  ///< [M], of any floating dtype; 1 if absent

  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  bool transpose_weight = false;
  std::optional<std::string_view> implementation{};

  Tensor grad_pre_activation;
  Tensor activated;                        ///< [M, N]: s h
  std::optional<Tensor> grad_row_scale{};  ///< [M]: each row's sum of g h
  std::optional<double> gate_limit{};      ///< as in GemmArgs
};

MERGANSER_API std::size_t grouped_gemm_activation_gradient_workspace_size(
    const GroupedGemmActivationGradientArgs& args);
MERGANSER_API void grouped_gemm_activation_gradient(const GroupedGemmActivationGradientArgs& args,
                                                    const Context& context);

/// out[e] = the sum of x[i]^T y[i] over the rows i of group e, as in a weight's gradient.
struct GroupedOuterArgs : GroupedRowsArgs {
  Tensor y;    ///< [M, N] in x's dtype
  Tensor out;  ///< [E, K, N], of any floating dtype
  std::optional<std::string_view> tiling{};
  std::optional<std::string_view> implementation{};
};

MERGANSER_API std::size_t grouped_outer_workspace_size(const GroupedOuterArgs& args);
MERGANSER_API void grouped_outer(const GroupedOuterArgs& args, const Context& context);

struct MoeCommon {
  Tensor x;        ///< [..., D]
  Tensor gate_up;  ///< [E, 2I, D] in x's dtype, with rows as gate_layout says. E is at most 4096.
  Tensor down;     ///< [E, D, I] in x's dtype
  /// [..., K]. A slot whose id is negative is dropped. An id of E or more makes its token NaN.
  Tensor expert_ids;
  Tensor weights;  ///< [..., K], of any floating dtype

  Activation activation = Activation::silu;
  std::optional<std::string_view> implementation{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
  GateLayout gate_layout = GateLayout::concat;

  std::optional<Tensor> gate_up_bias{};  ///< [E, 2I], of any floating dtype
  std::optional<Tensor> down_bias{};     ///< [E, D], likewise. The weights multiply it too.

  /// Given its format, a weight is the codes of a QuantizedWeight, and these are the other members.
  /// It then has no gradient.
  std::optional<WeightFormat> gate_up_format{}, down_format{};
  std::optional<Tensor> gate_up_scales{}, down_scales{};
  std::optional<Tensor> gate_up_zeros{}, down_zeros{};
  std::optional<Tensor> gate_up_tensor_scale{}, down_tensor_scale{};
  std::optional<std::int64_t> gate_up_padding{}, down_padding{};

  /// For each of the forward pass's two products, as in GemmArgs.
  std::optional<std::string_view> tiling{}, down_tiling{};

  /// [..., S], of any floating dtype. Every token then also takes the last S experts, with these.
  std::optional<Tensor> shared_weights{};
  /// As in GemmArgs, whichever experts the other tokens choose.
  bool batch_invariant = false;
};

/// out[t] = the sum over j of weights[t, j] times the gated MLP of expert_ids[t, j] at x[t].
struct MoeArgs : MoeCommon {
  Tensor out;  ///< [..., D] in x's dtype
  /// [S, 2I] in x's dtype, for the backward pass: a row for each of the S slots, in the order of
  /// sort_by_expert.
  std::optional<Tensor> pre_activation{};
  std::optional<Precision> precision{};  ///< of x and the hidden layer, for two quantised weights
};

MERGANSER_API std::size_t moe_workspace_size(const MoeArgs& args);
MERGANSER_API void moe(const MoeArgs& args, const Context& context);

/// The same for gate_up and down in float8_e4m3fn, with no format. It quantises x and the hidden
/// layer with a scale for each 128 of a row. A weight has a scale for each 128 x 128, as below; for
/// each row, as [E, N] or [E, N, 1]; for each expert, as [E] or [E, 1, 1]; or just one. Scales are
/// float32, or uint8 as for a WeightFormat. With blocks, concatenated gates are a multiple of 128.
struct MoeScaledArgs : MoeCommon {
  Tensor gate_up_scale;  ///< [E, ceil(2I / 128), ceil(D / 128)]
  Tensor down_scale;     ///< [E, ceil(D / 128), ceil(I / 128)]
  Tensor out;            ///< [..., D] in x's dtype
};

MERGANSER_API std::size_t moe_scaled_workspace_size(const MoeScaledArgs& args);
MERGANSER_API void moe_scaled(const MoeScaledArgs& args, const Context& context);

struct MoeBackwardArgs : MoeCommon {
  Tensor grad_out;  ///< [..., D] in x's dtype
  Tensor pre_activation;

  std::optional<Tensor> grad_x{};  ///< in x's dtype
  std::optional<Tensor> grad_gate_up{};
  std::optional<Tensor> grad_down{};
  std::optional<Tensor> grad_weights{};
  std::optional<Tensor> grad_gate_up_bias{};
  std::optional<Tensor> grad_down_bias{};
  std::optional<Tensor> grad_shared_weights{};
};

MERGANSER_API std::size_t moe_backward_workspace_size(const MoeBackwardArgs& args);
MERGANSER_API void moe_backward(const MoeBackwardArgs& args, const Context& context);

}  // namespace merganser
