#include "experts/portable/plan.h"

#include <algorithm>

namespace merganser::experts {
namespace portable {
namespace {

namespace dense = matmul::portable;
using dense::TileSize;
using matmul::Major;

// Up to this many rows in an average group, the weights' traffic decides the time.
constexpr int kFewRows = 48;

bool cuts_depth(const GroupedProduct& grouped) { return grouped.cut == GroupedProduct::Cut::depth; }

// A group may start in the middle of 16 bytes of an axis that is contiguous.
void allow_for_cut(dense::Plan& plan, bool depth) {
  if (plan.a.major == (depth ? Major::depth : Major::rows)) plan.a.aligned = false;
  if (depth && plan.b.major == Major::depth) plan.b.aligned = false;
}

dense::Plan dense_plan(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                       int multiprocessors) {
  matmul::Product product = dense::paired(grouped.product, fusion);
  if (cuts_depth(grouped)) product.batches[1] = grouped.groups.count;
  dense::Plan plan = dense::make_plan(product, Tier::sm80, multiprocessors);
  allow_for_cut(plan, cuts_depth(grouped));
  return plan;
}

bool misfits_large_tile(const dense::Plan& plan, const GroupedProduct& grouped) {
  return plan.size == TileSize::large &&
         (grouped.row_indices || !plan.a.aligned || !plan.b.aligned);
}

// With the smallest tile.
double most_tiles(const GroupedProduct& grouped) {
  using Shape = dense::Small;
  const std::int64_t m = grouped.product.m;
  const std::int64_t groups = grouped.groups.count;
  const std::int64_t down = ceil_div<std::int64_t>(m, Shape::kRows);
  return static_cast<double>(cuts_depth(grouped) ? down * groups : down + std::min(groups, m)) *
         ceil_div(grouped.product.n, Shape::kColumns);
}

}  // namespace

bool is_empty(const GroupedProduct& grouped) {
  return grouped.product.empty() || (cuts_depth(grouped) && grouped.groups.count == 0);
}

GroupedPlan make_plan(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                      int multiprocessors) {
  dense::Plan plan = dense_plan(grouped, fusion, multiprocessors);
  matmul::Product& product = plan.product;
  if (misfits_large_tile(plan, grouped)) plan.size = TileSize::medium;
  if (cuts_depth(grouped)) {
    for (matmul::Matrix* operand : {&product.a, &product.b})
      operand->stride[0] = operand->stride[matmul::kColumnAxis];
  } else if (product.tiling.rows == 0 && product.m / kFewRows <= grouped.groups.count) {
    plan.size = TileSize::small;
  }
  product.a_block_scale = {};
  return {.dense = plan,
          .a_block_scale = grouped.product.a_block_scale,
          .groups = grouped.groups,
          .selection = {.indices = grouped.row_indices,
                        .source_rows = grouped.source_rows,
                        .along_depth = cuts_depth(grouped),
                        .of_b = grouped.gathers_b},
          .cuts_depth = cuts_depth(grouped),
          .most_tiles = static_cast<int>(most_tiles(grouped))};
}

}  // namespace portable

template <>
Refusal refusal<Tier::sm80>(const GroupedProduct& grouped, const matmul::Fusion& fusion) {
  using namespace portable;
  const matmul::Product& product = grouped.product;
  if (Refusal refusal = matmul::refusal<Tier::sm80>(product, fusion)) return refusal;
  if (cuts_depth(grouped) && product.a.dtype == DType::float8_e4m3fn)
    return "needs bfloat16 or float16 operands to sum over a group, got float8_e4m3fn";
  if (const double tiles = most_tiles(grouped); tiles > matmul::Product::kMaxExtent)
    return concat("takes at most ", matmul::Product::kMaxExtent, " tiles, got ", tiles);
  if (product.tiling.rows != 0 && !is_empty(grouped) &&
      misfits_large_tile(dense_plan(grouped, fusion, 1), grouped))
    return "has only the tiles 128x128, 64x64 for this call";
  return {};
}

}  // namespace merganser::experts
