#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Moving the rows of a mixture-of-experts layer to their experts and back. A token has K slots,
// each for one expert, and a slot that is kept has one row in the experts' order.
//
// Indices are int32 or int64. A negative one is padding, and names nothing. One that is too large
// makes whatever it would have read NaN, and MERGANSER_CHECK=1 reports it. The axes written "..."
// must merge into one, and so must all axes of indices and weights. Sums are in float32, in the
// order of the slots.
namespace merganser {

/// A stable sort of the slots by expert. The outputs are int32.
struct SortByExpertArgs {
  Tensor expert_ids;  ///< [..., K]

  Tensor token_of_row;  ///< [S], for S slots in all. It is -1 past the rows of the kept slots.
  Tensor row_of_slot;   ///< [..., K]. It is -1 for a negative id, and 2^31 - 1 for one too large.
  Tensor group_sizes;   ///< [num_experts]

  std::int64_t num_experts = 0;  ///< at most 4096
  std::optional<std::string_view> implementation{};
};

MERGANSER_API std::size_t sort_by_expert_workspace_size(const SortByExpertArgs& args);
MERGANSER_API void sort_by_expert(const SortByExpertArgs& args, const Context& context);

/// out[i] = x[indices[i]], or zeros for padding. Its gradient is scatter_rows.
struct GatherRowsArgs {
  Tensor x;        ///< [N, D]
  Tensor indices;  ///< [...]

  Tensor out;  ///< [..., D] in x's dtype

  std::optional<std::string_view> implementation{};
};

/// It needs no workspace.
MERGANSER_API void gather_rows(const GatherRowsArgs& args, const Context& context);

/// out[n] = the sum of the x[i] with indices[i] = n. Its gradient is gather_rows.
struct ScatterRowsArgs {
  Tensor x;        ///< [..., D]
  Tensor indices;  ///< [...]

  Tensor out;  ///< [num_rows, D] in x's dtype

  std::int64_t num_rows = 0;
  std::optional<std::string_view> implementation{};
};

MERGANSER_API std::size_t scatter_rows_workspace_size(const ScatterRowsArgs& args);
MERGANSER_API void scatter_rows(const ScatterRowsArgs& args, const Context& context);

struct CombineRowsCommon {
  Tensor row_of_slot;               ///< [..., K]
  std::optional<Tensor> weights{};  ///< [..., K], of any floating dtype; ones if absent
  /// [N], as sort_by_expert gives it. It promises that no two slots name one row, and is negative
  /// for just the rows that none names. The backward pass then needs no sort. Where the maps
  /// disagree, a row's gradient is right or NaN.
  std::optional<Tensor> token_of_row{};

  std::optional<std::string_view> implementation{};
};

/// out[t] = the sum over j of weights[t, j] y[row_of_slot[t, j]].
struct CombineRowsArgs : CombineRowsCommon {
  Tensor y;  ///< [N, D]

  Tensor out;  ///< [..., D] in y's dtype
};

/// It needs no workspace.
MERGANSER_API void combine_rows(const CombineRowsArgs& args, const Context& context);

struct CombineRowsBackwardArgs : CombineRowsCommon {
  Tensor grad_out;            ///< [..., D]
  std::optional<Tensor> y{};  ///< only grad_weights needs it

  std::optional<Tensor> grad_y{};        ///< [num_rows, D] in grad_out's dtype
  std::optional<Tensor> grad_weights{};  ///< [..., K], of any floating dtype

  std::int64_t num_rows = 0;
};

MERGANSER_API std::size_t combine_rows_backward_workspace_size(const CombineRowsBackwardArgs& args);
MERGANSER_API void combine_rows_backward(const CombineRowsBackwardArgs& args,
                                         const Context& context);

}  // namespace merganser
