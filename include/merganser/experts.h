#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/gemm.h"
#include "merganser/tensor.h"

// The products of a mixture-of-experts layer. These operators have only a CPU variant so far.
//
// Indices and sizes are int32 or int64. No shape, and no workspace's size, depends on their values.
// The axes written "..." must merge into one, and so must all axes of expert_ids and weights.
namespace merganser {

struct GroupedGemmCommon {
  Tensor x;       ///< [M, K], or with row_indices [R, K]
  Tensor weight;  ///< [E, K, N] in x's dtype, or with transpose_weight [E, N, K]
  /// [E]. A negative size counts as 0, and groups end at row M. MERGANSER_CHECK=1 reports both.
  Tensor group_sizes;
  std::optional<Tensor> bias{};  ///< [E, N], of any floating dtype
  /// [M]. Row i is x[row_indices[i]], or zeros if that index is negative or too large.
  std::optional<Tensor> row_indices{};

  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  bool transpose_weight = false;
  std::optional<std::string_view> implementation{};
};

/// out[i] = activation(x[i] weight[e] + bias[e]) for the rows i of each group e. The groups follow
/// one another from row 0, and the rows past the last give zeros.
struct GroupedGemmArgs : GroupedGemmCommon {
  Tensor out;                                ///< [M, N], or with a gate [M, N / 2]
  std::optional<Tensor> pre_activation{};    ///< [M, N], for the backward pass
  std::optional<std::string_view> tiling{};  ///< as in GemmArgs
};

MERGANSER_API std::size_t grouped_gemm_workspace_size(const GroupedGemmArgs& args);
MERGANSER_API void grouped_gemm(const GroupedGemmArgs& args, const Context& context);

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

struct MoeCommon {
  Tensor x;        ///< [..., D]
  Tensor gate_up;  ///< [E, 2I, D] in x's dtype: I gate rows, then I up rows. E is at most 4096.
  Tensor down;     ///< [E, D, I] in x's dtype
  /// [..., K]. A slot is dropped if its id is negative, or too large, which MERGANSER_CHECK=1
  /// reports.
  Tensor expert_ids;
  Tensor weights;  ///< [..., K], of any floating dtype

  Activation activation = Activation::silu;
  std::optional<std::string_view> implementation{};
};

/// out[t] = the sum over j of weights[t, j] times the gated MLP of expert_ids[t, j] at x[t].
struct MoeArgs : MoeCommon {
  Tensor out;  ///< [..., D] in x's dtype
  /// These two are for the backward pass, with a row for each of the S slots, in the order of
  /// sort_by_expert.
  std::optional<Tensor> pre_activation{};  ///< [S, 2I]
  std::optional<Tensor> expert_out{};      ///< [S, D] in x's dtype
};

MERGANSER_API std::size_t moe_workspace_size(const MoeArgs& args);
MERGANSER_API void moe(const MoeArgs& args, const Context& context);

struct MoeBackwardArgs : MoeCommon {
  Tensor grad_out;                         ///< [..., D] in x's dtype
  std::optional<Tensor> pre_activation{};  ///< every gradient but grad_weights needs it
  std::optional<Tensor> expert_out{};      ///< only grad_weights needs it

  std::optional<Tensor> grad_x{};  ///< in x's dtype
  std::optional<Tensor> grad_gate_up{};
  std::optional<Tensor> grad_down{};
  std::optional<Tensor> grad_weights{};
};

MERGANSER_API std::size_t moe_backward_workspace_size(const MoeBackwardArgs& args);
MERGANSER_API void moe_backward(const MoeBackwardArgs& args, const Context& context);

}  // namespace merganser
