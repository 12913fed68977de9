#include <gtest/gtest.h>

#include <vector>

#include "gemm/dense/multiplication.h"
#include "merganser/merganser.h"

namespace merganser::matmul {
namespace {

using Floats = std::vector<float>;
using Sizes = std::initializer_list<std::int64_t>;

Tensor view(Floats& data, Sizes shape, Sizes strides = {}) {
  return {data.data(), DType::float32, Device::cpu(), shape, strides};
}

Multiplication multiplication(Sizes a, Sizes b, Sizes out) {
  const auto sized = [](Sizes shape) { return Tensor(nullptr, DType::bfloat16, {}, shape); };
  return Multiplication({.a = sized(a), .b = sized(b), .out = sized(out)});
}

TEST(Multiplication, FoldsBatchesThatShareBIntoRows) {
  for (const std::int64_t m : {1, 5}) {
    const Product p = multiplication({2, 3, m, 8}, {16, 8}, {2, 3, m, 16}).launch(0).product;
    EXPECT_EQ(p.m, 6 * m);
    EXPECT_EQ(p.batches[0] * p.batches[1], 1);
    EXPECT_EQ(p.a.stride[kRowAxis], 8);
  }
}

TEST(Multiplication, MergesBatchAxes) {
  const Multiplication all = multiplication({2, 3, 4, 5, 8}, {2, 3, 4, 16, 8}, {2, 3, 4, 5, 16});
  EXPECT_EQ(all.launches(), 1);
  EXPECT_EQ(all.launch(0).product.batches[1], 24);
}

TEST(Multiplication, LoopsOverTheShortestAxisThatIsLeft) {
  EXPECT_EQ(multiplication({7, 1, 4, 5, 8}, {3, 1, 16, 8}, {7, 3, 4, 5, 16}).launches(), 1);
  EXPECT_EQ(multiplication({3, 1, 5, 8}, {7, 1, 4, 16, 8}, {7, 3, 4, 5, 16}).launches(), 3);
}

TEST(Gemm, AccumulatesInPlaceAndRefusesOtherOverlap) {
  Floats a{1, 2, 3, 4}, b{1, 0, 1, 1}, out{10, 20, 30, 40};
  GemmArgs args{
      .a = view(a, {2, 2}), .b = view(b, {2, 2}), .c = view(out, {2, 2}), .out = view(out, {2, 2})};
  gemm(args, {});
  EXPECT_EQ(out, (Floats{13, 22, 37, 44}));
  args.c = view(out, {2, 2}, {1, 2});
  EXPECT_THROW(gemm(args, {}), InvalidArgument);
}

TEST(Gemm, TakesNegativeStrides) {
  Floats a{1, 2, 3}, b{100, 10, 1}, out{0};
  Tensor reversed = view(a, {1, 3}, {0, -1});
  reversed.data = &a.back();
  gemm({.a = reversed, .b = view(b, {3, 1}), .out = view(out, {1, 1})}, {});
  EXPECT_EQ(out, Floats{321});
}

TEST(GatedLinear, TrainsThroughGemmBackward) {
  Floats x{1, 2}, weight{1, 1, 2, 1}, out(1), z(2), grad_out{1}, grad_weight(4);
  gated_linear({.x = view(x, {1, 2}),
                .weight = view(weight, {2, 2}),
                .out = view(out, {1, 1}),
                .pre_activation = view(z, {1, 2}),
                .activation = Activation::relu},
               {});
  EXPECT_EQ(out, Floats{12});

  GemmBackwardArgs args{.grad_out = view(grad_out, {1, 1}),
                        .a = view(x, {1, 2}),
                        .pre_activation = view(z, {1, 2}),
                        .grad_b = view(grad_weight, {2, 2}),
                        .activation = Activation::relu,
                        .gate_layout = GateLayout::concat,
                        .transpose_b = true};
  gemm_backward(args, {});
  EXPECT_EQ(grad_weight, (Floats{4, 8, 3, 6}));
  args.pre_activation.reset();
  EXPECT_THROW(gemm_backward(args, {}), InvalidArgument);
}

}  // namespace
}  // namespace merganser::matmul
