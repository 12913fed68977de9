#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "attention/dense_backward/sm90/plan.h"

namespace merganser::attention::dense_backward::sm90 {
namespace {

BackwardProblem causal(int batches, int tokens, int heads, int kv_heads, int head_size = 128,
                       int value_size = 128) {
  BackwardProblem problem;
  problem.heads = heads;
  problem.kv_heads = kv_heads;
  problem.head_size = head_size;
  problem.value_size = value_size;
  problem.masks.batches = batches;
  problem.masks.queries = problem.masks.keys = tokens;
  problem.masks.window.right = 0;
  return problem;
}

Plan plan_of(const BackwardProblem& problem) { return make_plan(problem, nullptr); }

TEST(AttentionBackwardPlan, TakesTheSmallestShapeThatHoldsBothHeadSizes) {
  for (int head_size = 8; head_size <= kMaxHeadSize; head_size += 8) {
    for (int value_size = 8; value_size <= kMaxHeadSize; value_size += 8) {
      const int chosen = plan_of(causal(1, 99, 1, 1, head_size, value_size)).shape;
      for (int i = 0; i <= chosen; ++i) {
        ASSERT_EQ(head_size <= kShapes[i].head_size && value_size <= kShapes[i].value_size,
                  i == chosen);
      }
    }
  }
}

TEST(AttentionBackwardPlan, FusesLongRowsOnlyAndNeverAgainstAFixedOrder) {
  BackwardProblem problem = causal(2, 8192, 32, 8);
  EXPECT_TRUE(plan_of(problem).fused);
  EXPECT_EQ(plan_of(problem).query_queue.max_work_tiles(), 0);
  problem.deterministic = true;
  EXPECT_FALSE(plan_of(problem).fused);
  EXPECT_EQ(plan_of(problem).query_queue.max_work_tiles(), 2 * 32 * 64);

  problem.deterministic = false;
  problem.masks.window.left = 100;
  EXPECT_FALSE(plan_of(problem).fused);
  EXPECT_FALSE(plan_of(causal(64, 256, 32, 8)).fused);
  EXPECT_FALSE(plan_of(causal(2, 8192, 16, 2, 256, 256)).fused);
}

TEST(AttentionBackwardPlan, CutsAGroupOfHeadsOnlyToFillTheCard) {
  EXPECT_EQ(plan_of(causal(2, 8192, 32, 8)).grad_k.splits, 1);
  EXPECT_EQ(plan_of(causal(1, 512, 4, 4)).grad_k.splits, 1);
  const Plan plan = plan_of(causal(1, 4096, 32, 1));
  EXPECT_GE(plan.key_queue.max_work_tiles(), 132);
  EXPECT_LE(plan.grad_k.splits, 32);
  EXPECT_EQ(plan.grad_v.splits, plan.grad_k.splits);
}

template <typename T>
std::span<const std::byte> region(const T* start, int count) {
  return std::as_bytes(std::span(start, start == nullptr ? 0 : count));
}

std::span<const std::byte> acc_of(const Output& output) {
  return region(output.acc,
                output.heads * output.splits * output.row_blocks * output.acc_tiles_per_block());
}

// In the order of their addresses.
std::vector<std::span<const std::byte>> regions_of(const Plan& plan, int heads) {
  const int row_blocks = heads * plan.terms.row_blocks;
  std::vector regions{region(plan.terms.lse, row_blocks * plan.terms.height),
                      region(plan.terms.delta, row_blocks * plan.terms.height),
                      region(plan.terms.summaries, row_blocks),
                      acc_of(plan.grad_q),
                      acc_of(plan.grad_k),
                      acc_of(plan.grad_v)};
  for (const TileQueue& queue : {plan.key_queue, plan.query_queue}) {
    regions.push_back(region(queue.counts, 1));
    regions.push_back(region(queue.lists, TileQueue::kClasses * queue.row_blocks));
  }
  std::erase_if(regions, [](auto bytes) { return bytes.empty(); });
  std::ranges::sort(regions, std::less{}, [](auto bytes) { return bytes.data(); });
  return regions;
}

TEST(AttentionBackwardPlan, LaysItsPartsSideBySideInTheWorkspace) {
  for (const BackwardProblem& problem :
       {causal(1, 1500, 4, 1), causal(3, 70, 6, 2, 40, 72), causal(1, 1111, 3, 3, 192, 128)}) {
    std::vector<std::byte> workspace(plan_of(problem).bytes);
    const Plan plan = make_plan(problem, workspace.data());
    const std::byte* free = workspace.data();
    for (const auto bytes : regions_of(plan, problem.heads)) {
      ASSERT_GE(bytes.data(), free);
      ASSERT_EQ((bytes.data() - workspace.data()) % 16, 0);
      free = bytes.data() + bytes.size();
    }
    EXPECT_LE(free, workspace.data() + workspace.size());
    EXPECT_EQ(plan.cleared.data(), acc_of(plan.grad_q).data());
    EXPECT_EQ(plan.cleared.size(), acc_of(plan.grad_q).size());
  }
}

TEST(AttentionBackwardPlan, HasNoWorkForAnEmptyProblem) {
  for (const BackwardProblem& problem : {causal(0, 5000, 4, 2), causal(2, 0, 4, 2)}) {
    const Plan plan = plan_of(problem);
    EXPECT_EQ(plan.key_queue.max_work_tiles() + plan.query_queue.max_work_tiles(), 0);
  }
}

}  // namespace
}  // namespace merganser::attention::dense_backward::sm90
