#include "gemm/portable/plan.h"

#include <array>
#include <cmath>
#include <limits>

#include "gemm/refusals.h"

namespace merganser::matmul::portable {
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

Access access_to(const Matrix& operand, int rows, int depth) {
  const Major major = major_of(operand, rows, depth);
  if (major != Major::neither) return {major, as_stored(operand, major).rows_aligned(16)};
  const bool rows_are_closer =
      std::abs(operand.stride[kRowAxis]) < std::abs(operand.stride[kColumnAxis]);
  return {rows_are_closer ? Major::rows : Major::depth, false};
}

Refusal plan_refusal(const Product& product, Tier tier, Access b) {
  if (product.pairs_halves && product.b_block_scale && product.n % 64 != 0) {
    return concat("with block scales needs halves that are multiples of 32 wide, got ",
                  product.n / 2);
  }
  if (tier == Tier::sm80) return dtype_refusal(product);
  if (Refusal refusal = tma_refusal(product)) return refusal;
  if (product.k > 0 && !b.aligned)
    return "needs both halves of b to start at multiples of 16 bytes";
  return {};
}

}  // namespace

Plan make_plan(const Product& product, Tier tier, int multiprocessors) {
  const Access a = access_to(product.a, product.m, product.k);
  Access b = access_to(product.b, product.n, product.k);
  // The second half may start in the middle of 16 bytes.
  const bool halves_share_lines = product.pairs_halves && b.major == Major::rows;
  if (halves_share_lines && product.n % 16 != 0) b.aligned = false;
  if (Refusal refusal = plan_refusal(product, tier, b)) {
    throw Unsupported(concat("a matrix product ", *refusal));
  }

  const auto can_take = [&](TileSize size) {
    if (size == TileSize::large) {
      return tier == Tier::sm80 && a.aligned && b.aligned && size_of(product.a.dtype) == 2;
    }
    // Half of the small tile is less than the 64 rows that TMA then moves at once.
    return size == TileSize::medium || tier == Tier::sm80 || !halves_share_lines;
  };

  Candidate best = kCandidates[1];
  double least = std::numeric_limits<double>::infinity();
  for (const Candidate& tile : kCandidates) {
    if (!can_take(tile.size)) continue;
    const bool wanted = tile.rows == product.tiling.rows && tile.columns == product.tiling.columns;
    const double waves =
        std::ceil(TileOrder(product, tile.rows, tile.columns).count() / multiprocessors);
    const double cost = wanted ? 0 : waves * tile.rows * tile.columns / tile.speed;
    if (cost < least) {
      least = cost;
      best = tile;
    }
  }

  const TileOrder order(product, best.rows, best.columns);
  if (order.count() > Product::kMaxExtent) {
    throw Unsupported(concat("a matrix product may have at most ", Product::kMaxExtent,
                             " tiles, got ", order.count()));
  }
  return {.product = product, .a = a, .b = b, .size = best.size, .order = order};
}

}  // namespace merganser::matmul::portable
