#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "merganser/merganser.h"

namespace merganser {
namespace {

Tensor view(auto& data, DType dtype, std::initializer_list<std::int64_t> shape) {
  return {data.data(), dtype, Device::cpu(), shape};
}

TEST(QuantizedGemm, MultipliesByWhatWasPacked) {
  std::array<std::uint8_t, 2> codes{0x9f, 0x08};  // 7, 1, 0 and -8
  alignas(16) std::array<std::uint8_t, 16> packed_codes{};
  std::array<float, 1> scale{0.5}, packed_scale{}, out{};
  std::array<float, 4> x{1, 10, 100, 1000};

  QuantizedGemmArgs args;
  args.codes = view(packed_codes, DType::uint8, {1, 16});
  args.scales = view(packed_scale, DType::float32, {1, 1});
  args.padding = 28;
  pack_weight({.codes = view(codes, DType::uint8, {1, 2}),
               .scales = view(scale, DType::float32, {1, 1}),
               .packed_codes = args.codes,
               .packed_scales = args.scales},
              {});
  args.x = view(x, DType::float32, {4});
  args.out = view(out, DType::float32, {1});
  quantized_gemm(args, {});
  EXPECT_EQ(out[0], (7 + 10 - 8000) * 0.5);
  args.padding = 0;
  EXPECT_THROW(quantized_gemm(args, {}), InvalidArgument);
}

}  // namespace
}  // namespace merganser
