#include "gemm/grouped/sm80/config.h"

#include <algorithm>

namespace merganser::matmul::grouped {
namespace sm80 {
namespace {

// Up to this many rows in an average group, the weights' traffic decides the time.
constexpr int kFewRows = 48;

// A group may start in the middle of 16 bytes of an axis that is contiguous.
void allow_for_ragged(Plan& plan, bool ragged_k) {
  if (plan.a.major == (ragged_k ? Major::k : Major::mn)) plan.a.aligned = false;
  if (ragged_k && plan.b.major == Major::k) plan.b.aligned = false;
}

Plan dense_plan(const GroupedProduct& grouped, const Fusion& fusion, int multiprocessors) {
  Product product = paired(grouped.product, fusion);
  if (grouped.ragged_k) product.batches[1] = grouped.groups.count;
  Plan plan = matmul::sm80::make_plan(product, Tier::sm80, multiprocessors);
  allow_for_ragged(plan, grouped.ragged_k);
  return plan;
}

bool misfits_large_tile(const Plan& plan, const GroupedProduct& grouped) {
  return plan.size == TileSize::large &&
         (grouped.row_indices || !plan.a.aligned || !plan.b.aligned);
}

// With the smallest tile.
double most_tiles(const GroupedProduct& grouped) {
  using Shape = Small;
  const std::int64_t m = grouped.product.m;
  const std::int64_t groups = grouped.groups.count;
  const std::int64_t down = ceil_div<std::int64_t>(m, Shape::kRows);
  return static_cast<double>(grouped.ragged_k ? down * groups : down + std::min(groups, m)) *
         ceil_div(grouped.product.n, Shape::kColumns);
}

}  // namespace

bool is_empty(const GroupedProduct& grouped) {
  return grouped.product.empty() || (grouped.ragged_k && grouped.groups.count == 0);
}

GroupedPlan make_plan(const GroupedProduct& grouped, const Fusion& fusion, int multiprocessors) {
  Plan plan = dense_plan(grouped, fusion, multiprocessors);
  Product& product = plan.product;
  if (misfits_large_tile(plan, grouped)) plan.size = TileSize::medium;
  if (grouped.ragged_k) {
    for (Matrix* operand : {&product.a, &product.b})
      operand->stride[0] = operand->stride[kColumnAxis];
  } else if (product.tiling.rows == 0 && product.m / kFewRows <= grouped.groups.count) {
    plan.size = TileSize::small;
  }
  product.a_block_scale = {};
  return {.dense = plan,
          .a_block_scale = grouped.product.a_block_scale,
          .groups = grouped.groups,
          .gather = {.indices = grouped.row_indices,
                     .source_rows = grouped.source_rows,
                     .along_k = grouped.ragged_k,
                     .of_b = grouped.gathers_b},
          .ragged_k = grouped.ragged_k,
          .most_tiles = static_cast<int>(most_tiles(grouped))};
}

}  // namespace sm80

template <>
Refusal refusal<Tier::sm80>(const GroupedProduct& grouped, const Fusion& fusion) {
  using namespace sm80;
  const Product& product = grouped.product;
  if (Refusal refusal = matmul::refusal<Tier::sm80>(product, fusion)) return refusal;
  if (grouped.ragged_k && product.a.dtype == DType::float8_e4m3fn)
    return "needs bfloat16 or float16 operands to sum over a group, got float8_e4m3fn";
  if (const double tiles = most_tiles(grouped); tiles > Product::kMaxExtent)
    return concat("takes at most ", Product::kMaxExtent, " tiles, got ", tiles);
  if (product.tiling.rows != 0 && !is_empty(grouped) &&
      misfits_large_tile(dense_plan(grouped, fusion, 1), grouped))
    return "has only the tiles 128x128, 64x64 for this call";
  return {};
}

}  // namespace merganser::matmul::grouped
