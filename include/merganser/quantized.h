#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/gemm.h"

// Weights of 4 and 8 bits, and products with them. With G columns to a scale,
//
//     W[n, k] = (decode(code[n, k]) - zero[n, k / G]) scale[n, k / G] tensor_scale
//
// The axes written "..." must merge into one.
namespace merganser {

/// A scale of uint8 s means 2^(s - 127), and 255 means NaN.
enum class WeightFormat : std::uint8_t {
  int4,  ///< 0 to 15, less a zero point that defaults to 8. Floating scales; G is 32, 64, 128 or K.
  mxfp4,  ///< e2m1. Scales of uint8; G is 32.
  nvfp4,  ///< e2m1. Scales of float8_e4m3fn; G is 16.
  int8,   ///< Floating scales, or uint8; G is a multiple of 32, or K.
  fp8,    ///< float8_e4m3fn, with scales as for int8
};

/// What a product with a quantised weight rounds its activations to.
enum class Precision : std::uint8_t {
  fp8,  ///< as `quantize_fp8` does by rows. It needs int4 with groups of a multiple of 128.
};

/// A weight of [..., N, K], as pack_weight or quantize_weight wrote it. The order of the codes may
/// change between releases. P is K rounded up to a multiple of 32.
struct QuantizedWeight {
  Tensor codes;   ///< [..., N, P / 2] or [..., N, P] in uint8, with rows aligned to 16 bytes
  Tensor scales;  ///< [..., K / G, N]
  std::optional<Tensor> zeros{};         ///< like the scales, in uint8
  std::optional<Tensor> tensor_scale{};  ///< one element or [...], in float32
  WeightFormat format = WeightFormat::int4;
  std::int64_t padding = 0;  ///< P - K
};

/// From a checkpoint's tensors. A zero point above 127 makes its scale NaN.
struct PackWeightArgs {
  /// [..., N, K / 2] in uint8, with the low nibble first; or [..., N, K] in int8 or float8_e4m3fn
  Tensor codes;
  Tensor scales;                         ///< [..., N, K / G]
  std::optional<Tensor> zeros{};         ///< like the scales, in uint8, for int4
  std::optional<Tensor> tensor_scale{};  ///< It is only checked, for it needs no packing.

  Tensor packed_codes;
  Tensor packed_scales;  ///< in the dtype of the scales
  std::optional<Tensor> packed_zeros{};

  WeightFormat format = WeightFormat::int4;
  std::optional<std::string_view> implementation{};
};

/// Rounds to nearest even, and packs. A NaN or an infinity makes its scale NaN.
struct QuantizeWeightArgs {
  Tensor weight;  ///< [..., N, K], of any floating dtype

  Tensor codes;
  Tensor scales;  ///< for int4 in the weight's dtype, and for int8 and fp8 in float32
  std::optional<Tensor> tensor_scale{};  ///< [...], for nvfp4 alone

  WeightFormat format = WeightFormat::int4;
  std::int64_t groups = 1;  ///< K / G
  std::optional<std::string_view> implementation{};
};

struct DequantizeWeightArgs : QuantizedWeight {
  Tensor out;  ///< [..., N, K], of any floating dtype
  std::optional<std::string_view> implementation{};
};

MERGANSER_API void pack_weight(const PackWeightArgs& args, const Context& context);
MERGANSER_API std::size_t quantize_weight_workspace_size(const QuantizeWeightArgs& args);
MERGANSER_API void quantize_weight(const QuantizeWeightArgs& args, const Context& context);
MERGANSER_API void dequantize_weight(const DequantizeWeightArgs& args, const Context& context);

/// With group_sizes, the weight is [E, N, K], x has two axes and the rest is as in `grouped_gemm`.
/// Without, the weight is [N, K], as in `linear` and `gated_linear`. Two calls make an `mlp`.
struct QuantizedGemmCommon : QuantizedWeight {
  std::optional<Tensor> group_sizes{};  ///< [E]
  std::optional<Tensor> bias{};         ///< [N] or [E, N], of any floating dtype

  std::optional<Activation> activation{};
  std::optional<GateLayout> gate_layout{};
  std::optional<double> gate_limit{};  ///< as in GemmArgs
  std::optional<std::string_view> implementation{};
  bool batch_invariant = false;  ///< as in GemmArgs
};

/// out = activation(x W^T + bias). The outputs are of any floating dtype.
struct QuantizedGemmArgs : QuantizedGemmCommon {
  Tensor x;                             ///< [..., K]
  std::optional<Tensor> row_indices{};  ///< only with group_sizes

  Tensor out;                                ///< [..., N], or with a gate [..., N / 2]
  std::optional<Tensor> pre_activation{};    ///< [..., N], for the backward pass
  std::optional<std::string_view> tiling{};  ///< as in GemmArgs
  std::optional<Precision> precision{};
};

/// Only the gradients that are given are computed. After a call with row_indices, grad_x is that of
/// the gathered rows, which `scatter_rows` adds up.
struct QuantizedGemmBackwardArgs : QuantizedGemmCommon {
  Tensor grad_out;                         ///< in x's dtype
  std::optional<Tensor> pre_activation{};  ///< needed with an activation or a gate

  std::optional<Tensor> grad_x{};  ///< in x's dtype
  std::optional<Tensor> grad_bias{};
};

MERGANSER_API std::size_t quantized_gemm_workspace_size(const QuantizedGemmArgs& args);
MERGANSER_API void quantized_gemm(const QuantizedGemmArgs& args, const Context& context);
MERGANSER_API std::size_t quantized_gemm_backward_workspace_size(
    const QuantizedGemmBackwardArgs& args);
MERGANSER_API void quantized_gemm_backward(const QuantizedGemmBackwardArgs& args,
                                           const Context& context);

}  // namespace merganser
