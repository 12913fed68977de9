#pragma once

#include "core/tensor_map.h"
#include "delta/kda/chunk.cuh"
#include "device/pipeline.cuh"
#include "device/tma.cuh"

// What the roles of the Hopper kernel share.
namespace merganser::delta::hopper {

inline constexpr int kHeadSize = 128;
inline constexpr int kBoxChannels = 64;  // of one TMA load
inline constexpr int kBoxBytes = kChunk * kBoxChannels * 2;
inline constexpr int kStages = 6;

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

using StageChunk = Chunk<kHeadSize, 512>;

struct alignas(1024) Stage {
  StageChunk chunk;
  Handover<> loaded;
  Handover<Reader::async_units> prepared;
  Handover<> consumed;
  TokenRange rest;  // of the run, from this chunk on; a length of kNoMoreWork ends a role
  Item item;
};
inline constexpr int kNoMoreWork = -1;
using Cursor = RingCursor<Stage, kStages>;

struct Claim {
  Item item;
  unsigned index;
  bool found;
};

struct Shared {
  Stage stages[kStages];
  Handover<> gates_landed[kGateWarps];
  unsigned first_index;
  Claim claims[2];
};

// K^ needs only half of the space of the decays. V arrives in the other half.
__device__ inline SwizzledMatrix<kChunk>& values_of(StageChunk& chunk, int box) {
  return reinterpret_cast<SwizzledMatrix<kChunk>*>(chunk.decay[StageChunk::kSlices / 2])[box];
}

__device__ inline tma::Corner corner(TokenRange rest, int head, int channel) {
  return {{rest.batch, rest.begin, head, channel}};
}

__device__ inline bool reads_values(const Item& item) { return item.run.source != kIdentityState; }

}  // namespace merganser::delta::hopper
