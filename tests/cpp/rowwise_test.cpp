#include <gtest/gtest.h>

#include <array>

#include "merganser/merganser.h"
#include "rowwise/common/config.h"

namespace merganser::rowwise {
namespace {

constexpr RowLimits kHopper{.multiprocessors = 132, .cluster_blocks = 16};

RowConfig config_for(int rows, int columns, const RowLimits& limits) {
  alignas(16) static std::array<std::uint16_t, 8> memory;
  const Rows view(Tensor(memory.data(), DType::bfloat16, Device::cpu(), {rows, 1, columns}));
  return choose_config({.rows = rows, .heads = 1, .columns = columns}, {&view}, {}, limits);
}

TEST(RowConfig, CoverEveryRowAtAnyShift) {
  for (const int cluster_blocks : {1, 16}) {
    RowLimits limits = kHopper;
    limits.cluster_blocks = cluster_blocks;
    for (const int rows : {2, 100000}) {
      for (int columns = 1; columns < 700000; columns += 1 + columns / 50) {
        const RowConfig t = config_for(rows, columns, limits);
        // An irregular row's ends take a lane for each element, and leave less to the vectors.
        const int body =
            t.regular ? columns : (columns + t.alignment - kVectorWidth) & -kVectorWidth;
        EXPECT_GE(t.vectors * t.threads * t.blocks * t.passes * kVectorWidth, body);
        EXPECT_TRUE(t.regular || t.threads >= std::min(columns, 28)) << columns;
        EXPECT_LE(t.threads * t.groups_per_block, kMaxBlockThreads);
        EXPECT_EQ(t.threads * t.groups_per_block % 32, 0);
        EXPECT_LE(t.blocks, cluster_blocks);
        // Only these kernels are built for clusters and for several passes.
        EXPECT_TRUE(t.blocks * t.passes == 1 || t.vectors == kMaxVectors) << columns;
      }
    }
  }
}

TEST(RowConfig, ReadRowsOnceUpTo262144) {
  EXPECT_EQ(config_for(8, 262144, kHopper).passes, 1);
  EXPECT_EQ(config_for(8, 262152, kHopper).passes, 2);
}

TEST(RowConfig, ReadOddRowsOnceToo) { EXPECT_EQ(config_for(8, 262143, kHopper).passes, 1); }

TEST(Softmax, RefusesLeadingAxesThatDoNotMerge) {
  std::array<float, 8> x{}, out{};
  const SoftmaxArgs args{
      .x = Tensor(x.data(), DType::float32, Device::cpu(), {2, 2, 1, 2}, {2, 4, 2, 1}),
      .out = Tensor(out.data(), DType::float32, Device::cpu(), {2, 2, 1, 2})};
  EXPECT_THROW(softmax(args, {}), InvalidArgument);
}

TEST(RmsNorm, ScalesARowToUnitSize) {
  std::array<float, 2> x{3, -3}, out{};
  const auto row = [](std::array<float, 2>& data) {
    return Tensor(data.data(), DType::float32, Device::cpu(), {2});
  };
  rms_norm({.x = row(x), .out = row(out), .eps = 0}, {});
  EXPECT_EQ(out, (std::array<float, 2>{1, -1}));
}

}  // namespace
}  // namespace merganser::rowwise
