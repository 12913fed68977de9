#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/rowwise.h"
#include "merganser/tensor.h"

// The cross entropy of x weight^T: T tokens of width D, and V classes.
namespace merganser {

/// The order of the weight's axes, and of its gradient's.
enum class HeadLayout : std::uint8_t { vd, dv };

/// The columns of LinearCrossEntropyCommon::logit_gradient.
constexpr std::int64_t padded_classes(std::int64_t classes) { return (classes + 63) / 64 * 64; }

/// What the forward and backward passes both take.
struct LinearCrossEntropyCommon {
  Tensor x;       ///< [..., D]; the leading axes of this and of other operands must merge into one
  Tensor weight;  ///< [V, D] or [D, V], in the dtype of x; float32 only on the CPU
  Tensor target;  ///< [...], int32 or int64; one out of range gives a NaN loss
  std::optional<Tensor> class_weight{};  ///< [V]

  HeadLayout weight_layout = HeadLayout::vd;
  /// The most tokens whose logits the workspace holds. They never take more than 1 GiB of it.
  std::optional<std::int64_t> chunk_size{};

  /// As in CrossEntropyCommon.
  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
  std::optional<double> softcap{};
  double z_loss = 0;
  std::optional<std::string_view> implementation{};

  /// The forward pass writes those that are given, and the backward pass reads them. Give either:
  ///
  /// - logit_gradient and row_scale, if there is room. It is the fastest way to train.
  /// - The early form of each gradient that is wanted. This needs a sum or a mean.
  /// - None. That is all that the loss needs, and a backward pass then finds the logits again.
  std::optional<Tensor> logit_gradient{};     ///< [T, padded_classes(V)], contiguous, as x in dtype
  std::optional<Tensor> row_scale{};          ///< [T], float32
  std::optional<Tensor> early_grad_x{};       ///< float32, for a grad_loss of 1
  std::optional<Tensor> early_grad_weight{};  ///< likewise
};

struct LinearCrossEntropyArgs : LinearCrossEntropyCommon {
  Tensor loss;  ///< float32; [...] with Reduction::none, else a scalar
};

struct LinearCrossEntropyBackwardArgs : LinearCrossEntropyCommon {
  Tensor grad_loss;
  /// One that is left out costs nothing.
  std::optional<Tensor> grad_x{};
  std::optional<Tensor> grad_weight{};
};

MERGANSER_API void linear_cross_entropy(const LinearCrossEntropyArgs& args, const Context& context);
MERGANSER_API std::size_t linear_cross_entropy_workspace_size(const LinearCrossEntropyArgs& args);

MERGANSER_API void linear_cross_entropy_backward(const LinearCrossEntropyBackwardArgs& args,
                                                 const Context& context);
MERGANSER_API std::size_t linear_cross_entropy_backward_workspace_size(
    const LinearCrossEntropyBackwardArgs& args);

}  // namespace merganser
