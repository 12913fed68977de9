// The sm100 variant has never run, so what it refuses and when it is chosen must be right on paper.
#include <gmock/gmock.h>

#include "gemm/common/variants.h"
#include "gemm/dense/sm100/config.h"

namespace merganser::matmul {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::ThrowsMessage;

Matrix matrix(std::initializer_list<std::int64_t> shape,
              std::initializer_list<std::int64_t> strides = {}) {
  alignas(16) static std::uint16_t never_read[8];
  Matrix result(Tensor(never_read, DType::bfloat16, Device::cuda(), shape));
  std::ranges::copy(strides, result.stride);
  return result;
}

void misalign(Matrix& matrix) { matrix.data = matrix.at<std::uint16_t>() + 1; }

// A call with everything that the variant takes.
struct Call {
  Product product{.batches = {2, 3},
                  .m = 40,
                  .n = 24,
                  .k = 16,
                  .a = matrix({2, 3, 40, 16}),
                  .b = matrix({1, 1, 24, 16})};
  Fusion fusion{.affine = {.alpha = 2, .bias = matrix({1, 1, 1, 24}), .c = matrix({1, 1, 40, 24})},
                .activation = Activation::gelu,
                .pre_activation = matrix({2, 3, 40, 24}),
                .out = matrix({2, 3, 40, 24})};

  void transpose_a() { product.a = matrix({2, 3, 40, 16}, {1920, 640, 1, 40}); }
  void transpose_b() { product.b = matrix({1, 1, 24, 16}, {0, 0, 1, 24}); }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return kTier == Tier::sm100 ? matmul::refusal<Tier::sm100>(product, fusion) : Refusal();
  }
  template <Tier kTier>
  void run(const Context& /*context*/) const {
    ADD_FAILURE() << "selection launches nothing";
  }
};

struct Change {
  void (*apply)(Call&);
  const char* reason = "";

  [[nodiscard]] Refusal refusal() const {
    Call call;
    apply(call);
    return call.refusal<Tier::sm100>();
  }
};

TEST(Blackwell, TakesEveryTranspositionAndRaggedStridedAxes) {
  const Change changes[] = {
      {[](Call&) {}},
      {[](Call& call) { call.transpose_a(); }},
      {[](Call& call) { call.transpose_b(); }},
      {[](Call& call) { call.transpose_a(), call.transpose_b(), call.product.k = 13; }},
      {[](Call& call) { call.product.m = 37; }},
      {[](Call& call) { call.product.m = call.product.k = 0; }},
      {[](Call& call) { misalign(call.fusion.affine.bias); }},
      {[](Call& call) { call.fusion = {.out = call.fusion.out}; }},
  };
  for (const Change& change : changes) EXPECT_EQ(change.refusal(), std::nullopt);
}

TEST(Blackwell, NamesWhatItCannotDo) {
  const Change changes[] = {
      {[](Call& call) { call.product.a.dtype = DType::float8_e4m3fn; }, "got float8_e4m3fn"},
      {[](Call& call) { call.product.a.dtype = DType::float32; }, "operands, got float32"},
      {[](Call& call) { call.fusion.backward = true; }, "derivative"},
      {[](Call& call) { call.fusion.gating = GateLayout::concat; }, "gated"},
      {[](Call& call) { call.fusion.affine.row_scale = matrix({1, 1, 40, 1}); }, "scales"},
      {[](Call& call) { call.fusion.affine.column_scale = matrix({1, 1, 1, 24}); }, "scales"},
      {[](Call& call) { call.product.tiling.rows = 128; }, "tiling"},
      {[](Call& call) { call.product.k = 0; }, "K to be at least 1"},
      {[](Call& call) { call.product.k = 13; }, "K to be a multiple of 8"},
      {[](Call& call) { call.transpose_a(), call.product.k = 13; }, "K to be a multiple of 8"},
      {[](Call& call) { call.transpose_a(), call.product.m = 37; }, "M to be a multiple of 8"},
      {[](Call& call) { call.product.n = 20; }, "N to be a multiple of 8"},
      {[](Call& call) { call.product.n = 1 << 24; }, "N up to 16776960"},
      {[](Call& call) { call.product.batches[0] = 1 << 15; }, "at most 65535 batches"},
      {[](Call& call) { misalign(call.product.b); }, "right operand"},
      {[](Call& call) { call.product.b.stride[1] = 384; }, "axes of the right operand to merge"},
      {[](Call& call) { call.fusion.out.stride[0] += 8; }, "axes of the output to merge"},
      {[](Call& call) { call.fusion.out.dtype = DType::float32; }, "the output in the operands'"},
      {[](Call& call) { call.fusion.affine.bias.dtype = DType::float32; }, "the bias in the"},
      {[](Call& call) { call.fusion.affine.bias.stride[3] = 2; }, "the bias to be contiguous"},
      {[](Call& call) { call.fusion.affine.c.stride[2] = 25; }, "strides of c"},
      {[](Call& call) { misalign(call.fusion.pre_activation); }, "of the pre-activation"},
  };
  for (const Change& change : changes)
    EXPECT_THAT(change.refusal(), Optional(HasSubstr(change.reason)));
}

TEST(Blackwell, WalksBothBatchAxesWithOneStride) {
  const auto stride = [](int outer, int inner) {
    return sm100::batch_stride(matrix({outer, inner, 5, 8}), {.batches = {outer, inner}});
  };
  EXPECT_EQ(stride(1, 1), 0);
  EXPECT_EQ(stride(2, 1), 40);
  EXPECT_EQ(stride(1, 3), 40);
  EXPECT_EQ(stride(2, 3), 40);
}

TEST(Blackwell, IsChosenOnlyByNameAndOnlyIfBuilt) {
  const DeviceInfo b200{.device = Device::cuda(), .name = "B200", .capability = 100};
  const auto variants = product_variants<Call>();
  const auto select = [&](std::optional<std::string_view> wanted) {
    return select_variant<Call>("op", variants, wanted, Call{}, b200).name;
  };

  if (gpu::has_portable_code(b200.capability)) {
    EXPECT_EQ(select({}), "sm80");
  } else {
    EXPECT_THROW(select({}), Unsupported);
  }
  if (std::ranges::find(variants, Tier::sm100, &Variant<Call>::tier)->launch != nullptr) {
    EXPECT_EQ(select("sm100"), "sm100");
  } else {
    EXPECT_THAT([&] { select("sm100"); },
                ThrowsMessage<Unsupported>(HasSubstr("sm100 is not in this build")));
  }
}

}  // namespace
}  // namespace merganser::matmul
