#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/common/sm90/warpgroup.cuh"
#include "attention/dense_backward/sm90/plan.h"
#include "device/pipeline.cuh"
#include "device/sm90/tma.cuh"
#include "device/smem_tile.cuh"

// What the warps of a block share. A block *owns* rows of one side and *streams* those of the
// other. A side's *qk* operand is q or k, and its *vdo* operand is grad_out or v.
namespace merganser::attention::dense_backward::sm90 {

inline constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
inline constexpr int kProducerWarps = 3;
inline constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;

// The gradients that one launch makes.
enum class Pass : std::uint8_t { fused, keys, queries };

struct Parameters {
  CUtensorMap owned_qk, owned_vdo, streamed_qk, streamed_vdo;
  Masks masks;
  Scoring scoring;
  LogitUnit unit;  // of the logits
  RowTerms terms;
  TileQueue queue;
  Output grad_q, grad_k, grad_v;
  int group;
  bool has_grad_lse;
};

struct WorkTile {
  Band band;
  int batch;
  int first;  // of the owned rows
  Range own;  // empty when there are no more work tiles
  Range query_heads;
  int key_head;
  int first_terms;  // the row block of RowTerms with which the sequence starts
  int block_index;  // in [slices, row blocks]
};

struct Step {
  enum Kind : std::uint8_t {
    whole,    // every query sees every key
    banded,   // only the band hides some, and it leaves no query with a sole key
    general,  // anything else
    end,      // of the work tile; it has no rows
  };

  int kind;
  int block_index;  // of its queries in [heads, row blocks]
  int first;
  int head;
  int bitmap;
};

template <typename Element, int kShape, Pass kPass>
struct Config {
  using T = Element;
  static constexpr bool kFused = kPass == Pass::fused;
  static constexpr Rows kSide = kPass == Pass::queries ? Rows::queries : Rows::keys;
  static constexpr Sharing kSharing =
      kSide == Rows::keys ? kShapes[kShape].sharing : Sharing::joint;
  static constexpr int kHeadSize = kShapes[kShape].head_size;
  static constexpr int kValueSize = kShapes[kShape].value_size;
  static constexpr int kOwnedRows = kShapes[kShape].owned_rows(kSide);
  static constexpr int kStep =
      kSide == Rows::keys ? kShapes[kShape].query_step : kShapes[kShape].key_step;
  static constexpr int kFragments = kStep / kFragmentSize;

  template <int kRows, int kColumns>
  using Matrix = device::SwizzledMatrix<kRows>[kColumns / kBlockColumns];

  // What passes from one warpgroup to the other, in this step and the one before.
  struct Nothing {};
  struct FusedExchange {
    Matrix<kOwnedRows, kStep> grad_scores[2];  // keys by queries
    AccTile grad_q[kConsumerWarps];            // on its way out
  };
  struct RoleExchange {
    uint4 factors[2][kFragments][kWarpgroupThreads];
  };
  using Exchange =
      std::conditional_t<kFused, FusedExchange,
                         std::conditional_t<kSharing == Sharing::by_role, RoleExchange, Nothing>>;

  struct alignas(1024) Resident : Exchange {
    Matrix<kOwnedRows, kHeadSize + kValueSize> owned;

    __device__ auto* qk() { return owned; }
    __device__ auto* vdo() { return owned + kHeadSize / kBlockColumns; }
  };

  struct alignas(16) StepInfo {
    float lse[kStep];
    float delta[kStep];
    Step step;
  };

  static constexpr int kMostStages = 4;
  static constexpr int kQkBytes = sizeof(Matrix<kStep, kHeadSize>) + sizeof(StepInfo);
  static constexpr int kVdoBytes = sizeof(Matrix<kStep, kValueSize>);
  static constexpr int kSharedBytes = 227 << 10;
  static constexpr int kBarrierBytes = 512;  // work tiles included
  static constexpr int kPipelineBytes = kSharedBytes - kBarrierBytes - sizeof(Resident);
  static constexpr int kVdoStages = std::min(kPipelineBytes / (kQkBytes + kVdoBytes), kMostStages);
  static constexpr int kQkStages =
      std::min((kPipelineBytes - kVdoStages * kVdoBytes) / kQkBytes, kMostStages);
  static constexpr int kWorkStages = 2;

  struct SharedStorage {
    Resident resident;
    Matrix<kStep, kHeadSize> qk[kQkStages];
    Matrix<kStep, kValueSize> vdo[kVdoStages];
    StepInfo info[kQkStages];
    WorkTile work_tiles[kWorkStages];

    device::StageBarriers<> owned_barriers;
    device::Pipeline<kQkStages> qk_pipeline;
    device::Pipeline<kVdoStages> vdo_pipeline;
    device::Pipeline<kWorkStages> work_pipeline;
    device::Pipeline<2> exchange_pipeline;
    device::Mbarrier<> grad_scores_stored;
    device::Mbarrier<> landed[kProducerWarps];

    // By one thread.
    __device__ void init() {
      owned_barriers.init(kWarpSize, kConsumerThreads);
      for (auto& stage : qk_pipeline.stages) stage.init(kWarpSize, kConsumerThreads);
      for (auto& stage : vdo_pipeline.stages) stage.init(kWarpSize, kConsumerThreads);
      for (auto& stage : work_pipeline.stages)
        stage.init(kWarpSize, kConsumerThreads + (kProducerWarps - 1) * kWarpSize);
      for (auto& stage : exchange_pipeline.stages) stage.init(kWarpgroupThreads, kWarpgroupThreads);
      grad_scores_stored.init(kConsumerWarps);
      for (auto& barrier : landed) barrier.init(1);
    }
  };
  static_assert(sizeof(SharedStorage) <= kSharedBytes);

  // The band with the owned rows for queries.
  __device__ static Band from_owner(const Band& band) {
    return kSide == Rows::queries ? band : band.transposed();
  }

  // Calls visit(work) for each work tile that the first producer warp claims.
  template <typename Visit>
  __device__ __forceinline__ static void for_each_work_tile(SharedStorage& shared, Visit&& visit) {
#pragma unroll 1
    for (device::PipelineState state(shared.work_pipeline.stages);; state.advance()) {
      state.consumer_wait();
      const WorkTile& work = shared.work_tiles[state.index()];
      if (device::uniform(work.own.empty())) return;
      visit(work);
      state.consumer_release();
    }
  }
};

}  // namespace merganser::attention::dense_backward::sm90
