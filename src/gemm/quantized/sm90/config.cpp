#include "gemm/quantized/sm90/config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "gemm/common/refusals.h"
#include "gemm/grouped/sm90/config.h"
#include "gemm/mainloop/sm90/cost_model.h"

namespace merganser::matmul::quantized {
namespace sm90 {
namespace {

constexpr std::array kSplitCounts{1, 2, 3, 4, 6, 8};

// In microseconds on Hopper, but for what all tilings share.
double cost_of(const QuantizedProduct& product, const Tiling& tiling, int multiprocessors) {
  constexpr double kDecoding = 0.68;     // a K tile
  constexpr double kMma = 5.4e-5;        // a K tile, for each token and column of K
  constexpr double kByte = 3.3e-7;       // from memory
  constexpr double kTile = 3;            // its prologue and epilogue
  constexpr double kSplit = 0.35;        // each block of a cluster
  constexpr double kSplitToken = 0.025;  // each token's row of partial sums
  const Product& p = product.grouped.product;
  const double tiles = 1.0 * ceil_div(p.m, tiling.rows) * ceil_div(p.n, kTileColumns);
  const double waves = std::ceil(tiles / resident_clusters(tiling.splits, multiprocessors));
  const int tokens = std::min(p.m, tiling.rows) <= tiling.rows / 2 ? tiling.rows / 2 : tiling.rows;
  const double k_tile = kDecoding + kMma * tokens * size_of(p.a.dtype) / 2 *
                                        tile_k_of(bits_of(product.weight.format));
  const double compute = waves * ceil_div(k_tiles_of(product), tiling.splits) * k_tile;
  const double splitting = tiling.splits > 1 ? kSplit * tiling.splits + kSplitToken * tokens : 0;
  return std::max(compute, kByte * product.weight.rows * product.weight.row_bytes()) +
         waves * (kTile + splitting);
}

Refusal tiling_refusal(const QuantizedProduct& product) {
  const Product& p = product.grouped.product;
  const Tiling& wanted = p.tiling;
  if (wanted.rows == 0) return {};
  if ((wanted.rows != kFewTokens && wanted.rows != kManyTokens) || wanted.columns != kTileColumns ||
      wanted.multicast_blocks() > 1)
    return "has the tiles 32x256 and 128x256 for a quantised weight, and no multicast";
  if (product.transposed && wanted.rows == kFewTokens)
    return "has only the tile 128x256 for a gradient";
  if (wanted.splits > 1 && (!product.is_dense() || wanted.splits > k_tiles_of(product)))
    return "splits K only in a dense product, and into whole K tiles";
  return {};
}

Refusal weight_refusal(const PackedWeight& weight, bool halves) {
  // A box of scales, or of zero points, starts at a multiple of 16 bytes.
  const int multiple = (halves ? 2 : 1) * 16 / (weight.zeros ? 1 : size_of(weight.scales.dtype));
  if (weight.rows % multiple != 0)
    return concat("needs the weight's rows to be a multiple of ", multiple, ", got ", weight.rows);
  if (tma_can_address(weight.codes) && tma_can_address(weight.scales) &&
      (!weight.zeros || tma_can_address(weight.zeros)))
    return {};
  return "needs a packed weight whose tensors' rows are aligned to 16 bytes";
}

// Whether the short tile holds a group. The host cannot see them, so it goes by their mean size.
bool has_few_tokens(const QuantizedProduct& product) {
  constexpr int kMostMeanRows = 28;
  const Product& p = product.grouped.product;
  if (p.tiling.rows != 0) return p.tiling.rows == kFewTokens;
  return product.is_dense() ? p.m <= kFewTokens
                            : p.m / kMostMeanRows <= product.grouped.groups.count;
}

bool has_only_tall_tile(const QuantizedProduct& product) {
  return product.transposed || product.grouped.product.a.dtype == DType::float8_e4m3fn;
}

struct Estimate {
  Tiling tiling;
  double microseconds = std::numeric_limits<double>::infinity();
};

// For a dense product.
Estimate cheapest(const QuantizedProduct& product, std::span<const int> split_counts,
                  int multiprocessors, int max_cluster_blocks) {
  Estimate best;
  for (const int rows : {kFewTokens, kManyTokens}) {
    if (has_only_tall_tile(product) && rows == kFewTokens) continue;
    for (const int splits : split_counts) {
      if (splits > std::min(max_cluster_blocks, k_tiles_of(product))) break;
      const Tiling tiling{.rows = rows, .columns = kTileColumns, .splits = splits};
      if (const double cost = cost_of(product, tiling, multiprocessors); cost < best.microseconds)
        best = {tiling, cost};
    }
  }
  return best;
}

// The tile is so wide that few rows need a split to fill the card. This is one count for every
// batch: the best for a small one, of those that cost a large one little.
int invariant_splits(QuantizedProduct product, int multiprocessors) {
  constexpr int kSmallBatch = 16;
  constexpr int kLargeBatch = 8192;
  constexpr double kLeastSpeedup = 1.2;   // of the small batch, over fewer splits
  constexpr double kMostSlowdown = 1.25;  // of the large one, against none
  const auto cost = [&](int rows, int splits) {
    product.grouped.product.m = rows;
    return cheapest(product, std::array{splits}, multiprocessors, kMaxClusterBlocks).microseconds;
  };
  int best = 1;
  for (const int splits : kSplitCounts) {
    if (kLeastSpeedup * cost(kSmallBatch, splits) <= cost(kSmallBatch, best) &&
        cost(kLargeBatch, splits) <= kMostSlowdown * cost(kLargeBatch, 1))
      best = splits;
  }
  return best;
}

}  // namespace

bool multiplies_in_float8(const QuantizedProduct& product) {
  const Product& p = product.grouped.product;
  // A few tokens wait for the weight, whatever their dtype.
  return (p.batch_invariant && p.tiling.rows == 0) || !has_few_tokens(product);
}

Tiling choose_tiling(const QuantizedProduct& product, int multiprocessors, int max_cluster_blocks) {
  const Product& p = product.grouped.product;
  if (p.tiling.splits > max_cluster_blocks) {
    throw Unsupported(concat("sm90 has clusters of at most ", max_cluster_blocks,
                             " blocks here, and the tiling needs ", p.tiling.splits));
  }
  if (p.tiling.rows != 0) return p.tiling;
  if (!product.is_dense()) {
    const bool is_short = !has_only_tall_tile(product) && has_few_tokens(product);
    return {is_short ? kFewTokens : kManyTokens, kTileColumns};
  }
  if (!p.batch_invariant)
    return cheapest(product, kSplitCounts, multiprocessors, max_cluster_blocks).tiling;
  const std::array fixed{std::min(invariant_splits(product, multiprocessors), max_cluster_blocks)};
  return cheapest(product, fixed, multiprocessors, max_cluster_blocks).tiling;
}

}  // namespace sm90

template <>
Refusal refusal<Tier::sm90>(const QuantizedProduct& product, const Fusion& fusion) {
  const grouped::GroupedProduct& grouped = product.grouped;
  const Product& p = grouped.product;
  if (p.a.dtype == DType::float32) return dtype_refusal(p);
  if (Refusal refusal = sm90::tiling_refusal(product)) return refusal;
  if (p.empty()) return {};
  if (p.k == 0) return "needs K to be above 0";
  if (major_of(p.a, p.m, p.k) != Major::k || !tma_can_address(as_stored(p.a, Major::k)))
    return "needs the rows of x to be contiguous, and aligned to 16 bytes";
  if (Refusal refusal = grouped::sm90::layout_refusal(grouped)) return refusal;
  const Tiling smallest{.rows = sm90::kFewTokens, .columns = sm90::kTileColumns};
  if (grouped::sm90::most_units(grouped, smallest) * sm90::kMaxClusterBlocks > Product::kMaxExtent)
    return "cannot number so many tiles";
  if (grouped.groups.count == 0) return {};
  return sm90::weight_refusal(product.weight, fusion.pairs_halves());
}

}  // namespace merganser::matmul::quantized
