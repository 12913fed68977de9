#include <gtest/gtest.h>

#include <map>
#include <utility>

#include "attention/dense/hopper/forward/order.h"

namespace merganser::attention::dense::hopper::forward {
namespace {

constexpr int kHeight = 128;

void expect_each_strip_once_and_last_first(const Inputs& inputs, int together) {
  const Order order(inputs, kHeight, together);
  const int strips = ceil_div(inputs.masks.queries, kHeight);
  std::map<std::pair<int, int>, int> dealt;  // by batch and head
  for (int rank = 0; rank < order.size(); ++rank) {
    const auto [head, strip] = order[rank];
    ASSERT_TRUE(head % together == 0 && head < inputs.heads);
    ASSERT_LT(strip / strips, inputs.masks.batches);
    ASSERT_EQ(strips - 1 - strip % strips, (dealt[{strip / strips, head}]++));
  }
  EXPECT_EQ(order.size(), inputs.masks.batches * inputs.heads / together * strips);
}

TEST(ForwardOrder, DealsEachStripOnceAndTheLongestFirst) {
  for (const int batches : {1, 3}) {
    for (const int tokens : {1, 1000, 20000, 100000}) {
      Inputs inputs;
      inputs.heads = 28;
      inputs.kv_heads = 7;
      inputs.head_size = inputs.value_size = 128;
      inputs.masks.batches = batches;
      inputs.masks.queries = inputs.masks.keys = tokens;
      expect_each_strip_once_and_last_first(inputs, 1);
      expect_each_strip_once_and_last_first(inputs, 2);
    }
  }
}

}  // namespace
}  // namespace merganser::attention::dense::hopper::forward
