#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "attention/common/sm90/warpgroup.cuh"
#include "attention/mla/problem.h"
#include "attention/paged/scheduler.h"
#include "device/smem_tile.cuh"
#include "device/work_queue.cuh"

// What the roles of a thread block share.
namespace merganser::attention::mla::sm90 {

inline constexpr int kPvWarps = 2 * kWarpgroupWarps;
inline constexpr int kBlockRows = kWarpgroupRows;
inline constexpr int kStepKeys = 32;
inline constexpr int kBoxKeys = 8;  // of a producer warp
inline constexpr int kStepBoxes = kStepKeys / kBoxKeys;
inline constexpr int kStages = 5;

// The pipeline keeps all warps within three work tiles of each other, so a slot is free again by
// the time that it is needed, and has no empty barrier.
inline constexpr int kTilesAhead = 2;
inline constexpr int kWorkSlots = 8;

inline constexpr int kPanelColumns = 64;
inline constexpr int kKeyPanels = kLatentKeySize / kPanelColumns;
// So many channels of Q are in the QK warpgroup's registers, and the others in shared memory.
inline constexpr int kRegisterChannels = 448;

// Probs may reach 2^kSlack, so that the PV warpgroups seldom rescale their accumulators.
inline constexpr float kSlack = 6;

// A work tile's Q passes through the pipeline ahead of its keys.
inline constexpr int kQueryStages = 2;
inline constexpr int kStageQueries = kBlockRows / kQueryStages;

// How keys reach a stage.
enum class Load : std::uint8_t {
  tma,     // a box at a time: 16-bit keys of 576 channels in pages of whole boxes, with no window
  gather,  // a key at a time, by cp.async: any cache
};

struct Parameters {
  Problem problem;
  paged::Plan plan;
  int cluster_blocks;  // 1 or 2: the blocks that share a tile's keys and divide its rows
  bool reads_once;     // whether a typical request is one tile
  float slack;         // kSlack in the problem's unit
  CUtensorMap cache;   // for Load::tma: [page][panel][slot][column]
};

struct Step {
  device::SwizzledMatrix<kBoxKeys> keys[kStepBoxes][kKeyPanels];
  std::uint16_t prob_storage[kBlockRows * kStepKeys];

  __device__ device::CoreMatrices<16 * kStepKeys, 128> probs() { return {prob_storage}; }
};

union alignas(1024) Stage {
  Step step;
  std::uint16_t queries[kStageQueries][kLatentKeySize + 8];  // padded for ldmatrix
};

// Keys go from the producer to the QK warpgroup and on to the PV warpgroups. Q ends with the QK
// warpgroup.
struct StageBarriers {
  device::Mbarrier<> full;
  device::Mbarrier<> probs_full;
  device::Mbarrier<> empty;  // by kPvWarps warps in each block of the cluster
};

// For the two rows of each four lanes.
using RowFactors = float2[kWarpgroupWarps][kWarpSize / 4];

// For each box of a step: kNoPage, kBadPage, or 0 if its page is in the cache.
struct alignas(4) MissingPages {
  std::int8_t of_box[kStepBoxes];

  [[nodiscard]] __device__ bool any() const { return *reinterpret_cast<const int*>(of_box) != 0; }
};

// The work tile after the last has no rows.
using WorkQueue = device::WorkQueue<paged::KvSplit, kWorkSlots>;

struct SharedStorage {
  Stage stages[kStages];
  device::SwizzledMatrix<kBlockRows> q_tail[(kLatentKeySize - kRegisterChannels) / kPanelColumns];
  RowFactors corrections[kStages];  // of the accumulator, before a step is added to it
  RowFactors normalisers[kStages];  // of the accumulator, after the last step
  RowFactors statistics[kStages];   // likewise: a whole tile's lse, or a split's maxima
  RowFactors totals[kStages];       // of a split's probs
  MissingPages missing[kStages];    // for Load::tma
  StageBarriers barriers[kStages];
  WorkQueue work_queue;
  paged::TileScheduler scheduler;
};

using State = device::PipelineState<StageBarriers, kStages>;

// This block's place in its cluster.
__device__ inline int block_rank(const Parameters& p) {
  return static_cast<int>(blockIdx.x) & (p.cluster_blocks - 1);
}

// A split with no keys takes one step with all masked, which spares every role a case.
__device__ inline int steps_of(const paged::KvSplit& work) {
  return device::uniform(std::max(work.blocks.end - work.blocks.begin, 1));
}

// Slots from `end` on may hold NaN, which a prob of zero would not hide. So the box with the last
// key is loaded from so many slots earlier that it ends with that key.
__device__ inline int box_shift(int first_key, int end) {
  return min(max(first_key + kBoxKeys - end, 0), kBoxKeys);
}

// By a whole warp, which is done with the stage.
__device__ inline void release(const Parameters& p, StageBarriers& barriers) {
  barriers.empty.arrive();
  __syncwarp();
  barriers.empty.arrive_remote_if(device::lane_index() + 1 < p.cluster_blocks, block_rank(p) ^ 1);
}

// By whole warps: calls prepare(cursor, is_first) and then visit(work) for each work tile of this
// block.
template <typename Visit, typename Prepare>
__device__ __forceinline__ void for_each_work_tile(SharedStorage& shared, Visit&& visit,
                                                   Prepare&& prepare) {
  WorkQueue::Cursor queue(shared.work_queue);
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    prepare(queue, is_first);
    const paged::KvSplit& work = queue.pop();
    if (device::uniform(work.rows) == 0) return;
    visit(work);
  }
}

template <typename Visit>
__device__ __forceinline__ void for_each_work_tile(SharedStorage& shared, Visit&& visit) {
  for_each_work_tile(shared, visit, [](WorkQueue::Cursor, bool) {});
}

}  // namespace merganser::attention::mla::sm90
