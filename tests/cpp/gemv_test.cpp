#include <gtest/gtest.h>

#include <tuple>

#include "gemm/gemv/sm90/config.h"

namespace merganser::matmul::gemv::sm90 {
namespace {

constexpr int kMultiprocessors = 132;

Gemv dense(WeightFormat format, int tokens, int rows, int columns) {
  Gemv gemv{.weight = {}, .in = {}, .out = {}, .slots = tokens};
  gemv.weight.format = format;
  gemv.weight.rows = rows;
  gemv.weight.columns = columns;
  return gemv;
}

// A layer's first product, or its second.
Gemv of_experts(Gemv gemv, int experts, int k, bool second) {
  static int ids = 0;
  gemv.slots *= k;
  gemv.experts = experts;
  gemv.expert_ids.data = &ids;
  (second ? gemv.terms : gemv.repeats) = k;
  if (second) gemv.weights.data = &ids;
  return gemv;
}

std::tuple<int, int, int> splits_teams_and_tiles(const Gemv& gemv) {
  const Config config = choose_config(gemv, kMultiprocessors);
  return {config.splits, config.teams, config.tiles};
}

TEST(Gemv, ChoosesWhatWasMeasuredToBeFast) {
  using enum WeightFormat;
  using Chosen = std::tuple<int, int, int>;
  EXPECT_EQ(splits_teams_and_tiles(dense(int4, 1, 7168, 7168)), Chosen(7, 4, 4));
  EXPECT_EQ(splits_teams_and_tiles(dense(mxfp4, 1, 28672, 8192)), Chosen(2, 14, 14));
  EXPECT_EQ(splits_teams_and_tiles(of_experts(dense(mxfp4, 1, 5760, 2880), 32, 4, false)),
            Chosen(2, 11, 11));
  EXPECT_EQ(splits_teams_and_tiles(of_experts(dense(mxfp4, 1, 2880, 2880), 32, 4, true)),
            Chosen(3, 2, 2));
  EXPECT_EQ(splits_teams_and_tiles(of_experts(dense(fp8, 1, 1024, 2048), 512, 10, false)),
            Chosen(4, 5, 5));
  EXPECT_EQ(splits_teams_and_tiles(of_experts(dense(fp8, 64, 2048, 128), 512, 10, true)),
            Chosen(1, 1, 4));
}

TEST(Gemv, EveryChoiceFitsABlock) {
  for (const int columns : {8, 200, 2880, 11000}) {
    for (const int rows : {2, 48, 4096, 200000}) {
      const Gemv alone = dense(WeightFormat::int4, 8, rows, columns);
      for (const Gemv& gemv :
           {alone, of_experts(alone, 4, 32, false), of_experts(alone, 64, 7, true)}) {
        const Config config = choose_config(gemv, kMultiprocessors);
        EXPECT_LE(config.warps(), kMaxWarps);
        EXPECT_LE(config.width, kMaxWidth);
        EXPECT_LE(config.splits, config.steps);
        EXPECT_LE(config.shared_bytes(), 224 << 10);
      }
    }
  }
}

}  // namespace
}  // namespace merganser::matmul::gemv::sm90
