#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Selection along the last axis of [..., N] tensors in bfloat16, float16 or float32. NaN is the
// largest value, the two zeros are equal, and ties go to the lower index.
//
// Operands of [..., N] are laid out as for the row operators, and those of [..., k] are contiguous.
// None of these operators needs a workspace.
namespace merganser {

struct TopKArgs {
  Tensor x;
  Tensor values;   ///< [..., k] in the dtype of x
  Tensor indices;  ///< [..., k] in int32

  std::int64_t k = 0;
  bool sorted = true;    ///< largest first; otherwise in any order, which a repeated call repeats
  bool softmax = false;  ///< the values become their own softmax
  std::optional<std::string_view> implementation{};
};

struct TopKBackwardArgs {
  Tensor grad_values;
  Tensor indices;                  ///< distinct within a row; one out of range is left out
  std::optional<Tensor> values{};  ///< given exactly when the forward pass took a softmax
  Tensor grad_x;

  std::int64_t columns = 0;  ///< N
  std::optional<std::string_view> implementation{};
};

MERGANSER_API void top_k(const TopKArgs& args, const Context& context);
MERGANSER_API void top_k_backward(const TopKBackwardArgs& args, const Context& context);

enum class Scoring : std::uint8_t { softmax, sigmoid, sqrt_softplus };

/// Chooses each token's k experts by score + bias, best first, and weights them by score.
struct RouteArgs {
  Tensor logits;                 ///< [..., E]
  std::optional<Tensor> bias{};  ///< [E]
  Tensor weights;                ///< [..., k] in float32
  Tensor expert_ids;             ///< [..., k] in int32

  std::int64_t k = 0;
  Scoring scoring = Scoring::softmax;
  /// Experts form this many equal runs, which are ranked by the sum of their best two. Those
  /// outside the best `top_groups` count as -inf.
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
  bool renormalize = true;  ///< divides by the chosen scores' sum + 1e-20
  double scale = 1;
  std::optional<std::string_view> implementation{};

  /// Both or neither, and then no bias or groups. A token's experts are its row of the table. With
  /// an id outside the table, or an entry that is no expert, it gets expert E and NaN weights.
  std::optional<Tensor> table{};      ///< [V, k]
  std::optional<Tensor> token_ids{};  ///< [...]
};

struct RouteBackwardArgs {
  Tensor logits;
  Tensor expert_ids;  ///< distinct within a row; one out of range is left out
  Tensor grad_weights;
  Tensor grad_logits;

  Scoring scoring = Scoring::softmax;
  bool renormalize = true;
  double scale = 1;
  std::optional<std::string_view> implementation{};
  bool repeats = false;  ///< a row of expert_ids may name an expert twice, as a table's may
};

MERGANSER_API void route(const RouteArgs& args, const Context& context);
MERGANSER_API void route_backward(const RouteBackwardArgs& args, const Context& context);

}  // namespace merganser
