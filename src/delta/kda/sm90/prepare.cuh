#pragma once

#include <cstddef>

#include "delta/kda/fast_gates.cuh"
#include "delta/kda/sm90/stage.cuh"

// Each prepare warp takes every fourth chunk, and makes its operands.
namespace merganser::delta::kda::sm90 {

// Rows past a segment's end belong to another sequence, or hold anything.
__device__ void clear_rows_from(auto& chunk, int tokens) {
  std::uint32_t vector = lane_index();  // 16 bytes of a row of k or q
  pin(vector);  // Or its addresses would be kept in registers all the while.
  auto& rows = chunk.keys_queries[vector / 8 % 2];
#pragma unroll 1
  for (int token = tokens; token < kChunk; ++token) {
    *reinterpret_cast<uint4*>(rows.at(token + vector / 16 * kQueryRow, vector % 8 * 8)) = {};
  }
  __syncwarp();
}

// Shared memory is busy, so these are read by one load. The compiler would wait for each in turn.
struct StageHeader {
  TokenRange rest;
  int head;

  __device__ static StageHeader of(const Stage<Rule::kda>& stage) {
    static_assert(offsetof(Stage<Rule::kda>, work.head) ==
                  offsetof(Stage<Rule::kda>, rest) + offsetof(StageHeader, head));
    StageHeader header;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(header.rest.batch), "=r"(header.rest.begin), "=r"(header.rest.length),
                   "=r"(header.head)
                 : "r"(shared_address(&stage.rest))
                 : "memory");
    return header;
  }
};

// Returns false if the stage says that there is no more work. Otherwise, rows past the segment's
// end are cleared.
__device__ bool begin_chunk(auto& chunk, int tokens) {
  if (tokens == kNoMoreWork) return false;
  if (tokens < kChunk) clear_rows_from(chunk, tokens);
  return true;
}

template <typename T, Pass kPass, bool kFastGates>
__device__ bool prepare(const Parameters& parameters, Stage<Rule::kda>& stage) {
  constexpr bool kWithQueries = uses_queries(kPass);
  ChannelChunk& chunk = stage.chunk;
  const StageHeader before = StageHeader::of(stage);
  const Preparation<kSlices, ChannelChunk> preparation(chunk, 0, kFastGates);
  if (!begin_chunk(chunk, before.rest.length)) return false;
  const std::uint32_t beta = load_beta(parameters.problem, before.rest, before.head);
  const IntraChunkAcc acc =
      preparation.run<T, kWithQueries>(parameters.problem, stage.work, stage.rest);

  // The decays are no longer needed, so V can land on them while the triangle is inverted.
  const StageHeader after = StageHeader::of(stage);
  const bool loads_values = reads_values<kPass>(stage.work) && after.rest.length > 0;
  fence_async_proxy();
  __syncwarp();
  if (elect_one() && loads_values)
    start_value_loads(parameters, chunk, after.rest, after.head, stage.prepared);
  finish_chunk<kWithQueries>(chunk, parameters.problem, acc, beta);
  return true;
}

// K K^T and Q K^T, with no decay.
template <typename T, bool kWithQueries>
__device__ IntraChunkAcc multiply_tokens(HeadChunk& chunk) {
  IntraChunkAcc acc;
#pragma unroll 4
  for (int slice = 0; slice < kSlices; ++slice) {
    const auto tile = [&](int row) {
      return load_as_bfloat16<T>(
          chunk.keys_queries[slice / 4].lane_address(row, slice % 4 * kFragmentSize));
    };
    const OperandFragment<bf16> k[2] = {tile(0), tile(kFragmentSize)};
    const auto add = [&](Triangle& target, const OperandFragment<bf16>(&left)[2]) {
      mma(target.upper, left[0], k[0]);
      mma(target.corner, left[1], k[0]);
      mma(target.lower, left[1], k[1]);
    };
    add(acc.a, k);
    if constexpr (kWithQueries) {
      const OperandFragment<bf16> q[2] = {tile(kQueryRow), tile(kQueryRow + kFragmentSize)};
      add(acc.p, q);
      for (int i = 0; i < 2; ++i) add_squares(acc.query_squares[i], unpack(q[i]));
    }
  }
  return acc;
}

template <typename T, Pass kPass, bool /*kFastGates*/>
__device__ bool prepare(const Parameters& parameters, Stage<Rule::gated_delta>& stage) {
  constexpr bool kWithQueries = uses_queries(kPass);
  HeadChunk& chunk = stage.chunk;
  if (!begin_chunk(chunk, stage.rest.length)) return false;
  IntraChunkAcc acc = multiply_tokens<T, kWithQueries>(chunk);
  const int own = slot_order(own_token());
  const auto scales = find_token_scales<kWithQueries>(parameters.problem, acc, chunk.beta[own]);
  const float from_start = fast_exp2(-chunk.neg_log2_cumsum[own]);
  TokenScales{scales.value, scales.key * from_start, scales.output * from_start}.store(chunk);

  const auto decay = [&](AccFragment Triangle::* part, int row_tile, int column_tile) {
    const Columns columns = Columns::load(&chunk.neg_log2_cumsum[column_tile * kFragmentSize]);
    const AccFragment between = AccFragment::from([&](int half, int slot) {
      return fast_exp2(
          columns.x[slot] -
          chunk.neg_log2_cumsum[row_tile * kFragmentSize + slot_order(fragment_row(half))]);
    });
    acc.a.*part = acc.a.*part * between;
    acc.p.*part = acc.p.*part * between;
  };
  decay(&Triangle::upper, 0, 0);
  decay(&Triangle::corner, 1, 0);
  decay(&Triangle::lower, 1, 1);
  write_token_matrices<kWithQueries>(chunk, acc, scales);
  return true;
}

template <typename T, Pass kPass, bool kFastGates, Rule kRule>
__device__ void prepare_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  for (PipelineState stage(shared.stages, warp);; stage.advance(kPrepareWarps)) {
    // Another warp prepared this stage's last phase, so first make sure that phase is over.
    stage.producer_acquire();
    stage.consumer_wait();
    if (!prepare<T, kPass, kFastGates>(parameters, *stage)) return;
    stage->prepared.arrive();
  }
}

}  // namespace merganser::delta::kda::sm90
