#pragma once

#include "gemm/mainloop/sm80/scheduler.h"

// What the host decides before it launches a kernel of the sm80 or the sm120 tier.
namespace merganser::matmul::sm80 {

// A block's tile, as warps that each hold a column of Patches.
template <int kWarpsDown_, int kWarpsAcross_, int kPatches_, int kTileKBytes_>
struct BlockShape {
  static constexpr int kWarpsAcross = kWarpsAcross_;
  static constexpr int kWarps = kWarpsDown_ * kWarpsAcross;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kPatches = kPatches_;
  static constexpr int kRows = kWarpsDown_ * kPatches * 16;
  static constexpr int kColumns = kWarpsAcross * 64;
  static constexpr int kTileKBytes = kTileKBytes_;  // of a row, in one stage
};

// Only for the sm80 tier, and for aligned 16-bit operands. Its stages are short along K so that
// four fit.
using Large = BlockShape<2, 4, 4, 64>;    // 128 x 256
using Medium = BlockShape<4, 2, 2, 128>;  // 128 x 128
using Small = BlockShape<4, 1, 1, 128>;   // 64 x 64

enum class TileSize : std::uint8_t { large, medium, small };

// The most that a block can have on every card.
inline constexpr int kMaxSharedBytes = 99 << 10;

// How an operand gets to shared memory.
struct Access {
  Major major;   // how it lies there: never `neither`
  bool aligned;  // whether it can move 16 bytes at a time
};

struct Plan {
  Product product;
  Access a;
  Access b;
  TileSize size;
  TileScheduler scheduler;
};

inline Product paired(Product product, const Fusion& fusion) {
  product.pairs_halves = fusion.pairs_halves();
  return product;
}

// Why a tier cannot run a product whose pairs_halves is set, or cannot follow its tiling.
MERGANSER_API Refusal plan_refusal(const Product& product, Tier tier);

// For a product that is not empty. It throws Unsupported for one that the tier refuses.
MERGANSER_API Plan make_plan(const Product& product, Tier tier, int multiprocessors);

}  // namespace merganser::matmul::sm80
