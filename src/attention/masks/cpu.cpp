#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "attention/masks/problem.h"
#include "core/parallel.h"

namespace merganser::attention::masks {
namespace {

constexpr int kBlockElements = kMaskBlock * kMaskBlock;

Kind write_bitmap(const Problem& p, int bitmap) {
  const std::span words(p.bitmaps + std::int64_t{2} * bitmap * kBitmapWords, 2UL * kBitmapWords);
  std::ranges::fill(words, 0);
  const Problem::Block block = p.block(bitmap);
  int count = 0;
  for (int query = 0; query < kMaskBlock; ++query) {
    for (int key = 0; key < kMaskBlock; ++key) {
      const std::uint32_t bit = p.is_set(block, query, key) ? 1 : 0;
      words[query * kBitmapRowWords + key / 32] |= bit << key % 32;
      words[kBitmapWords + key * kBitmapRowWords + query / 32] |= bit << query % 32;
      count += static_cast<int>(bit);
    }
  }
  if (count == 0) return Kind::empty;
  return count == kBlockElements ? Kind::full : Kind::partial;
}

void write_lists(const Problem& p, Rows side, const std::vector<Kind>& kinds) {
  const int blocks = p.shape.blocks(side);
  const int others = p.shape.blocks(other(side));
  std::vector<int> order(static_cast<std::size_t>(p.planes()) * blocks);
  std::iota(order.begin(), order.end(), 0);
  for (const int row : order) {
    const int start = p.first_entry(side, row / blocks, row % blocks);
    int count = 0;
    for (int theirs = 0; theirs < others; ++theirs) {
      const int bitmap = p.bitmap(side, row / blocks, row % blocks, theirs);
      if (kinds[bitmap] != Kind::empty)
        p.write_entry(start + count++, theirs, bitmap, kinds[bitmap]);
    }
    for (int spare = count; spare < others; ++spare)
      p.write_entry(start + spare, 0, 0, Kind::empty);
    p.list(side, row)[0] = start;
    p.list(side, row)[1] = count;
  }
  std::ranges::sort(order, {}, [&](int row) { return std::pair(-p.list(side, row)[1], row); });
  for (int rank = 0; const int row : order) p.list(side, rank++)[2] = row;
}

}  // namespace

void run_on_cpu(const Problem& p, const Context& /*context*/) {
  std::vector<Kind> kinds(p.shape.bitmap_count);
  parallel_for(
      p.shape.bitmap_count, 1.0 * p.shape.bitmap_count * kBlockElements,
      [&](std::int64_t bitmap) { kinds[bitmap] = write_bitmap(p, static_cast<int>(bitmap)); });
  write_lists(p, Rows::queries, kinds);
  write_lists(p, Rows::keys, kinds);
}

}  // namespace merganser::attention::masks
