#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <numbers>

#include "delta/kda/schedule.h"
#include "merganser/merganser.h"

namespace merganser::delta::kda {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Two tokens of one head of size 1, small enough to work out by hand.
struct KdaCall : ::testing::Test {
  std::array<float, 2> q{1, 2}, k{1, 0.5}, v{4, 3}, g{0, -std::numbers::ln2_v<float>}, beta{0.5, 1},
      out{};
  float state = 0;

  static Tensor rows(std::array<float, 2>& data) {
    return {data.data(), DType::float32, Device::cpu(), {1, 2, 1, 1}};
  }

  KdaArgs args{.q = rows(q),
               .k = rows(k),
               .v = rows(v),
               .g = rows(g),
               .beta = Tensor(beta.data(), DType::float32, Device::cpu(), {1, 2, 1}),
               .out = rows(out),
               .final_state = Tensor(&state, DType::float32, Device::cpu(), {1, 1, 1, 1})};

  void expect_refusal(const char* message) {
    EXPECT_THAT([&] { merganser::kda(args, {}); },
                ThrowsMessage<InvalidArgument>(HasSubstr(message)));
  }
};

TEST_F(KdaCall, FollowsTheRecurrence) {
  merganser::kda(args, {});
  EXPECT_FLOAT_EQ(out[0], 2);     // S = 0.5 * 4
  EXPECT_FLOAT_EQ(state, 2.25F);  // S = 1 + 0.5 * (3 - 0.5)
  EXPECT_FLOAT_EQ(out[1], 4.5F);
}

TEST_F(KdaCall, RefusesAnOutputThatOverlapsAnInput) {
  args.out = args.v;
  expect_refusal("[kda] out: expected memory of its own, got memory that overlaps v");
}

TEST_F(KdaCall, RefusesABroadcastOutput) {
  args.out.strides[1] = 0;
  expect_refusal("out: expected distinct elements");
}

TEST_F(KdaCall, RefusesANullPointer) {
  args.k.data = nullptr;
  expect_refusal("k: expected memory");
}

TEST_F(KdaCall, RefusesAnotherDevice) {
  args.beta.device = Device::cuda(1);
  expect_refusal("beta: expected device cpu, got cuda:1");
}

TEST_F(KdaCall, RefusesAWrongOutputShape) {
  args.final_state.shape[0] = 2;
  expect_refusal("final_state: expected shape [N, HV, K, V] = [1, 1, 1, 1], got [2, 1, 1, 1]");
}

TEST_F(KdaCall, BlamesAnInputBeforeTheOutputsThatFollowFromIt) {
  args.v.rank = 3;
  expect_refusal("v: expected shape [B, T, HV, V], got");
}

TEST_F(KdaCall, RefusesMoreTokensThanItCanCount) {
  for (Tensor* tensor : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
    tensor->shape[1] = std::int64_t{1} << 31;
  }
  expect_refusal("no axis longer than 2^30");
}

KdaProblem shape(int batches, int tokens, int heads) {
  KdaProblem problem{};
  problem.batches = problem.sequences = batches;
  problem.tokens = tokens;
  problem.heads = heads;
  problem.key_size = problem.value_size = 128;
  return problem;
}

constexpr CostModel kCard{.blocks = 132,
                          .summary_chunk = 0.75F,
                          .paired_chunk = 1,
                          .segment_start = 7,
                          .chain_link = 1.5F};

TEST(KdaSchedule, CutsOnlyLongSequencesOnAnEmptyCard) {
  EXPECT_TRUE(may_cut(shape(1, 8192, 12), kCard));
  EXPECT_TRUE(may_cut(shape(2, 65536, 8), kCard));
  EXPECT_FALSE(may_cut(shape(1, 8192, 96), kCard));
  EXPECT_FALSE(may_cut(shape(11, 8192, 12), kCard));
  EXPECT_FALSE(may_cut(shape(1, 256, 12), kCard));
}

TEST(KdaSchedule, CountsTheSegmentsOfACutting) {
  Cutting cutting{.segment_chunks = 10};
  for (const int chunks : {0, 10, 11, 35}) cutting.add(chunks);
  EXPECT_EQ(cutting.cuts, 0 + 0 + 1 + 3);
  EXPECT_EQ(cutting.summary_segments, 1 + 5);
  EXPECT_EQ(cutting.longest_chain, 3);
}

TEST(KdaSchedule, WorkspaceIsBoundedAndHoldsWhatIsCarvedFromIt) {
  EXPECT_EQ(workspace_size(shape(1, 8192, 96)), 0U);
  for (const int heads : {1, 12, 80}) {
    const KdaProblem problem = shape(1, 1 << 30, heads);
    std::vector<std::byte> memory(workspace_size(problem));
    EXPECT_LT(memory.size(), 22'000'000U);
    WorkspaceCarver carver(memory.data());
    const Schedule schedule = carve_workspace(problem, carver);
    const std::ptrdiff_t cuts = cut_capacity(problem);
    EXPECT_LE(static_cast<void*>(schedule.plan + 1), schedule.output_segments);
    EXPECT_LE(static_cast<void*>(schedule.output_segments + 1 + cuts), schedule.summaries);
    EXPECT_LE(
        static_cast<void*>(schedule.summaries + 2 * cuts * heads * kSummarySize * kSummarySize),
        memory.data() + memory.size());
  }
}

}  // namespace
}  // namespace merganser::delta::kda
