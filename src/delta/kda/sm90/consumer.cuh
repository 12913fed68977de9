#pragma once

#include "delta/kda/chunk_state.cuh"
#include "delta/kda/sm90/stage.cuh"
#include "device/global_memory.cuh"
#include "device/sm90/wgmma.cuh"
#include "device/warpgroup.cuh"

// Each consumer warpgroup holds half of the state in registers, and takes every
// chunk in order.
namespace merganser::delta::kda::sm90 {

// This lane's pairs of values, one for each of its tokens. Tokens from `tokens` on read as zero.
struct ValuePairs {
  std::uint32_t pairs[2][4];  // [tile][slot]

  __device__ ValuePairs(auto& chunk, int warp) {
    auto& values = chunk.values(warp / kWarpgroupWarps);
    const unsigned column = threadIdx.x / 4 % kWarpSize * 2;  // the warp's 16, then value_in_warp
    // The swizzle repeats every 8 rows.
    const std::uint16_t* rows[2] = {values.at(fragment_column(0), column),
                                    values.at(fragment_column(1), column)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      pairs[i / 4][i % 4] =
          *reinterpret_cast<const std::uint32_t*>(rows[i % 2] + i / 2 * 8 * kBoxChannels);
    }
  }

  __device__ void clear_from(int tokens) {
    if (tokens >= kChunk) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (fragment_column(0) >= tokens - (i / 2 * 8 + i % 2)) pairs[i / 4][i % 4] = 0;
    }
  }

  template <typename T>
  __device__ AccFragment tile(int index) const {
    return AccFragment::from([&](int half, int slot) {
      const float2 both = unpack<T>(pairs[index][slot]);
      return half == 0 ? both.x : both.y;
    });
  }
};

// Advances the state by one chunk. `out` points at this lane's values in its first token's row.
template <typename T, Pass kPass, bool kFastGates, typename Chunk>
__device__ void advance_state(AccFragment (&state)[kSlices], Chunk& chunk, int warp, int tokens,
                              int value_tokens, char* out, unsigned out_row_bytes,
                              const ChunkState& chunk_state, bool saves_state) {
  constexpr int kReadTiles = kPass == Pass::output ? 4 : 2;

  // Nothing is running, but ptxas cannot see that across the loop and would serialise everything.
  wgmma::wait<0>(state);

  // One product reads the state for keys and queries alike: (K+ S)^T, then (Q+ S)^T. Fast gates
  // leave this role too few registers for all of it, so the last slices take those of the first.
  constexpr int kLate = kPass == Pass::output && kFastGates ? 3 : 0;
  constexpr int kEarly = kSlices - kLate;
  OperandFragment<bf16> rounded[kEarly];
  AccFragment read[kReadTiles];
  const auto read_slices = [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      wgmma::mma(read, rounded[i % kEarly],
                 wgmma::columns(chunk.keys_queries[i / 4], i % 4 * kFragmentSize), i > 0);
    }
    wgmma::commit();
  };
#pragma unroll
  for (int i = 0; i < kEarly; ++i) rounded[i] = pack<bf16>(state[i]);
  wgmma::fence(rounded);
  if constexpr (kLate > 0) read_slices(0, kLate);
  read_slices(kLate, kEarly);
  if constexpr (kLate > 0) {
    wgmma::wait<1>();
#pragma unroll
    for (int i = 0; i < kLate; ++i) {
      pin(state[kEarly + i]);
      rounded[i] = pack<bf16>(state[kEarly + i]);
      pin(rounded[i]);
    }
    wgmma::fence();
    read_slices(kEarly, kSlices);
  }
  if constexpr (kPass == Pass::forward_scan) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) chunk_state.store_state(i, rounded[i], saves_state);
  }
  decay_state(state, chunk);
#pragma unroll
  for (AccFragment& tile : state) pin(tile);
  ValuePairs values(chunk, warp);
  wgmma::wait<0>(read);
  values.clear_from(value_tokens);

  OperandFragment<bf16> residuals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    residuals[i] = residual(chunk, i, values.tile<T>(i), read[i]);
  }
  AccFragment solved[2];
  wgmma::fence(residuals);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::mma(solved, residuals[i], wgmma::rows(chunk.x_transposed(), i * kFragmentSize), i > 0);
  }
  wgmma::commit();
  AccFragment output[2];
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      output[i] = read[2 + i] * Columns::load(&chunk.output_scale[i * kFragmentSize]);
#pragma unroll
    for (AccFragment& tile : output) pin(tile);
  }
  const Columns to_end[2] = {chunk.to_end(0), chunk.to_end(1)};
  wgmma::wait<0>(solved);

  OperandFragment<bf16> u[2] = {pack<bf16>(solved[0]), pack<bf16>(solved[1])};
  OperandFragment<bf16> added[2] = {pack<bf16>(solved[0] * to_end[0]),
                                    pack<bf16>(solved[1] * to_end[1])};
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (auto& tile : u) pin(tile);
  }
  wgmma::fence(added);
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma::mma(output, u[i], wgmma::columns(chunk.p(), i * kFragmentSize), true);
    }
    wgmma::commit();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::mma(state, added[i], chunk.k_hat_rows(i), true);
  wgmma::commit();
  if constexpr (kPass == Pass::forward_scan) {
#pragma unroll
    for (int i = 0; i < 2; ++i) chunk_state.store_solved(i, u[i]);
  }

  // The output leaves while the state is updated.
  if constexpr (kPass == Pass::output) {
    wgmma::wait<1>(output);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const unsigned row = i * kFragmentSize + slot_offset(slot);
        store_if(fragment_column(0) < tokens - static_cast<int>(row),
                 out + std::uint64_t{row} * out_row_bytes,
                 pack<T>(output[i](0, slot), output[i](1, slot)));
      }
    }
  }
  wgmma::wait<0>(state);
}

// Takes the state's gradient back through one chunk, as in sm80/state_update.cuh. The values are
// those of dO.
template <typename T, typename Chunk>
__device__ void advance_state_gradient(AccFragment (&state)[kSlices], Chunk& chunk, int warp,
                                       int tokens, const ChunkState& chunk_state,
                                       bool saves_state) {
  wgmma::wait<0>(state);

  OperandFragment<bf16> rounded[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) rounded[i] = pack<bf16>(state[i]);
  AccFragment through_state[2];
  wgmma::fence(rounded);
#pragma unroll
  for (int i = 0; i < kSlices; ++i)
    wgmma::mma(through_state, rounded[i], chunk.k_hat_columns(i), i > 0);
  wgmma::commit();

  ValuePairs values(chunk, warp);
  values.clear_from(tokens);
  OperandFragment<bf16> grad_out[2] = {pack<bf16>(values.tile<T>(0)),
                                       pack<bf16>(values.tile<T>(1))};
  // Where the first product needs no more decay, the second can share its accumulator, which saves
  // registers.
  constexpr bool kJoins = std::is_same_v<Chunk, ChannelChunk>;
  AccFragment through_output[2];
  wgmma::fence(grad_out);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::mma(kJoins ? through_state : through_output, grad_out[i],
               wgmma::rows(chunk.p(), i * kFragmentSize), kJoins || i > 0);
  }
  wgmma::commit();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) chunk_state.store_state(i, rounded[i], saves_state);
  decay_state(state, chunk);
#pragma unroll
  for (AccFragment& tile : state) pin(tile);
  wgmma::wait<0>(through_state);
  if constexpr (!kJoins) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pin(through_output[i]);
      through_state[i] = through_state[i] * chunk.to_end(i) + through_output[i];
    }
  }

  OperandFragment<bf16> grad_u[2] = {pack<bf16>(through_state[0]), pack<bf16>(through_state[1])};
  AccFragment y[2];
  wgmma::fence(grad_u);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    wgmma::mma(y, grad_u[i], wgmma::columns(chunk.x_transposed(), i * kFragmentSize), i > 0);
  wgmma::commit();

  // The queries' products need not wait for Y.
  const wgmma::SmemTile<true> rows(chunk.keys_queries);
  OperandFragment<bf16> by_queries[2], by_keys[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    by_queries[i] =
        pack<bf16>(unpack(grad_out[i]) * Columns::load(&chunk.output_scale[i * kFragmentSize]));
  wgmma::fence(by_queries);
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::mma(state, by_queries[i], rows[kTokenTiles + i], true);
  wgmma::commit();
  const Columns key_scales[2] = {Columns::load(chunk.key_scale) * -1,
                                 Columns::load(&chunk.key_scale[kFragmentSize]) * -1};
  wgmma::wait<1>(y);

#pragma unroll
  for (int i = 0; i < 2; ++i) by_keys[i] = pack<bf16>(y[i] * key_scales[i]);
  wgmma::fence(by_keys);
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::mma(state, by_keys[i], rows[i], true);
  wgmma::commit();
#pragma unroll
  for (int i = 0; i < 2; ++i) chunk_state.store_solved(i, pack<bf16>(y[i]));
  wgmma::wait<0>(state);
}

// The GDN backward takes two chunks at a time, so it needs only the states that enter a pair: in
// either direction, those of the chunk that the scan takes first.
template <Pass kPass, Rule kRule>
__device__ bool saves_state(const Stage<kRule>& stage) {
  if constexpr (kRule == Rule::kda) return true;
  const bool starts_pair = (stage.rest.begin - stage.work.segment.tokens.begin) % kChunkPair == 0;
  return kPass == Pass::forward_scan ? starts_pair : !starts_pair || stage.rest.length <= kChunk;
}

// Checkpoints cost the loop registers, so calls that have some get a kernel of their own.
template <typename T, Pass kPass, bool kCheckpoints, bool kFastGates, Rule kRule>
__device__ void consumer_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const int first_value = warp * kFragmentSize;
  for (PipelineState stage(shared.stages);; stage.advance()) {
    // The work tile is known a whole preparation early, which is time to fetch its state.
    stage.consumer_wait();
    if (stage->rest.length == kNoMoreWork) return;

    const WorkTile& first = stage->work;
    AccFragment state[kSlices];
    load_state(state, problem, parameters.schedule, first, first_value);
    const bool with_values = reads_values<kPass>(first);
    auto* out = reinterpret_cast<char*>(problem.out.at<T>(
        first.segment.tokens.batch, first.segment.tokens.begin + fragment_column(0), first.head,
        first_value + value_in_warp(0)));
    for (int remaining = first.segment.tokens.length;; remaining -= kChunk) {
      stage->prepared.wait(stage.phase());
      const ChunkState chunk_state(
          problem, parameters.schedule,
          chunk_index(problem, stage->work.segment.sequence, stage->rest.begin), stage->work.head,
          warp);
      if constexpr (kPass == Pass::reverse_scan) {
        advance_state_gradient<T>(state, stage->chunk, warp, stage->rest.length, chunk_state,
                                  saves_state<kPass>(*stage));
      } else {
        advance_state<T, kPass, kFastGates>(
            state, stage->chunk, warp, remaining, with_values ? remaining : 0, out,
            parameters.out_row_bytes, chunk_state, saves_state<kPass>(*stage));
      }
      if constexpr (kCheckpoints)
        store_checkpoint(state, problem, stage->work, stage->rest, first_value);
      if (remaining <= kChunk) break;
      stage.consumer_release();
      stage.advance();
      out += std::uint64_t{kChunk} * parameters.out_row_bytes;
    }
    const WorkTile last = stage->work;
    stage.consumer_release();
    store_state(state, problem, parameters.schedule, last, first_value);
  }
}

}  // namespace merganser::delta::kda::sm90
