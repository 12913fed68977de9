#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "gemm/grouped/sm90/config.h"

namespace merganser::matmul::grouped::sm90 {
namespace {

constexpr int kH100 = 132;

GroupedProduct grouped_of(int groups, int m, int n) {
  GroupedProduct grouped{.product = {.m = m, .n = n, .k = 2048}};
  grouped.product.a.dtype = grouped.product.b.dtype = DType::bfloat16;
  grouped.groups = {.count = groups, .rows = m};
  return grouped;
}

void expect_each_tile_once(const Tiling& tiling, bool stacks, int rows, int n) {
  const GroupTiler tiler({.m = rows, .n = n}, tiling, stacks);
  std::set<std::pair<int, int>> tiles;
  for (int unit = 0; unit < tiler.units(rows); ++unit) {
    const TilePlace first = tiler.place(rows, unit, 0);
    ASSERT_TRUE(first.row < rows && first.column < n);
    for (int rank = 0; rank < tiling.multicast_blocks(); ++rank) {
      const TilePlace place = tiler.place(rows, unit, rank);
      ASSERT_EQ(place.multicast, first.multicast);
      ASSERT_EQ(place.multicast == Multicast::b ? place.column : place.row,
                place.multicast == Multicast::b ? first.column : first.row);
      ASSERT_EQ(place.rows, std::min(rows - place.row, tiling.rows));
      ASSERT_TRUE(place.row % tiling.rows == 0 && place.column % tiling.columns == 0);
      ASSERT_TRUE(place.column >= n || tiles.emplace(place.row, place.column).second);
    }
  }
  EXPECT_EQ(tiles.size(), ceil_div(rows, tiling.rows) * ceil_div(n, tiling.columns));
}

TEST(GroupTiler, CoversEachTileOfAGroupOnce) {
  for (const Tiling& tiling : {Tiling{128, 256, 2}, Tiling{128, 128}, Tiling{64, 64}}) {
    for (const int rows : {0, 1, 128, 129, 192, 193, 256, 257, 2048, 2049, 2241, 4500}) {
      for (const int n : {8, 256, 264, 768, 1024}) {
        expect_each_tile_once(tiling, /*stacks=*/true, rows, n);
        expect_each_tile_once(tiling, /*stacks=*/false, rows, n);
      }
    }
  }
}

TEST(GroupTiler, SwapAbTilesShareAGroupEvenly) {
  constexpr int kColumns = 768;
  for (const int blocks : {1, 2}) {
    const GroupTiler tiler({.n = kColumns}, {kSwapAbRows, kSwapAbColumns, blocks}, true);
    for (const int rows : {1, 16, 17, 160, 270, 320, 321, 1921, 4500}) {
      std::vector<int> visits(std::size_t{1} * rows * kColumns / kSwapAbColumns);
      const int even = ceil_div(rows, blocks * ceil_div(rows, blocks * kSwapAbRows));
      for (int i = 0; i < blocks * tiler.units(rows); ++i) {
        const TilePlace place = tiler.place(rows, i / blocks, i % blocks);
        ASSERT_LE(place.rows, ceil_div(even, kSliceRows) * kSliceRows);
        for (int row = place.row; row < place.row + place.rows; ++row)
          ++visits.at(place.column / kSwapAbColumns * rows + row);
      }
      EXPECT_EQ(std::ranges::count(visits, 1), visits.size());
    }
  }
}

TEST(GroupedTiling, NoRoutingHasMoreUnitsThanTheHostExpects) {
  constexpr int kConsumerWarpgroups = 12;
  for (const Tiling& tiling : {Tiling{128, 256, 2}, Tiling{160, 256, 2}, Tiling{64, 128}}) {
    for (const int size : {1, 65, 129, 193, 257, 2049}) {
      const GroupedProduct grouped =
          grouped_of(kConsumerWarpgroups, kConsumerWarpgroups * size, 768);
      EXPECT_LE(kConsumerWarpgroups * make_tiler(grouped, tiling).units(size),
                most_units(grouped, tiling));
    }
  }
}

TEST(GroupedTiling, FollowsTheMeanSizeOfAGroup) {
  const Tiling many = choose_tiling(grouped_of(128, 65536, 1536), {}, kH100);
  EXPECT_TRUE(many.rows == kSwapAbRows && many.columns == 256 && many.multicast_blocks() == 2);
  const Tiling few = choose_tiling(grouped_of(128, 512, 1536), {}, kH100);
  EXPECT_TRUE(few.rows == kSwapAbRows && few.multicast_blocks() == 1);
  const Tiling one_token = choose_tiling(grouped_of(128, 8, 1536), {}, kH100);
  EXPECT_TRUE(one_token.rows == 64 && one_token.columns == 64);
  const matmul::Fusion activated{.activation = Activation::relu};
  EXPECT_EQ(choose_tiling(grouped_of(128, 65536, 1536), activated, kH100).rows, 128);
}

}  // namespace
}  // namespace merganser::matmul::grouped::sm90
