#pragma once

#include <cstddef>

#include "delta/kda/fast_gates.cuh"
#include "delta/kda/hopper/ring.cuh"

// Each prepare warp takes every fourth chunk, and makes its operands.
namespace merganser::delta::hopper {

// Rows past a run's end belong to another sequence, or hold anything.
__device__ void clear_rows_from(auto& chunk, int tokens) {
  std::uint32_t piece = lane_index();  // 16 bytes of a row of k or q
  pin(piece);                          // Or its addresses would be kept in registers all the while.
  auto& rows = chunk.keys_queries[piece / 8 % 2];
#pragma unroll 1
  for (int token = tokens; token < kChunk; ++token) {
    *reinterpret_cast<uint4*>(rows.at(token + piece / 16 * kQueryRow, piece % 8 * 8)) = {};
  }
  __syncwarp();
}

// Shared memory is busy, so these are read by one load. The compiler would wait for each in turn.
struct Label {
  TokenRange rest;
  int head;

  __device__ static Label of(const Stage<Rule::kda>& stage) {
    static_assert(offsetof(Stage<Rule::kda>, item.head) ==
                  offsetof(Stage<Rule::kda>, rest) + offsetof(Label, head));
    Label label;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(label.rest.batch), "=r"(label.rest.begin), "=r"(label.rest.length),
                   "=r"(label.head)
                 : "r"(shared_address(&stage.rest))
                 : "memory");
    return label;
  }
};

// Returns false if the stage gives notice. Otherwise, rows past the run's end are cleared.
__device__ bool take(auto& chunk, int tokens) {
  if (tokens == kNoMoreWork) return false;
  if (tokens < kChunk) clear_rows_from(chunk, tokens);
  return true;
}

template <typename T, Pass kPass>
__device__ bool prepare(const Parameters& parameters, Stage<Rule::kda>& stage) {
  constexpr bool kWithQueries = uses_queries(kPass);
  ChannelChunk& chunk = stage.chunk;
  const Label before = Label::of(stage);
  const Preparation<kSlices, ChannelChunk> preparation(chunk, 0);
  if (!take(chunk, before.rest.length)) return false;
  const std::uint32_t beta = load_beta(parameters.problem, before.rest, before.head);
  const ChannelSums sums =
      preparation.run<T, kWithQueries>(parameters.problem, stage.item, stage.rest);

  // The decays are spent, so V can land on them while the triangle is inverted.
  const Label after = Label::of(stage);
  const bool loads_values = reads_values<kPass>(stage.item) && after.rest.length > 0;
  fence_async_proxy();
  __syncwarp();
  if (elect_one() && loads_values)
    start_value_loads(parameters, chunk, after.rest, after.head, stage.prepared);
  finish_chunk<kWithQueries>(chunk, parameters.problem, sums, beta);
  return true;
}

// K K^T and Q K^T, with no decay.
template <typename T, bool kWithQueries>
__device__ ChannelSums multiply_tokens(HeadChunk& chunk) {
  ChannelSums sums;
#pragma unroll 4
  for (int slice = 0; slice < kSlices; ++slice) {
    const auto tile = [&](int row) {
      return load_as_bfloat16<T>(
          chunk.keys_queries[slice / 4].lane_address(row, slice % 4 * kTile));
    };
    const PackedTile<bf16> k[2] = {tile(0), tile(kTile)};
    const auto add = [&](Triangle& sum, const PackedTile<bf16>(&left)[2]) {
      mma(sum.upper, left[0], k[0]);
      mma(sum.corner, left[1], k[0]);
      mma(sum.lower, left[1], k[1]);
    };
    add(sums.a, k);
    if constexpr (kWithQueries) {
      const PackedTile<bf16> q[2] = {tile(kQueryRow), tile(kQueryRow + kTile)};
      add(sums.p, q);
      for (int i = 0; i < 2; ++i) add_squares(sums.query_squares[i], unpack(q[i]));
    }
  }
  return sums;
}

template <typename T, Pass kPass>
__device__ bool prepare(const Parameters& parameters, Stage<Rule::gated_delta>& stage) {
  constexpr bool kWithQueries = uses_queries(kPass);
  HeadChunk& chunk = stage.chunk;
  if (!take(chunk, stage.rest.length)) return false;
  ChannelSums sums = multiply_tokens<T, kWithQueries>(chunk);
  const int own = slot_order(own_token());
  const auto weights = weigh_tokens<kWithQueries>(parameters.problem, sums, chunk.beta[own]);
  const float from_start = fast_exp2(-chunk.halvings_so_far[own]);
  TokenWeights{weights.value, weights.key * from_start, weights.output * from_start}.store(chunk);

  const auto decay = [&](Tile Triangle::* part, int row_tile, int column_tile) {
    const Columns columns = Columns::load(&chunk.halvings_so_far[column_tile * kTile]);
    const Tile between = Tile::from([&](int half, int slot) {
      return fast_exp2(columns.x[slot] -
                       chunk.halvings_so_far[row_tile * kTile + slot_order(tile_row(half))]);
    });
    sums.a.*part = sums.a.*part * between;
    sums.p.*part = sums.p.*part * between;
  };
  decay(&Triangle::upper, 0, 0);
  decay(&Triangle::corner, 1, 0);
  decay(&Triangle::lower, 1, 1);
  write_token_matrices<kWithQueries>(chunk, sums, weights);
  return true;
}

template <typename T, Pass kPass, Rule kRule>
__device__ void prepare_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  for (Cursor<kRule> stage(shared.stages, warp);; stage.advance(kPrepareWarps)) {
    // Another warp prepared this stage's last lap, so first make sure that lap is over.
    stage->consumed.wait(stage.lap().previous());
    stage->loaded.wait(stage.lap());
    if (!prepare<T, kPass>(parameters, *stage)) return;
    stage->prepared.signal();
  }
}

}  // namespace merganser::delta::hopper
