#pragma once

#include <cstdint>

#include "delta/kda/schedule.h"
#include "device/shared_tile.cuh"

// One chunk in shared memory. docs/kda-kernel.md derives the names. With G the running sum of log
// decays inside the chunk, and q and k as given (their norms are applied as per-token factors):
//
//   K+ = k exp G     Q+ = q exp G     K^ = k exp(G_last - G)
//   A  = K+ (k exp -G)^T below the diagonal
//   P  = diag(output_weight) Q+ (k exp -G)^T up to the diagonal
//   X  = (I + diag(key_weight) A)^-1
//   U  = X (diag(value_weight) V - diag(key_weight) K+ S)
//   O  = diag(output_weight) Q+ S + P U          S' = diag(gamma) S + K^^T U
namespace merganser::delta {

using namespace device;

// exp(-G) must fit the exponent of float32 and bfloat16. So G restarts every 16 tokens, each token
// adds kHalvingsPerToken to how far it may fall, and decays carry a factor that centres their
// range.
inline constexpr float kHalvingsPerToken = 13;
inline constexpr float kHeadroomBits = kTile * kHalvingsPerToken / 2;
inline constexpr float kRemoveHeadroom = 0x1p-104F;

// This many halvings give a decay of zero. A gate that is held to it loses nothing, and differences
// of running sums keep their digits.
inline constexpr float kZeroHalvings = 160;
// A gate beyond this is no trained one, but a reset. Its chunk takes a slower path with no floor.
inline constexpr float kResetHalvings = 0x1p16F;

// The decays at the edges of a slice's two tiles of tokens, in slot_order. No pair of tokens within
// a tile meets its first gate, so what the floor takes from that gate, its excess, can be put back.
struct EdgeDecays {
  static constexpr std::uint32_t kNoExcess = 0x3f803f80;

  float totals[2][kTile];              // at the last token, with headroom
  std::uint32_t excess[2][kTile / 2];  // pairs of bfloat16
};

// Where the queries start, below the keys.
inline constexpr int kQueryRow = kChunk;

// A 32 x 32 matrix of tokens by tokens.
using TokenMatrix = CoreMatrices<512, 128>;
using TransposedTokenMatrix = CoreMatrices<128, 512>;

// kHatStep is the distance in bytes between groups of 8 channels of K^, which overwrites `decay`.
// At 1024, each slice overwrites only itself. At 512, K^ is dense but slices must go in order.
template <int kKeySize, int kHatStep>
struct Chunk {
  static constexpr int kSize = kKeySize;
  static constexpr int kSlices = kKeySize / kTile;  // of 16 channels

  // Rows of k, then of q; replaced by K+ and Q+.
  SwizzledMatrix<2 * kChunk> keys_queries[kKeySize / 64];
  // exp(G) with headroom; see decay_row.
  float decay[kSlices][kTile][2][kTile];
  union {
    EdgeDecays edges[kSlices];
    // X^T and then P. Both serve as scratch until they are written.
    std::uint16_t token_matrices[2][kChunk * kChunk];
  };

  // All in slot_order.
  float gamma[kKeySize];  // -0 marks a channel that is reset
  float value_weight[kChunk];
  float key_weight[kChunk];
  float output_weight[kChunk];

  // A slice's 16 channels in slot_order, for one row of the upper (0) or lower (1) tile of tokens.
  // Odd rows swap the tiles, which keeps writers and readers alike free of bank conflicts.
  __device__ float* decay_row(unsigned slice, unsigned tile, unsigned row) {
    return decay[slice][row][tile ^ (row % 2)];
  }

  using KHat = CoreMatrices<128, kHatStep>;
  __device__ KHat k_hat() { return {decay}; }
  __device__ TransposedTokenMatrix x_transposed() { return {token_matrices[0]}; }
  __device__ TokenMatrix p() { return {token_matrices[1]}; }
};

// One run for one head.
struct Item {
  int head;
  int key_head;
  Run run;
  int sequence_begin;  // only where there are checkpoints
};

// Runs are walked as `do { ... } while (advance(rest))`, so an empty one takes a single step,
// which carries its state across.
__device__ inline bool advance(TokenRange& rest) {
  rest.begin += kChunk;
  rest.length -= kChunk;
  return rest.length > 0;
}

// The same for a walk in either direction. `rest` always runs from its chunk to the run's end.
__device__ inline TokenRange first_chunk(TokenRange run, Pass pass) {
  const int skipped = pass == Pass::reverse ? max(chunks_in(run.length) - 1, 0) * kChunk : 0;
  return {run.batch, run.begin + skipped, run.length - skipped};
}
__device__ inline bool advance(TokenRange& rest, int run_begin, Pass pass) {
  if (pass != Pass::reverse) return advance(rest);
  rest.begin -= kChunk;
  rest.length += kChunk;
  return rest.begin >= run_begin;
}

__device__ constexpr bool uses_queries(Pass pass) {
  return pass == Pass::output || pass == Pass::reverse;
}

// A lane's two tile rows stand for neighbouring values, so that v and the output move in pairs.
__device__ inline int value_in_warp(int half) { return 2 * tile_row(0) + half; }

// Hands a block its items. The first is fixed; later ones are claimed as it gets free.
class ItemQueue {
 public:
  __device__ ItemQueue(const KdaProblem& problem, const Schedule& schedule, Pass pass)
      : problem_(problem), schedule_(schedule), pass_(pass) {}

  [[nodiscard]] __device__ unsigned size() const {
    return (schedule_.plan != nullptr ? queue().runs : problem_.sequences) * problem_.heads;
  }

  // By one warp: the index to take after `index`.
  [[nodiscard]] __device__ unsigned claim_after(unsigned index) const {
    if (schedule_.plan == nullptr) return gridDim.x + index;
    const unsigned claimed = lane_index() == 0 ? atomicAdd(&queue().next, 1U) : 0;
    return gridDim.x + __shfl_sync(kAllLanes, claimed, 0);
  }

  // False once the work has run out.
  __device__ bool find(unsigned index, Item& item) const {
    if (index >= size()) return false;
    const auto run = static_cast<int>(index / problem_.heads);
    item.head = static_cast<int>(index % problem_.heads);
    item.key_head = problem_.key_head(item.head);
    if (schedule_.plan == nullptr) {
      item.run = {{run, 0, problem_.tokens}, run, kCallersState, kCallersState};
    } else {
      item.run =
          (pass_ == Pass::summary ? schedule_.plan->summary_runs : schedule_.output_runs)[run];
    }
    item.sequence_begin =
        problem_.checkpoints.count > 0 ? problem_.range(item.run.sequence).begin : 0;
    return true;
  }

 private:
  [[nodiscard]] __device__ Queue& queue() const {
    return schedule_.plan->queues[static_cast<int>(pass_)];
  }

  const KdaProblem& problem_;
  const Schedule& schedule_;
  Pass pass_;
};

}  // namespace merganser::delta
