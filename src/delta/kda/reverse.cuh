#pragma once

#include "delta/kda/record.cuh"
#include "delta/kda/state.cuh"
#include "device/mma.cuh"

namespace merganser::delta {

// Takes a warp's 16 rows of the state's gradient back through one chunk, given those of dO^T:
//
//   Y = X^T (P^T dO + K^ dS')
//   dS = diag(gamma) dS' + Q+^T diag(output_weight) dO - K+^T diag(key_weight) Y
template <int kSlices, typename Chunk>
__device__ void reverse(Tile (&state)[kSlices], Chunk& chunk, const Tile (&grad_out)[2],
                        const Record& record) {
  Tile grad_u[2]{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      mma(grad_u[j], pack<bf16>(grad_out[i]),
          load_tile_transposed<bf16>(chunk.p().lane_address(i * kTile, j * kTile)));
    }
  }
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const auto rounded = pack<bf16>(state[slice]);
    record.store_state(slice, rounded);
#pragma unroll
    for (int j = 0; j < 2; ++j)
      mma(grad_u[j], rounded,
          load_tile<bf16>(chunk.k_hat().lane_address(j * kTile, slice * kTile)));
  }

  // Against the rows of K+, and then those of Q+.
  PackedTile<bf16> factors[4];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    Tile y{};
#pragma unroll
    for (int i = j; i < 2; ++i) {
      mma(y, pack<bf16>(grad_u[i]),
          load_tile<bf16>(chunk.x_transposed().lane_address(j * kTile, i * kTile)));
    }
    record.store_solved(j, pack<bf16>(y));
    factors[j] = pack<bf16>(y * (Columns::load(&chunk.key_weight[j * kTile]) * -1));
    factors[2 + j] = pack<bf16>(grad_out[j] * Columns::load(&chunk.output_weight[j * kTile]));
  }
  decay_state(state, chunk);
  // The queries' products come first, for they need not wait for Y.
#pragma unroll
  for (int j = 3; j >= 0; --j) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      mma(state[slice], factors[j],
          load_tile_transposed<bf16>(
              chunk.keys_queries[slice / 4].lane_address(j * kTile, slice % 4 * kTile)));
    }
  }
}

}  // namespace merganser::delta
