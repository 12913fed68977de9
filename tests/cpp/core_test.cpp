#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <limits>
#include <vector>

#include "core/divisor.h"
#include "core/parallel.h"
#include "core/scalar.h"
#include "core/variant.h"
#include "core/view.h"

namespace merganser {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Optional;
using ::testing::ThrowsMessage;

DeviceInfo card(int capability) {
  return {
      .device = Device::cuda(), .name = "a card", .capability = capability, .multiprocessors = 100};
}

TEST(Tensor, IsRowMajorWithoutStrides) {
  const Tensor tensor(nullptr, DType::float32, Device::cpu(), {2, 3, 5});
  EXPECT_THAT(std::span(tensor.strides).first(3), ElementsAre(15, 5, 1));
  EXPECT_EQ(tensor.numel(), 30);
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_THROW(Tensor(nullptr, DType::float32, Device::cpu(), {2, -1}), InvalidArgument);
  EXPECT_THROW(Tensor(nullptr, DType::float32, Device::cpu(), {2, 2}, {1}), InvalidArgument);
  EXPECT_THROW(Tensor(nullptr, DType::float32, Device::cpu(), {1, 1, 1, 1, 1, 1, 1, 1, 1}),
               InvalidArgument);
}

TEST(View, WidensBeforeMultiplying) {
  const View<2> view(Tensor(nullptr, DType::float16, Device::cpu(), {1 << 20, 1 << 20}));
  EXPECT_EQ(view.offset(1 << 19, 3), (std::int64_t{1} << 39) + 3);
}

TEST(View, TmaNeedsAlignedContiguousRows) {
  alignas(16) std::array<std::uint16_t, 8> memory{};
  const auto addressable = [&](int offset, std::int64_t rows,
                               std::initializer_list<std::int64_t> strides) {
    return tma_can_address(
        View<2>(Tensor(&memory[offset], DType::float16, Device::cpu(), {rows, 8}, strides)));
  };
  EXPECT_TRUE(addressable(0, 4, {24, 1}));
  EXPECT_TRUE(addressable(0, 1, {7, 1}));  // The stride of a single row is never used.
  EXPECT_FALSE(addressable(1, 4, {24, 1}));
  EXPECT_FALSE(addressable(0, 4, {20, 1}));
  EXPECT_FALSE(addressable(0, 4, {24, 2}));
  EXPECT_FALSE(addressable(0, 4, {-24, 1}));
}

TEST(Bfloat16, RoundsToNearestEven) {
  const auto rounded = [](float x) { return cpu::from_bfloat16(cpu::to_bfloat16(x)); };
  EXPECT_EQ(rounded(257), 256);
  EXPECT_EQ(rounded(259), 260);
  EXPECT_EQ(rounded(std::numeric_limits<float>::max()), std::numeric_limits<float>::infinity());
  EXPECT_TRUE(std::isnan(rounded(std::bit_cast<float>(0x7fffffff))));
}

TEST(Tier, NamesTheCardThatItRefuses) {
  EXPECT_THAT(tier_refusal(Tier::sm90, card(100)), Optional(HasSubstr("9.0, got 10.0 (a card)")));
  EXPECT_THAT(tier_refusal(Tier::sm80, card(75)), Optional(HasSubstr("8.0 or later, got 7.5")));
  EXPECT_THAT(tier_refusal(Tier::cpu, card(90)), Optional(HasSubstr("got cuda:0")));
  EXPECT_EQ(tier_refusal(Tier::cpu, DeviceInfo{}), std::nullopt);
}

TEST(Selection, TakesTheFirstThatFitsAndNeverSwapsANamedOne) {
  const auto variants = std::to_array<Variant<int>>({
      {"even", Tier::cpu, "",
       [](const int& n) { return n % 2 == 0 ? Refusal() : "needs an even number"; }, nullptr},
      {"any", Tier::cpu, "", [](const int&) { return Refusal(); }, nullptr},
  });
  const auto select = [&](int n, std::optional<std::string_view> wanted) {
    return select_variant<int>("op", variants, wanted, n, DeviceInfo{}).name;
  };
  EXPECT_EQ(select(2, {}), "even");
  EXPECT_EQ(select(3, {}), "any");
  EXPECT_EQ(select(2, "any"), "any");
  EXPECT_THAT([&] { select(3, "even"); },
              ThrowsMessage<Unsupported>("[op] implementation: even needs an even number"));
}

TEST(ParallelFor, VisitsEachIndexOnce) {
  std::vector<std::atomic<int>> visits(1000);
  parallel_for(1000, 1e9, [&](std::int64_t i) { ++visits[i]; });
  for (const auto& count : visits) EXPECT_EQ(count, 1);
}

TEST(ParallelFor, Rethrows) {
  const auto fail = [](std::int64_t i) {
    if (i == 77) throw InvalidArgument("77");
  };
  EXPECT_THROW(parallel_for(100, 1e9, fail), InvalidArgument);
}

TEST(Divisor, DividesExactlyBelow2To31) {
  constexpr unsigned kLargest = (1U << 31) - 1;
  for (unsigned divisor = 1; divisor <= kLargest; divisor += 1 + divisor / 9) {
    const unsigned multiple = kLargest / divisor * divisor;
    for (const unsigned value : {0U, divisor - 1, divisor, multiple - 1, multiple, kLargest}) {
      ASSERT_EQ(Divisor(divisor).quotient(value), value / divisor);
      ASSERT_EQ(Divisor(divisor).remainder(value), value % divisor);
    }
  }
}

}  // namespace
}  // namespace merganser
