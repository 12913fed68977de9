#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "merganser/merganser.h"

namespace merganser {
namespace {

using Floats = std::vector<float>;
using Indices = std::vector<std::int32_t>;
using Sizes = std::initializer_list<std::int64_t>;

Tensor view(Floats& data, Sizes shape) {
  return {data.data(), DType::float32, Device::cpu(), shape};
}
Tensor view(Indices& data, Sizes shape) {
  return {data.data(), DType::int32, Device::cpu(), shape};
}

TEST(GroupedGemm, GivesEachGroupItsWeightAndClearsTheRest) {
  Floats x{1, 2, 3, 4}, weight{10, 20, 30}, out(4, -1);
  Indices sizes{1, 0, 2};
  GroupedGemmArgs args;
  args.x = view(x, {4, 1});
  args.weight = view(weight, {3, 1, 1});
  args.group_sizes = view(sizes, {3});
  args.out = view(out, {4, 1});
  grouped_gemm(args, {});
  EXPECT_EQ(out, (Floats{10, 60, 90, 0}));
  args.group_sizes = view(sizes, {2});
  EXPECT_THROW(grouped_gemm(args, {}), InvalidArgument);
}

TEST(Moe, SumsTheWeightedExpertsOfEachToken) {
  Floats x{1, 2}, gate_up{1, 2, 3, 4}, down{1, 10}, weights{1, 0.5, 2, 7}, out(2);
  Indices ids{0, 1, 1, -1};
  MoeArgs args;
  args.x = view(x, {2, 1});
  args.gate_up = view(gate_up, {2, 2, 1});
  args.down = view(down, {2, 1, 1});
  args.expert_ids = view(ids, {2, 2});
  args.weights = view(weights, {2, 2});
  args.activation = Activation::relu;
  args.out = view(out, {2, 1});
  moe(args, {});
  EXPECT_EQ(out, (Floats{2 + 60, 960}));
}

}  // namespace
}  // namespace merganser
