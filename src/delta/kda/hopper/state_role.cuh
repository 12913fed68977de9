#pragma once

#include "delta/kda/hopper/ring.cuh"
#include "delta/kda/record.cuh"
#include "device/global_memory.cuh"
#include "device/wgmma.cuh"

// Each state warpgroup holds half of the state in registers, and takes every chunk in order.
namespace merganser::delta::hopper {

// This lane's pairs of values, one for each of its tokens. Tokens from `tokens` on read as zero.
struct ValuePairs {
  std::uint32_t pairs[2][4];  // [tile][slot]

  __device__ ValuePairs(auto& chunk, int warp) {
    auto& values = chunk.values(warp / 4);
    const unsigned column = threadIdx.x / 4 % kWarpSize * 2;  // the warp's 16, then value_in_warp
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
template <typename T, Pass kPass, typename Chunk>
__device__ void recur(Tile (&state)[kSlices], Chunk& chunk, int warp, int tokens, int value_tokens,
                      char* out, unsigned out_row_bytes, const Record& record, bool records_state) {
  constexpr int kReadTiles = kPass == Pass::output ? 4 : 2;

  // Nothing is running, but ptxas cannot see that across the loop and would serialise everything.
  wgmma::wait<0>(state);

  // One product reads the state for keys and queries alike: (K+ S)^T, then (Q+ S)^T. KDA leaves
  // this role too few registers for all of it, so the last slices take those of the first.
  constexpr int kLate = kPass == Pass::output && std::is_same_v<Chunk, ChannelChunk> ? 3 : 0;
  constexpr int kEarly = kSlices - kLate;
  PackedTile<bf16> rounded[kEarly];
  Tile read[kReadTiles];
  const auto read_slices = [&](int begin, int end) {
#pragma unroll
    for (int i = begin; i < end; ++i) {
      wgmma::multiply(read, rounded[i % kEarly],
                      wgmma::columns(chunk.keys_queries[i / 4], i % 4 * kTile), i > 0);
    }
    wgmma::commit();
  };
#pragma unroll
  for (int i = 0; i < kEarly; ++i) rounded[i] = pack<bf16>(state[i]);
  wgmma::begin(rounded);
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
    wgmma::begin();
    read_slices(kEarly, kSlices);
  }
  if constexpr (kPass == Pass::replay) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) record.store_state(i, rounded[i], records_state);
  }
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
  const Columns to_end[2] = {chunk.to_end(0), chunk.to_end(1)};
  wgmma::wait<0>(solved);

  PackedTile<bf16> u[2] = {pack<bf16>(solved[0]), pack<bf16>(solved[1])};
  PackedTile<bf16> added[2] = {pack<bf16>(solved[0] * to_end[0]),
                               pack<bf16>(solved[1] * to_end[1])};
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (auto& tile : u) pin(tile);
  }
  wgmma::begin(added);
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma::multiply(output, u[i], wgmma::columns(chunk.p(), i * kTile), true);
    }
    wgmma::commit();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::multiply(state, added[i], chunk.k_hat_rows(i), true);
  wgmma::commit();
  if constexpr (kPass == Pass::replay) {
#pragma unroll
    for (int i = 0; i < 2; ++i) record.store_solved(i, u[i]);
  }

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

// Takes the state's gradient back through one chunk, as in reverse.cuh. The values are those of dO.
template <typename T, typename Chunk>
__device__ void recur_backwards(Tile (&state)[kSlices], Chunk& chunk, int warp, int tokens,
                                const Record& record, bool records_state) {
  wgmma::wait<0>(state);

  PackedTile<bf16> rounded[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) rounded[i] = pack<bf16>(state[i]);
  Tile through_state[2];
  wgmma::begin(rounded);
#pragma unroll
  for (int i = 0; i < kSlices; ++i)
    wgmma::multiply(through_state, rounded[i], chunk.k_hat_columns(i), i > 0);
  wgmma::commit();

  ValuePairs values(chunk, warp);
  values.clear_from(tokens);
  PackedTile<bf16> grad_out[2] = {pack<bf16>(values.tile<T>(0)), pack<bf16>(values.tile<T>(1))};
  // Where the first sums need no more decay, the second can join them, which saves registers.
  constexpr bool kJoins = std::is_same_v<Chunk, ChannelChunk>;
  Tile through_output[2];
  wgmma::begin(grad_out);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::multiply(kJoins ? through_state : through_output, grad_out[i],
                    wgmma::rows(chunk.p(), i * kTile), kJoins || i > 0);
  }
  wgmma::commit();
#pragma unroll
  for (int i = 0; i < kSlices; ++i) record.store_state(i, rounded[i], records_state);
  decay_state(state, chunk);
#pragma unroll
  for (Tile& tile : state) pin(tile);
  wgmma::wait<0>(through_state);
  if constexpr (!kJoins) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pin(through_output[i]);
      through_state[i] = through_state[i] * chunk.to_end(i) + through_output[i];
    }
  }

  PackedTile<bf16> grad_u[2] = {pack<bf16>(through_state[0]), pack<bf16>(through_state[1])};
  Tile y[2];
  wgmma::begin(grad_u);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    wgmma::multiply(y, grad_u[i], wgmma::columns(chunk.x_transposed(), i * kTile), i > 0);
  wgmma::commit();

  // The queries' products need not wait for Y.
  const wgmma::Panel<true> rows(chunk.keys_queries);
  PackedTile<bf16> by_queries[2], by_keys[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    by_queries[i] =
        pack<bf16>(unpack(grad_out[i]) * Columns::load(&chunk.output_weight[i * kTile]));
  wgmma::begin(by_queries);
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::multiply(state, by_queries[i], rows[kTokenTiles + i], true);
  wgmma::commit();
  const Columns key_weights[2] = {Columns::load(chunk.key_weight) * -1,
                                  Columns::load(&chunk.key_weight[kTile]) * -1};
  wgmma::wait<1>(y);

#pragma unroll
  for (int i = 0; i < 2; ++i) by_keys[i] = pack<bf16>(y[i] * key_weights[i]);
  wgmma::begin(by_keys);
#pragma unroll
  for (int i = 0; i < 2; ++i) wgmma::multiply(state, by_keys[i], rows[i], true);
  wgmma::commit();
#pragma unroll
  for (int i = 0; i < 2; ++i) record.store_solved(i, pack<bf16>(y[i]));
  wgmma::wait<0>(state);
}

// The gated delta rule finds its gradients a span at a time, so it needs only the states that meet
// a span: in either direction, those of the chunk that the walk takes first.
template <Pass kPass, Rule kRule>
__device__ bool records_state(const Stage<kRule>& stage) {
  if constexpr (kRule == Rule::kda) return true;
  const bool starts_span = (stage.rest.begin - stage.item.run.tokens.begin) % kSpan == 0;
  return kPass == Pass::replay ? starts_span : !starts_span || stage.rest.length <= kChunk;
}

// Checkpoints cost the loop registers, so calls that have some get a kernel of their own.
template <typename T, Pass kPass, bool kCheckpoints, Rule kRule>
__device__ void state_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const int first_value = warp * kTile;
  for (Cursor<kRule> stage(shared.stages);; stage.advance()) {
    // The item is known a whole preparation early, which is time to fetch its state.
    stage->loaded.wait(stage.lap());
    if (stage->rest.length == kNoMoreWork) return;

    const Item& first = stage->item;
    Tile state[kSlices];
    load_state(state, problem, parameters.schedule, first, first_value);
    const bool with_values = reads_values<kPass>(first);
    auto* out = reinterpret_cast<char*>(
        problem.out.at<T>(first.run.tokens.batch, first.run.tokens.begin + tile_column(0),
                          first.head, first_value + value_in_warp(0)));
    for (int remaining = first.run.tokens.length;; remaining -= kChunk) {
      stage->prepared.wait(stage.lap());
      const Record record(problem, parameters.schedule,
                          chunk_slot(problem, stage->item.run.sequence, stage->rest.begin),
                          stage->item.head, warp);
      if constexpr (kPass == Pass::reverse) {
        recur_backwards<T>(state, stage->chunk, warp, stage->rest.length, record,
                           records_state<kPass>(*stage));
      } else {
        recur<T, kPass>(state, stage->chunk, warp, remaining, with_values ? remaining : 0, out,
                        parameters.out_row_bytes, record, records_state<kPass>(*stage));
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
