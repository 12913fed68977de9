#include "moe/routing/sort_config.h"

#include <algorithm>
#include <bit>

namespace merganser::routing {
namespace {

constexpr int kMaxCounters = 20 << 10;  // 80 KB of shared memory
constexpr int kMaxDigitBits = 11;
// Up to here, a second launch costs more than it saves.
constexpr int kSingleBlockSlots = 4096;
constexpr int kSlotsPerBlock = 2048;
// Each block reads the counts of all.
constexpr int kMaxBlocks = 64;

int key_bits(int limit) { return std::max<int>(std::bit_width<unsigned>(limit), 1); }

}  // namespace

SortShape::SortShape(int slots, int bins)
    : slots(slots),
      bins(bins),
      blocks(slots <= kSingleBlockSlots ? 1
                                        : std::min(ceil_div(slots, kSlotsPerBlock), kMaxBlocks)),
      warps(std::min(kMaxCounters / bins, kMaxSortWarps)),
      slots_per_warp(ceil_div(slots, blocks * warps * kWarpSize) * kWarpSize) {}

RadixSortConfig::RadixSortConfig(const ScatterProblem& p)
    : passes(ceil_div(key_bits(p.rows), kMaxDigitBits)),
      digit_bits(ceil_div(key_bits(p.rows), passes)),
      shape(p.tokens * p.k, 1 << digit_bits) {}

RadixSortWorkspace::RadixSortWorkspace(const ScatterProblem& p, void* memory) : carver(memory) {
  const SortShape shape = RadixSortConfig(p).shape;
  starts = carver.take<int>(p.rows + 1);
  block_histograms = carver.take<int>(shape.block_histogram_size());
  for (int*& buffer : pairs) buffer = carver.take<int>(std::size_t{2} * shape.slots);
}

std::size_t workspace_size(const ExpertSortProblem& p) {
  return sizeof(int) * SortShape(p.tokens * p.k, p.experts + 1).block_histogram_size();
}

std::size_t workspace_size(const ScatterProblem& p) { return RadixSortWorkspace(p).carver.size(); }

}  // namespace merganser::routing
