#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/dense/hopper/backward/plan.h"
#include "device/pipeline.cuh"
#include "device/shared_tile.cuh"
#include "device/tma.cuh"

// What the warps of a block share. A block *owns* rows of one side and *streams* those of the
// other. Each side has a *head* operand (q or k), and a *value* operand (grad_out or v).
namespace merganser::attention::dense::hopper::backward {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kConsumerWarps = 2 * kGroupWarps;
inline constexpr int kConsumerThreads = 2 * kGroupThreads;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kThreads = kGroupThreads + kConsumerThreads;

// The gradients that one launch makes.
enum class Pass : std::uint8_t { fused, keys, queries };

struct Parameters {
  CUtensorMap owned_head, owned_value, streamed_head, streamed_value;
  Masks masks;
  Scoring scoring;
  Unit unit;  // of the logits
  RowTerms terms;
  Queue queue;
  Output grad_q, grad_k, grad_v;
  int group;
  bool has_grad_lse;
};

struct Job {
  Band band;
  int batch;
  int first;  // of the owned rows
  Range own;  // empty when there are no more jobs
  Range query_heads;
  int key_head;
  int first_terms;  // the strip of RowTerms with which the sequence starts
  int place;        // in [slices, strips]
};

struct Step {
  enum Kind : std::uint8_t {
    whole,    // every query sees every key
    banded,   // only the band hides some, and it leaves no query with a sole key
    general,  // anything else
    end,      // of the job; it has no rows
  };

  int kind;
  int place;  // of its queries in [heads, strips]
  int first;
  int head;
  int bitmap;
};

// The two hand-overs of a place in shared memory.
struct Signals {
  device::Handover<> filled, emptied;

  __device__ void init(int readers, int writers = 1) {
    filled.init(writers);
    emptied.init(readers);
  }
};

template <typename Element, int kShape, Pass kPass>
struct Block {
  using T = Element;
  static constexpr bool kFused = kPass == Pass::fused;
  static constexpr Rows kSide = kPass == Pass::queries ? Rows::queries : Rows::keys;
  static constexpr Fit kFit = kSide == Rows::keys ? kShapes[kShape].fit : Fit::at_once;
  static constexpr int kHeadSize = kShapes[kShape].head_size;
  static constexpr int kValueSize = kShapes[kShape].value_size;
  static constexpr int kOwnedRows = kShapes[kShape].owned_rows(kSide);
  static constexpr int kStep =
      kSide == Rows::keys ? kShapes[kShape].query_step : kShapes[kShape].key_step;
  static constexpr int kTiles = kStep / device::kTile;

  template <int kRows, int kColumns>
  using Matrix = device::SwizzledMatrix<kRows>[kColumns / kBlockColumns];

  // What passes from one warpgroup to the other, in this step and the one before.
  struct Nothing {};
  struct FusedExchange {
    Matrix<kOwnedRows, kStep> grad_scores[2];  // keys by queries
    Fragment grad_q[kConsumerWarps];           // on its way out
  };
  struct RoleExchange {
    uint4 factors[2][kTiles][kGroupThreads];
  };
  using Exchange =
      std::conditional_t<kFused, FusedExchange,
                         std::conditional_t<kFit == Fit::by_role, RoleExchange, Nothing>>;

  struct alignas(1024) Resident : Exchange {
    Matrix<kOwnedRows, kHeadSize + kValueSize> owned;

    __device__ auto* head() { return owned; }
    __device__ auto* value() { return owned + kHeadSize / kBlockColumns; }
  };

  struct alignas(16) Notes {
    float lse[kStep];
    float row_sum[kStep];
    Step step;
  };

  static constexpr int kMostStages = 4;
  static constexpr int kHeadBytes = sizeof(Matrix<kStep, kHeadSize>) + sizeof(Notes);
  static constexpr int kValueBytes = sizeof(Matrix<kStep, kValueSize>);
  static constexpr int kSharedBytes = 227 << 10;
  static constexpr int kSignalBytes = 512;  // jobs included
  static constexpr int kRingBytes = kSharedBytes - kSignalBytes - sizeof(Resident);
  static constexpr int kValueStages =
      std::min(kRingBytes / (kHeadBytes + kValueBytes), kMostStages);
  static constexpr int kHeadStages =
      std::min((kRingBytes - kValueStages * kValueBytes) / kHeadBytes, kMostStages);
  static constexpr int kJobs = 2;

  struct Shared {
    Resident resident;
    Matrix<kStep, kHeadSize> heads[kHeadStages];
    Matrix<kStep, kValueSize> values[kValueStages];
    Notes notes[kHeadStages];
    Job jobs[kJobs];

    Signals resident_signals;
    Signals head_signals[kHeadStages];
    Signals value_signals[kValueStages];
    Signals job_signals[kJobs];
    Signals exchange_signals[2];
    device::Handover<> grad_scores_stored;
    device::Handover<> landed[kLoaderWarps];

    // By one thread.
    __device__ void init() {
      resident_signals.init(kConsumerWarps);
      for (Signals& signals : head_signals) signals.init(kConsumerWarps);
      for (Signals& signals : value_signals) signals.init(kConsumerWarps);
      for (Signals& signals : job_signals) signals.init(kConsumerWarps + kLoaderWarps - 1);
      for (Signals& signals : exchange_signals) signals.init(kGroupWarps, kGroupWarps);
      grad_scores_stored.init(kConsumerWarps);
      for (auto& handover : landed) handover.init(1);
    }
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  // The band with the owned rows for queries.
  __device__ static Band from_owner(const Band& band) {
    return kSide == Rows::queries ? band : band.transposed();
  }

  // Calls serve(job) for each job that the first loader claims.
  template <typename Serve>
  __device__ __forceinline__ static void for_each_job(Shared& shared, Serve&& serve) {
#pragma unroll 1
    for (device::RingCursor slot(shared.job_signals);; slot.advance()) {
      slot->filled.wait(slot.lap());
      const Job& job = shared.jobs[slot.index()];
      if (device::uniform(job.own.empty())) return;
      serve(job);
      slot->emptied.signal();
    }
  }
};

}  // namespace merganser::attention::dense::hopper::backward
