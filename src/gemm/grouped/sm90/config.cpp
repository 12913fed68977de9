#include "gemm/grouped/sm90/config.h"

#include "gemm/common/refusals.h"

namespace merganser::matmul::grouped {
namespace sm90 {
namespace {

bool is_float8(const Product& p) { return p.a.dtype == DType::float8_e4m3fn; }

// The swap-AB tile's epilogue has what the experts' layers need, and no more.
bool may_swap_ab(const GroupedProduct& grouped, const Fusion& fusion) {
  const Product& p = grouped.product;
  const auto takes_lines = [&](const Matrix& out) {
    return !out || (out.dtype == p.a.dtype && out.rows_aligned(16));
  };
  const bool is_plain =
      !fusion.gating && fusion.activation == Activation::identity && !fusion.pre_activation;
  return !grouped.ragged_k && !is_float8(p) && p.k > 0 && fusion.affine.is_identity() &&
         (is_plain || p.pairs_halves) && p.n % (p.pairs_halves ? 16 : 8) == 0 &&
         takes_lines(fusion.out) && takes_lines(fusion.pre_activation);
}

Refusal tiling_refusal(const GroupedProduct& grouped, const Fusion& fusion) {
  const Product& p = grouped.product;
  if (p.tiling.splits > 1 || p.tiling.cluster_columns > 1)
    return "takes clusters of 2x1x1 only, which it turns as each group needs";
  if (p.tiling.cluster_rows > 1 && p.tiling.rows <= kWarpgroupRows)
    return "has no clusters for tiles of 64 rows";
  if (p.tiling.rows == kSwapAbRows && p.tiling.columns == kSwapAbColumns) {
    if (p.empty() || may_swap_ab(grouped, fusion)) return {};
    return "has the tile 160x256 for grouped_gemm in 16 bits with no bias, no activation but a "
           "concatenated gate, and rows of a multiple of 16 bytes";
  }
  return is_float8(p) ? matmul::sm90::tiling_refusal(p, kFloat8Tiles)
                      : matmul::sm90::tiling_refusal(p, kTiles);
}

}  // namespace

Refusal layout_refusal(const GroupedProduct& grouped) {
  const Product& p = grouped.product;
  const Major wanted = grouped.ragged_k ? Major::mn : Major::k;
  if (major_of(p.a, p.m, p.k) != wanted || (grouped.ragged_k && major_of(p.b, p.n, p.k) != wanted))
    return "needs each of the groups' rows to be contiguous";
  if (!grouped.row_indices) return {};
  const auto& source = grouped.gathers_b ? p.b : p.a;
  const std::int64_t width = !grouped.ragged_k ? p.k : grouped.gathers_b ? p.n : p.m;
  const std::int64_t pitch = as_stored(source, wanted).stride[kRowAxis];
  const int size = size_of(source.dtype);
  if (width * size % 16 == 0 && std::max(width, pitch) * size <= Product::kMaxExtent) return {};
  return concat("gathers rows of a multiple of 16 bytes that are less than 2 GiB apart, got ",
                width * size, " bytes, ", pitch * size, " apart");
}

Tiling choose_tiling(const GroupedProduct& grouped, const Fusion& fusion, int multiprocessors) {
  const Product& p = grouped.product;
  if (p.tiling.rows != 0) return p.tiling;
  constexpr int kMostMeanRowsOfShortTiles = 48;
  const std::int64_t groups = std::max(grouped.groups.count, 1);
  const std::int64_t used_groups = grouped.ragged_k ? groups : std::min<std::int64_t>(groups, p.m);
  const std::int64_t mean_rows = grouped.ragged_k ? p.m : ceil_div<std::int64_t>(p.m, used_groups);
  const int rows = mean_rows <= kMostMeanRowsOfShortTiles ? 64 : 128;

  // Narrower tiles fill the card better, and wider ones read the rows fewer times.
  const bool transposed_halves = p.pairs_halves && major_of(p.b, p.n, p.k) == Major::mn;
  const int narrowest = is_float8(p) ? 256 : rows == 128 || transposed_halves ? 128 : 64;
  const int waves = rows == 64 ? 4 : 2;
  const auto tiles = [&](int columns) {
    return used_groups * ceil_div<std::int64_t>(mean_rows, rows) * ceil_div(p.n, columns);
  };
  int columns = 256;
  while (columns > narrowest &&
         (p.n <= columns / 2 || tiles(columns) < std::int64_t{waves} * multiprocessors))
    columns /= 2;
  if (columns == kSwapAbColumns && may_swap_ab(grouped, fusion)) {
    // Blocks that share weights also wait for each other, and a product with a short K is mostly
    // epilogue.
    const bool pairs = mean_rows > 128 && p.k >= 1024;
    return {.rows = kSwapAbRows, .columns = columns, .cluster_rows = pairs ? 2 : 1};
  }
  if (rows == 64 && !is_float8(p)) columns = std::min(columns, 128);
  return {.rows = rows, .columns = columns, .cluster_rows = rows == 128 && p.n > columns ? 2 : 1};
}

GroupTiler make_tiler(const GroupedProduct& grouped, const Tiling& tiling) {
  // What is gathered cannot be multicast.
  return {grouped.product, tiling, !(grouped.row_indices && grouped.gathers_b)};
}

std::int64_t most_units(const GroupedProduct& grouped, const Tiling& tiling) {
  const Product& p = grouped.product;
  if (grouped.ragged_k)
    return make_tiler(grouped, tiling).units<std::int64_t>(p.m) * grouped.groups.count;
  const std::int64_t rows_of_tiles =
      std::int64_t{p.m} / tiling.rows + std::min(grouped.groups.count, p.m);
  return rows_of_tiles * make_tiler(grouped, tiling).units<std::int64_t>(1);
}

}  // namespace sm90

template <>
Refusal refusal<Tier::sm90>(const GroupedProduct& grouped, const Fusion& fusion) {
  const Product& p = grouped.product;
  if (Refusal refusal = tma_refusal(p, fusion)) return refusal;
  if (Refusal refusal = sm90::tiling_refusal(grouped, fusion)) return refusal;
  if (p.empty() || p.k == 0) return {};
  if (Refusal refusal = sm90::layout_refusal(grouped)) return refusal;
  if (sm90::most_units(grouped, {.rows = 64, .columns = 64}) > Product::kMaxExtent)
    return "cannot number so many tiles";
  return {};
}

}  // namespace merganser::matmul::grouped
