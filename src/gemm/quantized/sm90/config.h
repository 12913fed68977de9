#pragma once

#include "gemm/mainloop/sm90/config.h"
#include "gemm/quantized/problem.h"

namespace merganser::matmul::quantized::sm90 {

using namespace matmul::sm90;

// A tile has 256 of the product's columns, and up to so many tokens.
inline constexpr int kTileColumns = 256;
inline constexpr int kFewTokens = 32;
inline constexpr int kManyTokens = 128;

// For each of those columns, in a stage.
inline constexpr int kStageCodeBytes = 64;

MERGANSER_HOST_DEVICE constexpr int tile_k_of(int bits) { return kStageCodeBytes * 8 / bits; }

inline int k_tiles_of(const QuantizedProduct& product) {
  return ceil_div(product.grouped.product.k, tile_k_of(bits_of(product.weight.format)));
}

// Whether rows that are rounded to float8 multiply as such, and not in 16 bits.
MERGANSER_API bool multiplies_in_float8(const QuantizedProduct& product);

// product.tiling if that is set.
MERGANSER_API Tiling choose_tiling(const QuantizedProduct& product, int multiprocessors,
                                   int max_cluster_blocks);

}  // namespace merganser::matmul::quantized::sm90
