#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/gemm.h"

// Products of float8_e4m3fn matrices with float32 scales, and the quantiser that makes both.
namespace merganser {

/// out = activation((a_scale a) (b_scale b) + bias), summed in float32.
///
/// A scale's shape tells what each of its entries covers. With K' = ceil(K / 128) and
/// N' = ceil(N / 128):
///
///     a_scale: one element; [..., M] or [..., M, 1]; or [..., M, K']
///     b_scale: one element; [N] or [1, N];           or [K', N']
///
/// Any two go together, except [..., M, K'] with a scale for each column.
struct ScaledGemmArgs {
  Tensor a;  ///< [..., M, K]. A GPU needs K contiguous, here and in b.
  Tensor b;  ///< [K, N]
  Tensor a_scale;
  Tensor b_scale;
  std::optional<Tensor> bias{};  ///< [N], of any floating dtype

  Tensor out;  ///< [..., M, N] in bfloat16, float16 or float32

  std::optional<Activation> activation{};
  bool transpose_b = false;  ///< b is [N, K]
  /// Whether b_scale is [N, 1] or [N', K']. By default it lies as b does.
  std::optional<bool> transpose_b_scale{};
  std::optional<std::string_view> tiling{};  ///< as in GemmArgs
  std::optional<std::string_view> implementation{};
  bool batch_invariant = false;  ///< as in GemmArgs
};

/// It needs no workspace.
MERGANSER_API void scaled_gemm(const ScaledGemmArgs& args, const Context& context);

/// Which elements of [..., M, K] share a scale, and so the shape of the scales.
enum class Granularity : std::uint8_t {
  tensor,  ///< all: no axes
  row,     ///< [..., M, 1]
  group,   ///< 128 of a row: [..., M, ceil(K / 128)]
  block,   ///< 128 x 128: [..., ceil(M / 128), ceil(K / 128)]
};

/// scale = max(largest magnitude / 448, 2^-126), and value = x / scale, rounded to nearest even.
/// A NaN or an infinity makes its scale NaN, and every value that shares it.
struct QuantizeFp8Args {
  Tensor x;  ///< [..., M, K] or [K]. In every operand, the axes before M must merge into one.

  Tensor values;  ///< like x, in float8_e4m3fn
  Tensor scales;  ///< float32

  Granularity granularity = Granularity::row;
  std::optional<std::string_view> implementation{};
};

MERGANSER_API std::size_t quantize_fp8_workspace_size(const QuantizeFp8Args& args);
MERGANSER_API void quantize_fp8(const QuantizeFp8Args& args, const Context& context);

}  // namespace merganser
