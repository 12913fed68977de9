#pragma once

#include <cstdint>
#include <optional>

#include "gemm/common/product.h"

// What the tcgen05 kernel and its refusals must agree on.
namespace merganser::matmul::sm100 {

// The tile of a pair of blocks, which multiply as one and each keep half of its rows.
inline constexpr int kTileRows = 256;
inline constexpr int kTileColumns = 256;
inline constexpr int kTileK = 64;
inline constexpr int kClusterBlocks = 2;

// The 16-bit elements in TMA's 16 bytes.
inline constexpr int kAlignment = 8;

// CUTLASS has one batch axis.
inline std::int64_t batch_count(const Product& p) {
  return std::int64_t{p.batches[0]} * p.batches[1];
}

// The stride of that axis, if one stride can walk both of the matrix's own.
inline std::optional<std::int64_t> batch_stride(const Matrix& matrix, const Product& p) {
  if (p.batches[1] == 1) return p.batches[0] == 1 ? 0 : matrix.stride[0];
  if (p.batches[0] != 1 && matrix.stride[0] != p.batches[1] * matrix.stride[1]) return {};
  return matrix.stride[1];
}

}  // namespace merganser::matmul::sm100
