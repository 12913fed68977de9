#include "routing/rows/sort_plan.h"

#include <algorithm>
#include <bit>

namespace merganser::routing {
namespace {

constexpr int kMaxCounters = 20 << 10;  // 80 KB of shared memory
constexpr int kMaxDigitBits = 11;
// Up to here, a second launch costs more than it saves.
constexpr int kSlotsOfLoneBlock = 4096;
constexpr int kSlotsPerBlock = 2048;
// Each block reads the counts of all.
constexpr int kMaxBlocks = 64;

int key_bits(int limit) { return std::max<int>(std::bit_width<unsigned>(limit), 1); }

}  // namespace

SortShape::SortShape(int slots, int bins)
    : slots(slots),
      bins(bins),
      blocks(slots <= kSlotsOfLoneBlock ? 1
                                        : std::min(ceil_div(slots, kSlotsPerBlock), kMaxBlocks)),
      warps(std::min(kMaxCounters / bins, kMaxSortWarps)),
      run(ceil_div(slots, blocks * warps * kWarpSize) * kWarpSize) {}

GroupingPlan::GroupingPlan(const ScatterProblem& p)
    : passes(ceil_div(key_bits(p.rows), kMaxDigitBits)),
      digit_bits(ceil_div(key_bits(p.rows), passes)),
      shape(p.tokens * p.k, 1 << digit_bits) {}

std::size_t workspace_size(const ExpertSortProblem& p) {
  return sizeof(int) * SortShape(p.tokens * p.k, p.experts + 1).shared_counts();
}

// The starts, the counts, and keys and slots for a pass to read and for it to write.
std::size_t workspace_size(const ScatterProblem& p) {
  const SortShape shape = GroupingPlan(p).shape;
  return sizeof(int) * (p.rows + 1 + shape.shared_counts() + std::size_t{4} * shape.slots);
}

}  // namespace merganser::routing
