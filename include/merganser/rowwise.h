#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Operators on the last axis of [..., N] tensors in bfloat16, float16 or float32. They compute in
// float32. On a GPU the last axis must be contiguous. The one before may have any stride, and those
// before that must merge into one.
namespace merganser {

struct SoftmaxArgs {
  Tensor x;
  Tensor out;  ///< the shape and dtype of x
  std::optional<std::string_view> implementation{};
};

struct SoftmaxBackwardArgs {
  Tensor out;  ///< of the forward pass
  Tensor grad_out;
  Tensor grad_x;
  std::optional<std::string_view> implementation{};
};

/// Neither needs a workspace.
MERGANSER_API void softmax(const SoftmaxArgs& args, const Context& context);
MERGANSER_API void softmax_backward(const SoftmaxBackwardArgs& args, const Context& context);

enum class GateActivation : std::uint8_t { silu, sigmoid };

/// out = (norm(x + residual) * (weight + weight_offset) + bias) * activation(gate).
/// Each tensor has a dtype of its own.
struct NormArgs {
  Tensor x;
  std::optional<Tensor> weight{};  ///< [N], or [H, N] for an x of [..., H, N]
  std::optional<Tensor> bias{};    ///< likewise
  std::optional<Tensor> residual{};
  std::optional<Tensor> gate{};

  Tensor out;
  std::optional<Tensor> residual_out{};  ///< x + residual; given exactly when residual is
  /// Both or neither, as [...] in float32: each row's mean (0 for RMSNorm), and what it was scaled
  /// by.
  std::optional<Tensor> mean{};
  std::optional<Tensor> inverse_deviation{};

  double eps = 1e-6;
  double weight_offset = 0;
  GateActivation gate_activation = GateActivation::silu;
  std::optional<std::string_view> implementation{};
  bool batch_invariant = false;  ///< a row's bits do not depend on the other rows
};

struct NormBackwardArgs {
  Tensor x;  ///< what was normalised: residual_out, if there was a residual
  std::optional<Tensor> weight{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> gate{};
  Tensor grad_out;
  std::optional<Tensor> grad_residual_out{};
  std::optional<Tensor> inverse_deviation{};  ///< of the forward pass; if given, eps is not used

  Tensor grad_x;
  std::optional<Tensor> grad_residual{};  ///< grad_x again, for a residual of another dtype
  std::optional<Tensor> grad_weight{};    ///< each of these is given exactly when its input is
  std::optional<Tensor> grad_bias{};
  std::optional<Tensor> grad_gate{};

  double eps = 1e-6;
  double weight_offset = 0;
  GateActivation gate_activation = GateActivation::silu;
  std::optional<std::string_view> implementation{};
  bool batch_invariant = false;
};

/// Neither needs a workspace.
MERGANSER_API void rms_norm(const NormArgs& args, const Context& context);
MERGANSER_API void layer_norm(const NormArgs& args, const Context& context);

/// What shares a scale.
enum class ScaleScope : std::uint8_t { row, group };

/// What quantize_fp8 would make of an operator's result, [..., N] in the dtype of its first input.
struct QuantizedResult {
  Tensor values;  ///< [..., N], float8_e4m3fn
  Tensor scales;  ///< float32: [..., 1], or for groups [..., ceil(N / 128)]
  ScaleScope quantize = ScaleScope::row;
  bool power_of_two_scales = false;  ///< each scale is first rounded up to a power of two
  /// One float32, for ScaleScope::row: it is then every row's scale, and values saturate.
  std::optional<Tensor> static_scale{};
};

/// The other members are as in NormArgs.
struct QuantizedNormArgs : QuantizedResult {
  Tensor x;
  std::optional<Tensor> weight{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> residual{};
  std::optional<Tensor> gate{};
  std::optional<Tensor> residual_out{};

  double eps = 1e-6;
  double weight_offset = 0;
  GateActivation gate_activation = GateActivation::silu;
  std::optional<std::string_view> implementation{};
  bool batch_invariant = false;
};

/// On a GPU, an N that is a multiple of 8, up to 16384, takes one launch and no workspace. Its rows
/// must then be aligned to 16 bytes.
MERGANSER_API void rms_norm_quantized(const QuantizedNormArgs& args, const Context& context);
MERGANSER_API std::size_t rms_norm_quantized_workspace_size(const QuantizedNormArgs& args);

MERGANSER_API void rms_norm_backward(const NormBackwardArgs& args, const Context& context);
MERGANSER_API void layer_norm_backward(const NormBackwardArgs& args, const Context& context);
/// Bytes of workspace that either backward pass needs on a GPU.
MERGANSER_API std::size_t norm_backward_workspace_size(const NormBackwardArgs& args);

enum class Reduction : std::uint8_t { none, sum, mean };

/// What the forward and backward passes of the loss both take.
struct CrossEntropyCommon {
  Tensor logits;                   ///< [..., N]
  Tensor target;                   ///< [...], int32 or int64; one out of range gives a NaN loss
  std::optional<Tensor> weight{};  ///< [N], of each class

  std::int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
  double label_smoothing = 0;
  std::optional<double> softcap{};  ///< logits become softcap * tanh(logits / softcap)
  double z_loss = 0;                ///< adds z_loss * log_sum_exp^2 for each row that counts
  std::optional<std::string_view> implementation{};

  /// float32. The forward pass writes these three, and the backward pass reads them.
  Tensor log_sum_exp;  ///< [...]; 0 for a row that is ignored
  Tensor row_weight;   ///< [...]
  Tensor divisors;     ///< [2]
};

struct CrossEntropyArgs : CrossEntropyCommon {
  Tensor loss;  ///< float32; [...] with Reduction::none, else a scalar
};

struct CrossEntropyInPlaceBackwardArgs : CrossEntropyCommon {
  Tensor grad_loss;
};

struct CrossEntropyBackwardArgs : CrossEntropyInPlaceBackwardArgs {
  Tensor grad_logits;
};

MERGANSER_API void cross_entropy(const CrossEntropyArgs& args, const Context& context);
MERGANSER_API std::size_t cross_entropy_workspace_size(const CrossEntropyArgs& args);
/// It needs no workspace.
MERGANSER_API void cross_entropy_backward(const CrossEntropyBackwardArgs& args,
                                          const Context& context);

/// The same pair for training with no second tensor of the logits' size. After both, `logits`
/// holds its gradient; between them, its contents are unspecified. They read and write the logits
/// once in all if these are not float16 and grad_loss is 1. The workspace is cross_entropy's.
MERGANSER_API void cross_entropy_in_place(const CrossEntropyArgs& args, const Context& context);
MERGANSER_API void cross_entropy_in_place_backward(const CrossEntropyInPlaceBackwardArgs& args,
                                                   const Context& context);

}  // namespace merganser
