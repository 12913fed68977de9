#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <set>
#include <tuple>
#include <vector>

#include "attention/common/mask.h"
#include "merganser/merganser.h"

namespace merganser::attention {
namespace {

constexpr int kPositions = 9;

std::vector<Range> all_ranges() {
  std::vector<Range> ranges;
  for (int begin = 0; begin < kPositions; ++begin) {
    for (int end = begin + 1; end <= kPositions; ++end) ranges.push_back({begin, end});
  }
  return ranges;
}

bool by_definition(Range queries, Range keys, Window window, int query, int key) {
  const int own = query - queries.end + keys.end;
  return queries.contains(query) && keys.contains(key) && own - window.left <= key &&
         key <= own + window.right;
}

void expect_ranges_follow_elements(const Band& band) {
  for (const Range rows : all_ranges()) {
    for (int key = 0; key < kPositions; ++key) {
      int seeing = 0;
      for (int query = rows.begin; query < rows.end; ++query) seeing += band.sees(query, key);
      ASSERT_EQ(band.keys_of(rows).contains(key), seeing > 0);
      ASSERT_EQ(band.covers(rows, {key, key + 1}), seeing == rows.size());
    }
  }
}

TEST(Band, AgreesWithItsDefinitionFromBothSides) {
  for (const Window window : {Window{}, Window{.right = 0}, Window{0, 0}, Window{2, 1}}) {
    for (const Range queries : {Range{0, 9}, Range{2, 5}, Range{4, 4}}) {
      for (const Range keys : all_ranges()) {
        const Band band = Band::of(queries, keys, window);
        for (int i = 0; i < kPositions * kPositions; ++i) {
          const int query = i / kPositions;
          const int key = i % kPositions;
          ASSERT_EQ(band.sees(query, key), by_definition(queries, keys, window, query, key));
          ASSERT_EQ(band.queries_of(key).contains(query), band.sees(query, key));
        }
        expect_ranges_follow_elements(band);
        expect_ranges_follow_elements(band.transposed());
      }
    }
  }
}

TEST(Band, ReachesAcrossTheLongestSequence) {
  const Band band = Band::of({0, kMaxTokens}, {0, kMaxTokens}, {});
  EXPECT_TRUE(band.covers({0, kMaxTokens}, {0, kMaxTokens}));
  EXPECT_TRUE(Band::of({0, 1}, {0, kMaxTokens}, {}).sees(0, 0));
}

Masks packed(std::vector<std::int32_t>& boundaries, int tokens) {
  const View<1> view(
      Tensor(boundaries.data(), DType::int32, Device::cpu(), {std::ssize(boundaries)}));
  Masks masks;
  masks.batches = 1;
  masks.queries = masks.keys = tokens;
  masks.packed_sequences = static_cast<int>(boundaries.size()) + 1;
  masks.cu_seqlens_q = masks.cu_seqlens_k = view;
  return masks;
}

TEST(RowBlocks, OwnEveryRowOnce) {
  std::vector<std::int32_t> boundaries{3, 3, 64, 65, 65, 127, 300, 320};
  const std::int32_t list = 0;
  for (const bool with_blocks : {false, true}) {
    Masks masks = packed(boundaries, 400);
    masks.blocks.lists = with_blocks ? &list : nullptr;
    std::vector<int> owners(400);
    for (int index = 0; index < masks.row_blocks(Rows::queries, 64); ++index) {
      const RowBlock row_block = masks.row_block(Rows::queries, 64, index);
      EXPECT_TRUE(!with_blocks || row_block.first % 64 == 0);
      for (int row = row_block.own.begin; row < row_block.own.end; ++row) {
        ++owners[row];
        const Band band = masks.sequence(row_block.sequence).band;
        EXPECT_TRUE(band.queries.contains(row));
        EXPECT_EQ(band.is_padding(), row < 3 || row >= 320);
      }
    }
    EXPECT_EQ(owners, std::vector(400, 1));
  }
}

TEST(RowBlocks, StayInsideWithBadBoundaries) {
  std::vector<std::int32_t> boundaries{300, -5, 2000000000, 7, -2000000000, 399, 0};
  const Masks masks = packed(boundaries, 400);
  for (int index = 0; index < masks.row_blocks(Rows::keys, 64); ++index) {
    const RowBlock row_block = masks.row_block(Rows::keys, 64, index);
    EXPECT_GE(row_block.first, 0);
    EXPECT_TRUE(row_block.own.empty() || (row_block.own.begin >= 0 && row_block.own.end <= 400));
  }
}

TEST(BlockMask, SchedulesEveryBlockOnceWhateverIsBroadcast) {
  for (const int batches : {1, 2}) {
    for (const int heads : {1, 3}) {
      BlockMask mask{.batches = batches, .heads = heads, .query_blocks = 2, .key_blocks = 4};
      const int rows = batches * heads * 4;
      std::vector<std::int32_t> lists(mask.list_offset(Rows::queries, batches * heads, 0));
      for (int rank = 0; rank < rows; ++rank)
        lists[mask.list_offset(Rows::keys, rank / 4, rank % 4) + 2] = rows - 1 - rank;
      mask.lists = lists.data();
      std::set<std::tuple<int, int, int>> seen;
      for (int rank = 0; rank < 2 * 3 * 4; ++rank) {
        const auto [batch, head, block] = mask.scheduled(Rows::keys, rank, 2, 3);
        EXPECT_TRUE(batch < 2 && head < 3 && block < 4);
        seen.emplace(batch, head, block);
      }
      EXPECT_EQ(seen.size(), 2U * 3 * 4);
      EXPECT_EQ(mask.scheduled(Rows::keys, 0, 2, 3).block, 3);
    }
  }
}

TEST(Attention, AveragesTheValuesThatEachQuerySees) {
  std::array<float, 3> zeros{};
  std::array<float, 3> values{1, 3, 8};
  std::array<float, 3> out{};
  std::array<float, 3> lse{};
  const auto tokens = [](std::array<float, 3>& data) {
    return Tensor(data.data(), DType::float32, Device::cpu(), {1, 3, 1, 1});
  };
  AttentionArgs args;
  args.q = args.k = tokens(zeros);
  args.v = tokens(values);
  args.causal = true;
  args.out = tokens(out);
  args.lse = Tensor(lse.data(), DType::float32, Device::cpu(), {1, 3, 1});
  api::attention(args, {});
  EXPECT_EQ(out, (std::array<float, 3>{1, 2, 4}));
  EXPECT_FLOAT_EQ(lse[2], std::log(3.0F));
}

TEST(Attention, TakesACompiledMaskInBothPasses) {
  const auto view = [](auto& data, DType dtype, std::initializer_list<std::int64_t> shape) {
    return Tensor(data.data(), dtype, Device::cpu(), shape);
  };
  std::array<std::uint8_t, 3> seen{1, 0, 1};
  std::array<std::int32_t, 6> lists{};
  std::array<std::int32_t, 4> entries{};
  std::vector<std::int32_t> bitmaps(std::size_t{2} * kBitmapWords);
  const CompileMaskArgs mask{.mask = view(seen, DType::boolean, {1, 1, 1, 3}),
                             .queries = 3,
                             .keys = 3,
                             .lists = view(lists, DType::int32, {1, 1, 2, 3}),
                             .entries = view(entries, DType::int32, {2, 2}),
                             .bitmaps = view(bitmaps, DType::int32, {1, 2, 128, 4})};
  compile_mask(mask, {});

  using Tokens = std::array<float, 3>;
  const auto tokens = [&](Tokens& data) { return view(data, DType::float32, {1, 3, 1, 1}); };
  Tokens zeros{}, values{1, 3, 9}, out{}, lse{}, grad_q{}, grad_k{}, grad_v{};
  AttentionCommon common{.q = tokens(zeros), .k = tokens(zeros), .v = tokens(values)};
  common.mask_lists = mask.lists;
  common.mask_entries = mask.entries;
  common.mask_bitmaps = mask.bitmaps;
  const Tensor sums = view(lse, DType::float32, {1, 3, 1});
  api::attention({common, tokens(out), sums}, {});
  EXPECT_EQ(out, (Tokens{5, 5, 5}));

  attention_backward({common, tokens(out), sums, tokens(out), std::nullopt, true, tokens(grad_q),
                      tokens(grad_k), tokens(grad_v)},
                     {});
  EXPECT_FLOAT_EQ(grad_v[0], 7.5F);
  EXPECT_EQ(grad_v[1], 0);
}

}  // namespace
}  // namespace merganser::attention
