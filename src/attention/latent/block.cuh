#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "attention/latent/hopper.h"
#include "attention/paged/schedule.h"
#include "device/pipeline.cuh"
#include "device/shared_tile.cuh"

// What the roles of a thread block share.
namespace merganser::attention::latent {

using device::kTile;
using paged::kLatentKeySize;
using paged::kLatentValueSize;

inline constexpr int kGroupWarps = 4;
inline constexpr int kSummerWarps = 2 * kGroupWarps;
inline constexpr int kBlockRows = kGroupWarps * kTile;
inline constexpr int kStepKeys = 32;
inline constexpr int kStepBoxes = kStepKeys / kBoxKeys;
inline constexpr int kStages = 5;

// The ring of stages keeps all warps within three pieces of each other, so a piece's slot is free
// again by the time that it is needed.
inline constexpr int kPiecesAhead = 2;
inline constexpr int kPieceSlots = 8;

inline constexpr int kPanelColumns = 64;
inline constexpr int kKeyPanels = kLatentKeySize / kPanelColumns;
// The scorers' registers hold so many channels of the queries, and shared memory the others.
inline constexpr int kHeldChannels = 448;

// Weights may reach 2^kSlack, so that the summers seldom have to correct their sums.
inline constexpr float kSlack = 6;

// A piece's queries pass through the ring ahead of its keys.
inline constexpr int kQueryStages = 2;
inline constexpr int kStageQueries = kBlockRows / kQueryStages;

struct Parameters {
  paged::Problem problem;
  paged::Plan plan;
  int cluster_blocks;  // 1 or 2: the blocks that share a tile's keys and divide its rows
  bool reads_once;     // whether a typical request is one tile
  float slack;         // kSlack in the problem's unit
  CUtensorMap cache;   // [page][panel][slot][column]
};

struct Step {
  device::SwizzledMatrix<kBoxKeys> keys[kStepBoxes][kKeyPanels];
  std::uint16_t weight_storage[kBlockRows * kStepKeys];

  __device__ device::CoreMatrices<16 * kStepKeys, 128> weights() { return {weight_storage}; }
};

union alignas(1024) Stage {
  Step step;
  std::uint16_t queries[kStageQueries][kLatentKeySize + 8];  // padded for ldmatrix
};

// Keys go from the loader to the scorers and on to the summers. Queries end with the scorers.
struct StageSignals {
  device::Handover<> filled;
  device::Handover<> weighed;
  device::Handover<> emptied;  // by as many warps as there are summers, in each block
};

// For the two rows of each four lanes.
using RowFactors = float2[kGroupWarps][kWarpSize / 4];

// For each box of a step: kNoPage, kBadPage, or 0 if its page is in the cache.
struct alignas(4) MissingPages {
  std::int8_t of_box[kStepBoxes];

  [[nodiscard]] __device__ bool any() const { return *reinterpret_cast<const int*>(of_box) != 0; }
};

struct PlannedPiece {
  paged::Piece piece;  // with no rows after the last
  device::Handover<> planned;
};

struct Shared {
  Stage stages[kStages];
  device::SwizzledMatrix<kBlockRows> query_rest[(kLatentKeySize - kHeldChannels) / kPanelColumns];
  RowFactors corrections[kStages];  // of the sums, before a step is added to them
  RowFactors normalisers[kStages];  // of the sums, after a piece's last step
  RowFactors maxima[kStages];       // likewise, with `totals` a RowTotal
  RowFactors totals[kStages];
  MissingPages missing[kStages];
  StageSignals signals[kStages];
  PlannedPiece pieces[kPieceSlots];
  paged::Walk walk;
};

using StageCursor = device::RingCursor<StageSignals, kStages>;

// This block's place in its cluster.
__device__ inline int block_rank(const Parameters& p) {
  return static_cast<int>(blockIdx.x) & (p.cluster_blocks - 1);
}

// A piece with no keys takes one step with all masked, which spares every role a case.
__device__ inline int steps_of(const paged::Piece& piece) {
  return device::uniform(std::max(piece.blocks.end - piece.blocks.begin, 1));
}

// Slots from `end` on may hold NaN, which a weight of zero would not hide. So the box with the last
// key is loaded from so many slots earlier that it ends with that key.
__device__ inline int box_shift(int first_key, int end) {
  return min(max(first_key + kBoxKeys - end, 0), kBoxKeys);
}

// By a whole warp, which is done with the stage.
__device__ inline void release(const Parameters& p, StageSignals& signals) {
  signals.emptied.signal();
  __syncwarp();
  signals.emptied.arrive_in_block_if(device::lane_index() + 1 < p.cluster_blocks,
                                     block_rank(p) ^ 1);
}

// By whole warps: calls prepare(index) and then work(piece) for each piece of this block.
template <typename Work, typename Prepare>
__device__ __forceinline__ void for_each_piece(Shared& shared, Work&& work, Prepare&& prepare) {
#pragma unroll 1
  for (unsigned index = 0;; ++index) {
    prepare(index);
    auto& [piece, planned] = shared.pieces[index % kPieceSlots];
    planned.wait({index / kPieceSlots % 2});
    if (device::uniform(piece.rows) == 0) return;
    work(piece);
  }
}

template <typename Work>
__device__ __forceinline__ void for_each_piece(Shared& shared, Work&& work) {
  for_each_piece(shared, work, [](unsigned) {});
}

}  // namespace merganser::attention::latent
