#pragma once

#include "core/tensor_map.h"
#include "delta/kda/hopper/chunks.cuh"
#include "device/pipeline.cuh"
#include "device/tma.cuh"

// What the roles of the Hopper kernel share.
namespace merganser::delta::hopper {

template <Rule kRule>
inline constexpr int kStages = kRule == Rule::kda ? 6 : 7;

inline constexpr int kStateWarps = 8;
inline constexpr int kPrepareWarps = 4;
inline constexpr int kGateWarps = 4;
inline constexpr int kThreads = (kStateWarps + kPrepareWarps + kGateWarps) * kWarpSize;

struct Parameters {
  CUtensorMap q, k, v, g;
  KdaProblem problem;
  Schedule schedule;
  unsigned out_row_bytes;  // in 32 bits, so that a row's address is one instruction
};

template <Rule kRule>
struct alignas(1024) Stage {
  StageChunk<kRule> chunk;
  Handover<> loaded;
  Handover<Reader::async_units> prepared;
  Handover<> consumed;
  alignas(16)
      TokenRange rest;  // of the run, from this chunk on; a length of kNoMoreWork ends a role
  Item item;
};
inline constexpr int kNoMoreWork = -1;
template <Rule kRule>
using Cursor = RingCursor<Stage<kRule>, kStages<kRule>>;

struct Claim {
  Item item;
  unsigned index;
  bool found;
};

template <Rule kRule>
struct Shared {
  Stage<kRule> stages[kStages<kRule>];
  Handover<> gates_landed[kGateWarps];
  unsigned first_index;
  Claim claims[2];
};

__device__ inline tma::Corner corner(TokenRange rest, int head, int channel) {
  return {{rest.batch, rest.begin, head, channel}};
}

template <Pass kPass>
__device__ bool reads_values(const Item& item) {
  return kPass != Pass::summary || item.run.source != kIdentityState;
}

// By one lane.
__device__ void start_value_loads(const Parameters& parameters, auto& chunk, TokenRange rest,
                                  int head, auto& landed) {
  const std::uint32_t barrier = landed.expect_bytes(kBoxes * kBoxBytes);
  for (int box = 0; box < kBoxes; ++box) {
    tma::load(&chunk.values(box), parameters.v, corner(rest, head, box * kBoxChannels), barrier);
  }
}

}  // namespace merganser::delta::hopper
