#pragma once

#include "attention/latent/block.cuh"
#include "attention/paged/schedule.cuh"

namespace merganser::attention::latent {

// A walk of the schedule takes more registers than the loader has. So one of the summers walks it
// for all, between pieces, when it holds no sums.

// By the whole warp.
__device__ __forceinline__ void start_planning(const Parameters& p, Shared& shared) {
  const int worker = static_cast<int>(blockIdx.x) >> (p.cluster_blocks - 1);
  const paged::Walk walk = paged::start_walk(p.problem, p.plan, worker);
  if (device::lane_index() == 0) shared.walk = walk;
}

// By the whole warp, before it takes piece `index` itself.
__device__ __forceinline__ void plan_ahead(const Parameters& p, Shared& shared, unsigned index) {
  __syncwarp();
  paged::Walk walk = shared.walk;
#pragma unroll 1
  for (unsigned next = index == 0 ? 0 : index + kPiecesAhead; next <= index + kPiecesAhead;
       ++next) {
    paged::Piece found{};
    walk.next(p.problem, p.plan, found);
    __syncwarp();
    if (device::elect_one()) {
      auto& [piece, planned] = shared.pieces[next % kPieceSlots];
      piece = found;
      planned.arrive_expecting(0);
      shared.walk = walk;
    }
  }
}

}  // namespace merganser::attention::latent
