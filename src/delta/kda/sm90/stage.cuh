#pragma once

#include "core/tensor_map.h"
#include "delta/kda/sm90/operands.cuh"
#include "device/pipeline.cuh"
#include "device/sm90/tma.cuh"

// The sm90 kernel's shared memory. A stage goes from the producer (full) to a prepare warp
// (prepared) to the consumers, which release it (empty).
namespace merganser::delta::kda::sm90 {

struct Parameters {
  CUtensorMap q, k, v, g;
  KdaProblem problem;
  Schedule schedule;
  unsigned out_row_bytes;  // in 32 bits, so that a row's address is one instruction
};

template <Rule kRule>
struct alignas(1024) Stage {
  StageChunk<kRule> chunk;
  Mbarrier<> full;
  Mbarrier<Proxy::async> prepared;
  Mbarrier<> empty;
  // Of the segment, from this chunk on. A length of kNoMoreWork ends a role.
  alignas(16) TokenRange rest;
  WorkTile work;

  // As in StageBarriers, which as a base brings generic addresses and more code into the kernels.
  __device__ void producer_acquire(Phase phase) { empty.wait(phase.previous()); }
  __device__ void consumer_wait(Phase phase) { full.wait(phase); }
};
inline constexpr int kNoMoreWork = -1;

struct Claim {
  WorkTile work;
  unsigned index;
  bool found;
};

template <Rule kRule>
struct Shared {
  Stage<kRule> stages[kStages<kRule>];
  Mbarrier<> gates_full[kProducerWarps];
  unsigned first_index;
  Claim claims[2];
};

__device__ inline tma::Coordinates corner(TokenRange rest, int head, int channel) {
  return {{rest.batch, rest.begin, head, channel}};
}

template <Pass kPass>
__device__ bool reads_values(const WorkTile& work) {
  return kPass != Pass::summary || work.segment.source != kIdentityState;
}

// By one lane.
__device__ void start_value_loads(const Parameters& parameters, auto& chunk, TokenRange rest,
                                  int head, auto& full) {
  const std::uint32_t barrier = full.expect_tx(kBoxes * kBoxBytes);
  for (int box = 0; box < kBoxes; ++box) {
    tma::load(&chunk.values(box), parameters.v, corner(rest, head, box * kBoxChannels), barrier);
  }
}

}  // namespace merganser::delta::kda::sm90
