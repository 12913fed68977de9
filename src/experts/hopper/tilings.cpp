#include "experts/hopper/tilings.h"

#include "gemm/refusals.h"

namespace merganser::experts {
namespace hopper {
namespace {

using matmul::Major;
using matmul::major_of;
using matmul::Product;

bool cuts_depth(const GroupedProduct& grouped) { return grouped.cut == GroupedProduct::Cut::depth; }
bool is_float8(const Product& p) { return p.a.dtype == DType::float8_e4m3fn; }

// The grouped axis must be the one that strides, for TMA's windows and for gathering alike.
Refusal layout_refusal(const GroupedProduct& grouped) {
  const Product& p = grouped.product;
  const Major wanted = cuts_depth(grouped) ? Major::rows : Major::depth;
  if (major_of(p.a, p.m, p.k) != wanted ||
      (cuts_depth(grouped) && major_of(p.b, p.n, p.k) != wanted))
    return "needs each of the groups' rows to be contiguous";
  if (!grouped.row_indices) return {};
  const auto& source = grouped.gathers_b ? p.b : p.a;
  const std::int64_t width = !cuts_depth(grouped) ? p.k : grouped.gathers_b ? p.n : p.m;
  const std::int64_t step = matmul::as_stored(source, wanted).stride[matmul::kRowAxis];
  const int size = size_of(source.dtype);
  if (width * size % 16 == 0 && std::max(width, step) * size <= Product::kMaxExtent) return {};
  return concat("gathers rows of a multiple of 16 bytes that are less than 2 GiB apart, got ",
                width * size, " bytes, ", step * size, " apart");
}

// The fitted tile's epilogue has what the experts' layers need, and no more.
bool may_fit(const GroupedProduct& grouped, const matmul::Fusion& fusion) {
  const Product& p = grouped.product;
  const auto takes_lines = [&](const matmul::Matrix& out) {
    return !out || (out.dtype == p.a.dtype && out.rows_aligned(16));
  };
  const bool is_plain =
      !fusion.gating && fusion.activation == Activation::identity && !fusion.pre_activation;
  return !cuts_depth(grouped) && !is_float8(p) && p.k > 0 && fusion.affine.is_identity() &&
         (is_plain || p.pairs_halves) && p.n % (p.pairs_halves ? 16 : 8) == 0 &&
         takes_lines(fusion.out) && takes_lines(fusion.pre_activation);
}

Refusal tiling_refusal(const GroupedProduct& grouped, const matmul::Fusion& fusion) {
  const Product& p = grouped.product;
  if (p.tiling.splits > 1 || p.tiling.cluster_columns > 1)
    return "takes clusters of 2x1x1 only, which it turns as each group needs";
  if (p.tiling.cluster_rows > 1 && p.tiling.rows <= matmul::hopper::kGroupRows)
    return "has no clusters for tiles of 64 rows";
  if (p.tiling.rows == kFittedRows && p.tiling.columns == kFittedColumns) {
    if (p.empty() || may_fit(grouped, fusion)) return {};
    return "has the tile 160x256 for grouped_gemm in 16 bits with no bias, no activation but a "
           "concatenated gate, and rows of a multiple of 16 bytes";
  }
  return is_float8(p) ? matmul::hopper::tiling_refusal(p, kFloat8Tiles)
                      : matmul::hopper::tiling_refusal(p, kTiles);
}

}  // namespace

Tiling choose_tiling(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                     int multiprocessors) {
  const Product& p = grouped.product;
  if (p.tiling.rows != 0) return p.tiling;
  constexpr int kMostMeanRowsOfShortTiles = 48;
  const std::int64_t groups = std::max(grouped.groups.count, 1);
  const std::int64_t used_groups =
      cuts_depth(grouped) ? groups : std::min<std::int64_t>(groups, p.m);
  const std::int64_t mean_rows =
      cuts_depth(grouped) ? p.m : ceil_div<std::int64_t>(p.m, used_groups);
  const int rows = mean_rows <= kMostMeanRowsOfShortTiles ? 64 : 128;

  // Narrower tiles fill the card better, and wider ones read the rows fewer times.
  const bool transposed_halves = p.pairs_halves && major_of(p.b, p.n, p.k) == Major::rows;
  const int narrowest = is_float8(p) ? 256 : rows == 128 || transposed_halves ? 128 : 64;
  const int waves = rows == 64 ? 4 : 2;
  const auto tiles = [&](int columns) {
    return used_groups * ceil_div<std::int64_t>(mean_rows, rows) * ceil_div(p.n, columns);
  };
  int columns = 256;
  while (columns > narrowest &&
         (p.n <= columns / 2 || tiles(columns) < std::int64_t{waves} * multiprocessors))
    columns /= 2;
  if (columns == kFittedColumns && may_fit(grouped, fusion)) {
    // Blocks that share weights also wait for each other, and a shallow product is mostly epilogue.
    const bool pairs = mean_rows > 128 && p.k >= 1024;
    return {.rows = kFittedRows, .columns = columns, .cluster_rows = pairs ? 2 : 1};
  }
  if (rows == 64 && !is_float8(p)) columns = std::min(columns, 128);
  return {.rows = rows, .columns = columns, .cluster_rows = rows == 128 && p.n > columns ? 2 : 1};
}

Division divide(const GroupedProduct& grouped, const Tiling& tiling) {
  // What is gathered cannot be shared.
  return {grouped.product, tiling, !(grouped.row_indices && grouped.gathers_b)};
}

std::int64_t most_units(const GroupedProduct& grouped, const Tiling& tiling) {
  const Product& p = grouped.product;
  if (cuts_depth(grouped))
    return divide(grouped, tiling).units<std::int64_t>(p.m) * grouped.groups.count;
  const std::int64_t rows_of_tiles =
      std::int64_t{p.m} / tiling.rows + std::min(grouped.groups.count, p.m);
  return rows_of_tiles * divide(grouped, tiling).units<std::int64_t>(1);
}

}  // namespace hopper

template <>
Refusal refusal<Tier::sm90>(const GroupedProduct& grouped, const matmul::Fusion& fusion) {
  const matmul::Product& p = grouped.product;
  if (Refusal refusal = matmul::tma_refusal(p, fusion)) return refusal;
  if (Refusal refusal = hopper::tiling_refusal(grouped, fusion)) return refusal;
  if (p.empty() || p.k == 0) return {};
  if (Refusal refusal = hopper::layout_refusal(grouped)) return refusal;
  if (hopper::most_units(grouped, {.rows = 64, .columns = 64}) > matmul::Product::kMaxExtent)
    return "cannot number so many tiles";
  return {};
}

}  // namespace merganser::experts
