#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "gemm/mainloop/sm90/config.h"
#include "gemm/mainloop/sm90/scheduler.h"

namespace merganser::matmul::sm90 {
namespace {

constexpr int kH100 = 132;

Product product_of(int m, int n, int k, bool b_transposed = false) {
  Product p{.m = m, .n = n, .k = k};
  p.a.dtype = p.b.dtype = DType::bfloat16;
  p.a.stride[kRowAxis] = k;
  p.a.stride[kColumnAxis] = 1;
  p.b.stride[kRowAxis] = b_transposed ? 1 : k;
  p.b.stride[kColumnAxis] = b_transposed ? n : 1;
  return p;
}

TEST(TileScheduler, CoversEachKTileOfEachTileOnce) {
  constexpr int kTilesAlongK = 7;
  for (const Tiling& tiling : {Tiling{128, 256}, Tiling{128, 144, 2, 1}, Tiling{192, 192, 1, 2},
                               Tiling{64, 64, 2, 1, 3}, Tiling{64, 32, 1, 1, 8}}) {
    for (const int m : {1, 2048, 2049, 7000}) {
      Product p = product_of(m, 1000, 0);
      p.batches[0] = 2;
      p.batches[1] = 3;
      const TileScheduler scheduler(p, tiling, kTilesAlongK);
      std::map<std::tuple<int, int, int, int, int>, int> visits;
      for (unsigned index = 0; index < scheduler.cluster_tiles(); ++index) {
        for (int rank = 0; rank < tiling.cluster_blocks(); ++rank) {
          const WorkTile work = scheduler.work(index, ClusterCoord(tiling, rank));
          if (work.row >= p.m || work.column >= p.n) continue;
          for (int k_tile = work.first_k_tile; k_tile < work.first_k_tile + work.k_tiles;
               ++k_tile) {
            ASSERT_TRUE(work.batch[0] < 2 && work.batch[1] < 3 && k_tile < kTilesAlongK);
            ASSERT_TRUE(work.row % tiling.rows == 0 && work.column % tiling.columns == 0);
            ASSERT_EQ((++visits[{work.batch[0], work.batch[1], work.row, work.column, k_tile}]), 1);
          }
        }
      }
      EXPECT_EQ(visits.size(),
                6U * ceil_div(m, tiling.rows) * ceil_div(p.n, tiling.columns) * kTilesAlongK);
    }
  }
}

TEST(ChooseTiling, GivesOneThatTheKernelHas) {
  for (const int m : {1, 65, 300, 100000}) {
    for (const int n : {16, 4608, Product::kMaxExtent}) {
      for (const int k : {0, 8, 7168}) {
        for (const int multiprocessors : {1, kH100}) {
          Product p = product_of(m, n, k, true);
          p.pairs_halves = m % 2 != 0;
          p.tiling = choose_tiling(p, kAllTiles, multiprocessors);
          ASSERT_GT(p.tiling.rows, 0);
          EXPECT_LE(p.tiling.cluster_blocks(), kMaxClusterBlocks);
          EXPECT_EQ(tiling_refusal(p, kAllTiles), std::nullopt);
        }
      }
    }
  }
}

TEST(ChooseTiling, FillsTheCard) {
  const auto choose = [](int m, int n, int k) {
    return choose_tiling(product_of(m, n, k), kAllTiles, kH100);
  };
  const Tiling large = choose(8192, 8192, 8192);
  EXPECT_EQ(std::tuple(large.rows, large.columns, large.splits), std::tuple(128, 256, 1));
  EXPECT_EQ(choose(1024, 7168, 7168).columns, 224);  // two full waves
  EXPECT_EQ(choose(16, 7168, 7168).rows, 64);
  EXPECT_GT(choose(16, 512, 16384).splits, 2);
}

}  // namespace
}  // namespace merganser::matmul::sm90
