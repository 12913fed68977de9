#pragma once

#include "delta/kda/hopper/ring.cuh"
#include "delta/kda/prepare.cuh"

// Each prepare warp takes every fourth chunk, makes its operands, and starts the load of v.
namespace merganser::delta::hopper {

// Rows past a run's end belong to another sequence, or hold anything.
__device__ inline void clear_rows_from(StageChunk& chunk, int tokens) {
  std::uint32_t piece = lane_index();  // 16 bytes of a row of k or q
  pin(piece);                          // Or its addresses would be kept in registers all the while.
  auto& rows = chunk.keys_queries[piece / 8 % 2];
#pragma unroll 1
  for (int token = tokens; token < kChunk; ++token) {
    *reinterpret_cast<uint4*>(
        rows.at(token + piece / 16 * StageChunk::kQueryRow, piece % 8 * 8)) = {};
  }
  __syncwarp();
}

template <typename T, Rule kRule, Pass kPass>
__device__ void prepare_role(const Parameters& parameters, Shared& shared, int warp) {
  constexpr bool kWithQueries = uses_queries(kPass);
  for (Cursor stage(shared.stages, warp);; stage.advance(kPrepareWarps)) {
    // Another warp prepared this stage's last lap, so first make sure that lap is over.
    stage->consumed.wait(stage.lap().previous());
    stage->loaded.wait(stage.lap());
    StageChunk& chunk = stage->chunk;
    const Item& item = stage->item;
    const TokenRange& rest = stage->rest;
    if (rest.length == kNoMoreWork) return;
    if (rest.length < kChunk) clear_rows_from(chunk, rest.length);

    const std::uint32_t beta = load_beta(parameters.problem, rest, item.head);
    const ChannelSums sums = prepare_slices<T, kWithQueries, StageChunk::kSlices, kRule>(chunk, 0);

    // The decays are spent, so V can land on them while the triangle is inverted.
    fence_async_proxy();
    __syncwarp();
    if (elect_one() && rest.length > 0 && reads_values(item)) {
      const std::uint32_t barrier = stage->prepared.expect_bytes(2 * kBoxBytes);
      for (int box = 0; box < 2; ++box) {
        tma::load(&values_of(chunk, box), parameters.v, corner(rest, item.head, box * kBoxChannels),
                  barrier);
      }
    }
    finish_chunk<kWithQueries>(chunk, parameters.problem, sums, beta);
    stage->prepared.signal();
  }
}

}  // namespace merganser::delta::hopper
