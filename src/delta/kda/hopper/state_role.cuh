#pragma once

#include "delta/kda/hopper/ring.cuh"
#include "delta/kda/reverse.cuh"
#include "device/global_memory.cuh"
#include "device/wgmma.cuh"

// Each state warpgroup holds half of the state in registers, and takes every chunk in order.
namespace merganser::delta::hopper {

// This lane's pairs of values, one for each of its tokens. Tokens from `tokens` on read as zero.
struct ValuePairs {
  std::uint32_t pairs[2][4];  // [tile][slot]

  __device__ ValuePairs(StageChunk& chunk, int warp) {
    auto& values = values_of(chunk, warp / 4);
    const int column = warp % 4 * kTile + value_in_warp(0);
    // The swizzle repeats every 8 rows.
    const std::uint16_t* rows[2] = {values.at(tile_column(0), column),
                                    values.at(tile_column(1), column)};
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
      if (tile_column(0) >= tokens - (i / 2 * 8 + i % 2)) pairs[i / 4][i % 4] = 0;
    }
  }

  template <typename T>
  __device__ Tile tile(int index) const {
    return Tile::from([&](int half, int slot) {
      const float2 both = unpack<T>(pairs[index][slot]);
      return half == 0 ? both.x : both.y;
    });
  }
};

// Advances the state by one chunk. `out` points at this lane's values in its first token's row.
template <typename T, Pass kPass>
__device__ void recur(Tile (&state)[StageChunk::kSlices], StageChunk& chunk, int warp, int tokens,
                      int value_tokens, char* out, unsigned out_row_bytes, const Record& record) {
  constexpr int kSlices = StageChunk::kSlices;
  constexpr int kReadTiles = kPass == Pass::output ? 4 : 2;

  // Nothing is running, but ptxas cannot see that across the loop and would serialise everything.
  wgmma::wait<0>(state);

  // One product reads the state for keys and queries alike: (K+ S)^T, then (Q+ S)^T.
  PackedTile<bf16> rounded[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) rounded[i] = pack<bf16>(state[i]);
  if constexpr (kPass == Pass::replay) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) record.store_state(i, rounded[i]);
  }
  Tile read[kReadTiles];
  wgmma::begin(rounded);
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    wgmma::multiply(read, rounded[i], wgmma::columns(chunk.keys_queries[i / 4], i % 4 * kTile),
                    i > 0);
  }
  wgmma::commit();
  decay_state(state, chunk);
#pragma unroll
  for (Tile& tile : state) pin(tile);
  ValuePairs values(chunk, warp);
  wgmma::wait<0>(read);
  values.clear_from(value_tokens);

  PackedTile<bf16> residuals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    residuals[i] = residual(chunk, i, values.tile<T>(i), read[i]);
  }
  Tile solved[2];
  wgmma::begin(residuals);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::multiply(solved, residuals[i], wgmma::rows(chunk.x_transposed(), i * kTile), i > 0);
  }
  wgmma::commit();
  Tile output[2];
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      output[i] = read[2 + i] * Columns::load(&chunk.output_weight[i * kTile]);
#pragma unroll
    for (Tile& tile : output) pin(tile);
  }
  wgmma::wait<0>(solved);

  PackedTile<bf16> u[2] = {pack<bf16>(solved[0]), pack<bf16>(solved[1])};
  if constexpr (kPass == Pass::replay) {
#pragma unroll
    for (int i = 0; i < 2; ++i) record.store_solved(i, u[i]);
  }
  wgmma::begin(u);
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma::multiply(output, u[i], wgmma::columns(chunk.p(), i * kTile), true);
    }
    wgmma::commit();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::multiply(state, u[i], wgmma::rows(chunk.k_hat(), i * kTile), true);
  }
  wgmma::commit();

  // The output leaves while the state is updated.
  if constexpr (kPass == Pass::output) {
    wgmma::wait<1>(output);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int slot = 0; slot < 4; ++slot) {
        const unsigned row = i * kTile + slot_offset(slot);
        store_if(tile_column(0) < tokens - static_cast<int>(row),
                 out + std::uint64_t{row} * out_row_bytes,
                 pack<T>(output[i](0, slot), output[i](1, slot)));
      }
    }
  }
  wgmma::wait<0>(state);
}

// Checkpoints cost the loop registers, so calls that have some get a kernel of their own.
template <typename T, Pass kPass, bool kCheckpoints>
__device__ void state_role(const Parameters& parameters, Shared& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const int first_value = warp * kTile;
  for (Cursor stage(shared.stages);; stage.advance()) {
    // The item is known a whole preparation early, which is time to fetch its state.
    stage->loaded.wait(stage.lap());
    if (stage->rest.length == kNoMoreWork) return;

    const Item& first = stage->item;
    Tile state[StageChunk::kSlices];
    load_state(state, problem, parameters.schedule, first, first_value);
    const bool with_values = kPass != Pass::summary || reads_values(first);
    auto* out = reinterpret_cast<char*>(
        problem.out.at<T>(first.run.tokens.batch, first.run.tokens.begin + tile_column(0),
                          first.head, first_value + value_in_warp(0)));
    for (int remaining = first.run.tokens.length;; remaining -= kChunk) {
      stage->prepared.wait(stage.lap());
      const Record record(problem, parameters.schedule,
                          chunk_slot(problem, stage->item.run.sequence, stage->rest.begin),
                          stage->item.head, warp);
      if constexpr (kPass == Pass::reverse) {
        ValuePairs pairs(stage->chunk, warp);
        pairs.clear_from(stage->rest.length);
        reverse(state, stage->chunk, {pairs.tile<T>(0), pairs.tile<T>(1)}, record);
      } else {
        recur<T, kPass>(state, stage->chunk, warp, remaining, with_values ? remaining : 0, out,
                        parameters.out_row_bytes, record);
      }
      if constexpr (kCheckpoints)
        store_checkpoint(state, problem, stage->item, stage->rest, first_value);
      if (remaining <= kChunk) break;
      stage->consumed.signal();
      stage.advance();
      out += std::uint64_t{kChunk} * parameters.out_row_bytes;
    }
    const Item last = stage->item;
    stage->consumed.signal();
    store_state(state, problem, parameters.schedule, last, first_value);
  }
}

}  // namespace merganser::delta::hopper
