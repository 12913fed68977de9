#include "gemm/mainloop/sm80/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "gemm/common/refusals.h"

namespace merganser::matmul {
namespace sm80 {
namespace {

struct Candidate {
  TileSize size;
  int rows;
  int columns;
  double speed;  // an estimate, from the bytes that it moves for each multiplication
};

constexpr auto kCandidates = std::to_array<Candidate>({
    {TileSize::large, Large::kRows, Large::kColumns, 1.0},
    {TileSize::medium, Medium::kRows, Medium::kColumns, 0.8},
    {TileSize::small, Small::kRows, Small::kColumns, 0.5},
});

Access access_to(const Matrix& operand, int rows, int k) {
  const Major major = major_of(operand, rows, k);
  if (major != Major::neither) {
    const Matrix stored = as_stored(operand, major);
    // A lone line has no padding, and memcheck counts all 16 bytes of a copy that is cut short.
    const std::int64_t line_bytes =
        std::int64_t{major == Major::k ? k : rows} * size_of(stored.dtype);
    const bool is_padded = stored.stride[kRowAxis] != 0 || line_bytes % 16 == 0;
    return {major, is_padded && stored.rows_aligned(16)};
  }
  const bool rows_are_closer =
      std::abs(operand.stride[kRowAxis]) < std::abs(operand.stride[kColumnAxis]);
  return {rows_are_closer ? Major::mn : Major::k, false};
}

Access access_to_a(const Product& product) { return access_to(product.a, product.m, product.k); }

Access access_to_b(const Product& product) {
  Access b = access_to(product.b, product.n, product.k);
  // The second half may start in the middle of 16 bytes.
  if (product.pairs_halves && b.major == Major::mn && product.n % 16 != 0) b.aligned = false;
  return b;
}

bool can_take(const Candidate& tile, const Product& product, Tier tier) {
  const Access b = access_to_b(product);
  if (tile.size == TileSize::large) {
    return tier == Tier::sm80 && access_to_a(product).aligned && b.aligned &&
           size_of(product.a.dtype) == 2;
  }
  // Half of the small tile is less than the panel of 64 rows that TMA would then move at once.
  return tile.size == TileSize::medium || tier == Tier::sm80 || !product.pairs_halves ||
         b.major == Major::k;
}

bool follows(const Candidate& tile, const Tiling& wanted) {
  return wanted.rows == 0 || (tile.rows == wanted.rows && tile.columns == wanted.columns &&
                              wanted.cluster_blocks() == 1);
}

Refusal tiling_refusal(const Product& product, Tier tier) {
  std::vector<std::string> names;
  for (const Candidate& tile : kCandidates) {
    if (!can_take(tile, product, tier)) continue;
    if (follows(tile, product.tiling)) return {};
    names.push_back(concat(tile.rows, "x", tile.columns));
  }
  return concat("has no clusters, and only the tiles ", join(names), " for this call");
}

}  // namespace

Refusal plan_refusal(const Product& product, Tier tier) {
  Fusion halves;
  if (product.pairs_halves) halves.gating = GateLayout::concat;
  if (Refusal refusal = tier == Tier::sm80 ? dtype_refusal(product) : tma_refusal(product, halves))
    return refusal;
  // A strip has one scale.
  const Matrix& scales = product.b_block_scale;
  if (product.pairs_halves && scales && scales.stride[kRowAxis] != 0 && product.n % 64 != 0) {
    return concat("needs halves with block scales to be multiples of 32 wide, got ", product.n / 2);
  }
  return product.tiling.rows == 0 ? Refusal() : tiling_refusal(product, tier);
}

Plan make_plan(const Product& product, Tier tier, int multiprocessors) {
  if (Refusal refusal = plan_refusal(product, tier))
    throw Unsupported(concat("a matrix product's kernel ", *refusal));

  const auto cost = [&](const Candidate& tile) {
    if (!can_take(tile, product, tier) || !follows(tile, product.tiling))
      return std::numeric_limits<double>::infinity();
    const double waves =
        std::ceil(TileScheduler(product, tile.rows, tile.columns).count() / multiprocessors);
    return waves * tile.rows * tile.columns / tile.speed;
  };
  const Candidate best = std::ranges::min(kCandidates, {}, cost);
  const TileScheduler scheduler(product, best.rows, best.columns);
  if (scheduler.count() > Product::kMaxExtent) {
    throw Unsupported(concat("a matrix product may have at most ", Product::kMaxExtent,
                             " tiles, got ", scheduler.count()));
  }
  return {.product = product,
          .a = access_to_a(product),
          .b = access_to_b(product),
          .size = best.size,
          .scheduler = scheduler};
}

}  // namespace sm80

template <>
Refusal refusal<Tier::sm80>(const Product& product, const Fusion& fusion) {
  return sm80::plan_refusal(sm80::paired(product, fusion), Tier::sm80);
}

template <>
Refusal refusal<Tier::sm120>(const Product& product, const Fusion& fusion) {
  return sm80::plan_refusal(sm80::paired(product, fusion), Tier::sm120);
}

}  // namespace merganser::matmul
