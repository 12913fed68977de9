#include "gemm/common/invariance.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "gemm/mainloop/sm90/config.h"
#include "gemm/quantized/sm90/config.h"

namespace merganser::matmul {
namespace {

constexpr int kH100 = 132;
constexpr std::array kBatches{1, 7, 64, 300, 2100, 100000};

Product product_of(int m, int n, int k, bool batch_invariant) {
  Product p{.m = m, .n = n, .k = k, .batch_invariant = batch_invariant};
  p.a.dtype = p.b.dtype = DType::bfloat16;
  p.a.stride[kRowAxis] = p.b.stride[kRowAxis] = k;
  p.a.stride[kColumnAxis] = p.b.stride[kColumnAxis] = 1;
  return p;
}

quantized::QuantizedProduct with_int4_weight(const Product& p) {
  quantized::QuantizedProduct product{{.product = p, .groups = {.count = 1, .rows = p.m}}, {}};
  product.weight.format = WeightFormat::int4;
  product.weight.rows = p.n;
  product.weight.columns = p.k;
  return product;
}

// The counts that the batches get.
std::set<int> splits_of(const auto& choose, int n, int k, bool batch_invariant) {
  std::set<int> counts;
  for (const int m : kBatches) counts.insert(choose(product_of(m, n, k, batch_invariant)).splits);
  return counts;
}

TEST(BatchInvariance, ADenseProductIsNotSplit) {
  const auto choose = [](const Product& p) {
    return sm90::choose_tiling(p, sm90::kAllTiles, kH100);
  };
  EXPECT_GT(splits_of(choose, 512, 4096, false).size(), 1);
  EXPECT_EQ(splits_of(choose, 512, 4096, true), std::set{1});
}

TEST(BatchInvariance, AQuantizedProductHasOneSplit) {
  for (const int blocks : {2, sm90::kMaxClusterBlocks}) {
    const auto choose = [&](const Product& p) {
      return quantized::sm90::choose_tiling(with_int4_weight(p), kH100, blocks);
    };
    EXPECT_GT(splits_of(choose, 512, 4096, false).size(), 1);
    EXPECT_EQ(splits_of(choose, 512, 4096, true), std::set{2});
    EXPECT_EQ(splits_of(choose, 256, 7168, true), std::set{blocks});
    EXPECT_EQ(splits_of(choose, 28672, 8192, true), std::set{1});
    EXPECT_EQ(splits_of(choose, 512, 32, true), std::set{1});
  }
}

TEST(BatchInvariance, FewTokensMultiplyInFloat8Too) {
  using quantized::sm90::multiplies_in_float8;
  EXPECT_FALSE(multiplies_in_float8(with_int4_weight(product_of(1, 512, 4096, false))));
  Product p = product_of(1, 512, 4096, true);
  EXPECT_TRUE(multiplies_in_float8(with_int4_weight(p)));
  p.tiling = {quantized::sm90::kFewTokens, quantized::sm90::kTileColumns};
  EXPECT_FALSE(multiplies_in_float8(with_int4_weight(p)));
}

TEST(BatchInvariance, OnlyTheLengthOfRowsChoosesTheVariant) {
  alignas(16) std::array<std::uint16_t, 2> memory{};
  // Whether the tiers with and without TMA take them.
  const auto taken = [&](std::int64_t rows, std::int64_t columns, std::int64_t stride, int first) {
    const InvariantRows step(
        "x", {&memory.at(first), DType::bfloat16, {}, {rows, columns}, {stride, 1}});
    EXPECT_FALSE(step.refusal<Tier::cpu>());
    return std::pair(!step.refusal<Tier::sm90>(), !step.refusal<Tier::sm80>());
  };
  for (const int rows : {1, 7}) {
    EXPECT_EQ(taken(rows, 64, 64, 0), std::pair(true, true));
    EXPECT_EQ(taken(rows, 64, 64, 1), std::pair(false, false));
    EXPECT_EQ(taken(rows, 61, 61, 0), std::pair(false, true));
    EXPECT_EQ(taken(rows, 61, 64, 0), std::pair(false, true));
  }
  EXPECT_EQ(taken(7, 64, 67, 0), std::pair(false, false));
}

}  // namespace
}  // namespace merganser::matmul
