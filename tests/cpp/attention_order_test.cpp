#include <gtest/gtest.h>

#include <map>
#include <utility>

#include "attention/dense/sm90/scheduler.h"

namespace merganser::attention::dense::sm90 {
namespace {

constexpr int kHeight = 128;

void expect_each_row_block_once_and_last_first(const Inputs& inputs, int heads_per_tile) {
  const TileScheduler scheduler(inputs, kHeight, heads_per_tile);
  const int row_blocks = ceil_div(inputs.masks.queries, kHeight);
  std::map<std::pair<int, int>, int> scheduled;  // by batch and head
  for (int rank = 0; rank < scheduler.size(); ++rank) {
    const auto [head, row_block] = scheduler[rank];
    ASSERT_TRUE(head % heads_per_tile == 0 && head < inputs.heads);
    ASSERT_LT(row_block / row_blocks, inputs.masks.batches);
    ASSERT_EQ(row_blocks - 1 - row_block % row_blocks,
              (scheduled[{row_block / row_blocks, head}]++));
  }
  EXPECT_EQ(scheduler.size(), inputs.masks.batches * inputs.heads / heads_per_tile * row_blocks);
}

TEST(ForwardTileScheduler, SchedulesEachRowBlockOnceAndTheLongestFirst) {
  for (const int batches : {1, 3}) {
    for (const int tokens : {1, 1000, 20000, 100000}) {
      Inputs inputs;
      inputs.heads = 28;
      inputs.kv_heads = 7;
      inputs.head_size = inputs.value_size = 128;
      inputs.masks.batches = batches;
      inputs.masks.queries = inputs.masks.keys = tokens;
      expect_each_row_block_once_and_last_first(inputs, 1);
      expect_each_row_block_once_and_last_first(inputs, 2);
    }
  }
}

}  // namespace
}  // namespace merganser::attention::dense::sm90
