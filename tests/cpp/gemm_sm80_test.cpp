#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "gemm/mainloop/sm80/config.h"

namespace merganser::matmul::sm80 {
namespace {

constexpr int kMultiprocessors = 108;

// Both operands are contiguous along K.
Product product_of(int m, int n, int k) {
  alignas(16) static std::array<std::uint16_t, 8> memory;
  const auto operand = [&](int rows) {
    return Matrix(Tensor(memory.data(), DType::bfloat16, Device::cpu(), {1, 1, rows, k}));
  };
  return {.m = m, .n = n, .k = k, .a = operand(m), .b = operand(n)};
}

TileSize size_for(const Product& product, Tier tier) {
  return make_plan(product, tier, kMultiprocessors).size;
}

// How many tiles take the first of each 64 rows, in each column of each batch.
std::vector<int> coverage(const Product& p) {
  constexpr int kSide = 64;
  const int down = ceil_div(p.m, kSide);
  std::vector<int> counts(std::size_t{1} * p.batches[0] * p.batches[1] * down * p.n);
  const TileScheduler scheduler(p, kSide, kSide);
  for (unsigned index = 0; index < scheduler.size(); ++index) {
    const WorkTile work = scheduler.work(p, index);
    const int line =
        (work.batch[0] * p.batches[1] + work.batch[1]) * down + work.a.first[0] / kSide;
    for (int j = 0; j < kSide; ++j) {
      const int column = work.b.at<kSide>(j);
      const bool gate = p.pairs_halves && j < kSide / 2;
      if (column < (gate ? p.n / 2 : p.n)) ++counts.at(line * p.n + column);
    }
  }
  return counts;
}

TEST(Sm80Tiles, CoverEveryElementOnce) {
  for (const int m : {1, 64, 1024, 1025, 2500}) {
    for (const int n : {2, 64, 66, 330}) {
      for (const bool pairs_halves : {false, true}) {
        const auto counts =
            coverage({.batches = {2, 3}, .m = m, .n = n, .pairs_halves = pairs_halves});
        EXPECT_EQ(std::ranges::count(counts, 1), std::ssize(counts)) << m << " x " << n;
      }
    }
  }
}

TEST(Sm80Tiles, AreAsLargeAsTheCardAndTheOperandsAllow) {
  EXPECT_EQ(size_for(product_of(8192, 8192, 4096), Tier::sm80), TileSize::large);
  EXPECT_EQ(size_for(product_of(8192, 8192, 50257), Tier::sm80), TileSize::medium);
  EXPECT_EQ(size_for(product_of(8192, 8192, 4096), Tier::sm120), TileSize::medium);
  EXPECT_EQ(size_for(product_of(16, 4096, 4096), Tier::sm80), TileSize::small);
}

TEST(Sm80Tiles, FollowATilingOrRefuseIt) {
  Product product = product_of(16, 16, 16);
  product.tiling = {.rows = 128, .columns = 256};
  EXPECT_EQ(size_for(product, Tier::sm80), TileSize::large);
  EXPECT_THROW(size_for(product, Tier::sm120), Unsupported);
  product.tiling.splits = 2;
  EXPECT_THROW(size_for(product, Tier::sm80), Unsupported);
}

}  // namespace
}  // namespace merganser::matmul::sm80
