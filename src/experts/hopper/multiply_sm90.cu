#include <utility>

#include "device/launch.cuh"
#include "experts/hopper/fitted_tile.cuh"
#include "experts/hopper/fixed_tile.cuh"
#include "experts/hopper/kernel.cuh"
#include "experts/hopper/tilings.h"

namespace merganser::experts {
namespace hopper {
namespace {

using matmul::Major;
using matmul::Matrix;
using matmul::Product;

// An operand that the groups cut, as it lies in memory.
struct GroupedRows {
  Matrix stored;
  int columns;
};

GroupedRows grouped_rows(const GroupedProduct& grouped, Gathered operand) {
  const Product& p = grouped.product;
  if (grouped.cut == GroupedProduct::Cut::rows) return {as_stored(p.a, Major::depth), p.k};
  return operand == Gathered::a ? GroupedRows{as_stored(p.a, Major::rows), p.m}
                                : GroupedRows{as_stored(p.b, Major::rows), p.n};
}

Gather gather_for(const GroupedProduct& grouped) {
  if (!grouped.row_indices)
    return {.operand = Gathered::neither, .source_rows = grouped.groups.rows};
  const Gathered operand = grouped.gathers_b ? Gathered::b : Gathered::a;
  const auto [stored, columns] = grouped_rows(grouped, operand);
  return {
      .operand = operand,
      .indices = grouped.row_indices,
      .source_rows = grouped.source_rows,
      .data = static_cast<const char*>(stored.data),
      .row_step = static_cast<unsigned>(stored.stride[matmul::kRowAxis] * size_of(stored.dtype)),
      .row_bytes = columns * size_of(stored.dtype)};
}

template <typename B>
void launch(const GroupedProduct& grouped, const matmul::Fusion& fusion, const Tiling& tiling,
            const Context& context) {
  Product p = grouped.product;
  p.batches[kGroupAxis] = std::max(grouped.groups.count, 1);
  const bool cuts_depth = grouped.cut == GroupedProduct::Cut::depth;
  const Gather gather = gather_for(grouped);
  const dense::Boxes weights(p, p.b,
                             {.rows = p.n,
                              .tile_rows = B::kColumns,
                              .shared = tiling.sharers() > 1,
                              .halves = p.pairs_halves});
  const auto map = [&](Gathered operand) -> CUtensorMap {
    if (p.k == 0 || grouped.groups.count == 0 || operand == gather.operand) return {};
    if (operand == Gathered::b && !cuts_depth) return weights.map(p, p.b, p.n);
    const auto [stored, columns] = grouped_rows(grouped, operand);
    return window_map(stored, grouped.groups.rows, columns, B::kBoxRows);
  };

  const int resident = device_info(context.device).multiprocessors / tiling.sharers();
  const std::int64_t units = most_units(grouped, tiling);
  const bool claims = units > resident;
  if (claims) {
    gpu::check(cudaMemsetAsync(context.workspace, 0, sizeof(int),
                               static_cast<cudaStream_t>(context.stream)),
               "clearing a counter");
  }
  const int clusters = static_cast<int>(std::clamp<std::int64_t>(units, 1, resident));
  const Parameters<B> parameters{
      .tiling = tiling,
      .dealing = {.groups = grouped.groups,
                  .division = divide(grouped, tiling),
                  .cuts_depth = cuts_depth,
                  .m = p.m,
                  .steps = ceil_div(p.k, weights.depth),
                  .clusters = clusters,
                  .claimed = claims ? static_cast<int*>(context.workspace) : nullptr},
      .gather = gather,
      .weights = weights,
      .maps = {map(Gathered::a), map(Gathered::b)},
      .options = {p, fusion},
      .scales = {.a = p.a_block_scale,
                 .b = p.b_block_scale,
                 .second_block = p.pairs_halves ? p.n / 2 : matmul::kScaleBlock,
                 .n = p.n},
      .spare_rows = {grouped, fusion},
  };
  device::launch(grouped_hopper_kernel<B>,
                 {.blocks = static_cast<unsigned>(clusters * tiling.sharers()),
                  .threads = B::kThreads,
                  .shared_bytes = sizeof(typename B::Shared),
                  .cluster_blocks = tiling.sharers()},
                 context, parameters);
}

template <const auto& kShapes, typename Loop>
void launch_fixed(const GroupedProduct& grouped, const matmul::Fusion& fusion, const Tiling& tiling,
                  const Context& context) {
  const auto launch_if_chosen = [&]<typename B>(B /*tile*/) {
    if (tiling.rows == B::kRows && tiling.columns == B::kColumns)
      launch<B>(grouped, fusion, tiling, context);
  };
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (launch_if_chosen(FixedTile<kShapes[kIndices].rows, kShapes[kIndices].columns, Loop>{}), ...);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace
}  // namespace hopper

template <>
void multiply<Tier::sm90>(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                          const Context& context) {
  using namespace hopper;
  const bool has_no_output = grouped.cut == GroupedProduct::Cut::depth && grouped.groups.count == 0;
  if (grouped.product.empty() || has_no_output) return;
  const Tiling tiling = choose_tiling(grouped, fusion, device_info(context.device).multiprocessors);
  if (tiling.rows == kFittedRows) {
    launch<FittedTile>(grouped, fusion, tiling, context);
  } else if (grouped.product.a.dtype == DType::float8_e4m3fn) {
    launch_fixed<kFloat8Tiles, dense::LoopFloat8>(grouped, fusion, tiling, context);
  } else {
    launch_fixed<kTiles, dense::Loop16Bit>(grouped, fusion, tiling, context);
  }
}

}  // namespace merganser::experts
