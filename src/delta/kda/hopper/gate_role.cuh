#pragma once

#include "delta/kda/gates.cuh"
#include "delta/kda/hopper/ring.cuh"
#include "delta/kda/prepare.cuh"

// The gate warpgroup fills the ring: it claims work, starts the loads of g, k and q, and turns
// gates into decays.
namespace merganser::delta::hopper {

// A warp's raw gates land where its decays will go.
__device__ inline void* raw_gates_of(ChannelChunk& chunk, int warp) {
  return chunk.decay[warp * kGateChannelsPerWarp / kTile];
}

template <typename G, Gate kGate, bool kFloors>
__device__ void make_decays(ChannelChunk& chunk, const GateLane& lane, int warp, int tokens) {
  constexpr int kPairsPerRow = kGateChannelsPerWarp / 2;
  const auto* first = static_cast<const Pair<G>*>(raw_gates_of(chunk, warp)) +
                      GateLane::tile() * kTile * kPairsPerRow + GateLane::channel(0) / 2;
  Pair<G> raw[kTile];
#pragma unroll
  for (int t = 0; t < kTile; ++t) raw[t] = first[t * kPairsPerRow];
  if (tokens < kChunk) {
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
      if (GateLane::tile() * kTile >= tokens - t)
        raw[t] = pair_of<G>(neutral_gate(kGate), neutral_gate(kGate));
    }
  }
  __syncwarp();

  lane.store_decays<kFloors>(chunk,
                             [&](int row) { return lane.activate<kGate>(unpack<G>(raw[row])); });
}

// By one lane: box 0 or 1 of k, or for 2 and 3, of q.
template <Pass kPass>
__device__ void start_box_load(const Parameters& parameters, auto& stage, TokenRange rest,
                               int key_head, int index) {
  const bool on_keys = index < kBoxes;
  const int box = index % kBoxes;
  if (on_keys || uses_queries(kPass)) {
    tma::load(stage.chunk.keys_queries[box].at(on_keys ? 0 : kQueryRow, 0),
              on_keys ? parameters.k : parameters.q, corner(rest, key_head, box * kBoxChannels),
              stage.loaded.expect_bytes(kBoxBytes));
  }
}

// Tells the later roles what a stage holds. A lane copies each word of the item.
__device__ void label(auto& stage, const Item& item, TokenRange rest) {
  if (const unsigned word = lane_index(); word < sizeof(Item) / sizeof(int)) {
    reinterpret_cast<int*>(&stage.item)[word] = reinterpret_cast<const int*>(&item)[word];
  }
  if (lane_index() == 0) stage.rest = rest;
}

// That there is no more work.
__device__ void give_notice(const auto& stage, bool labels) {
  stage->consumed.wait(stage.lap().previous());
  if (labels && lane_index() == 0) stage->rest.length = kNoMoreWork;
  stage->loaded.signal();
}

// By the whole warpgroup: the block's next item, or null. It stays valid for the turn after too.
__device__ const Item* claim_item(const ItemQueue& queue, auto& shared, int turn, int warp) {
  Claim& claim = shared.claims[turn % 2];
  if (warp == 0) {
    const unsigned index =
        turn == 0 ? shared.first_index : queue.claim_after(shared.claims[1 - turn % 2].index);
    Item item{};
    const bool found = queue.find(index, item);
    __syncwarp();
    if (lane_index() == 0) claim = {item, index, found};
  }
  sync_group(1, kGateWarps * kWarpSize);
  return claim.found ? &claim.item : nullptr;
}

// KDA: each warp takes a quarter of the channels of every chunk. It wants its gates, of dtype G, at
// once, so it keeps L2 a chunk ahead.
template <typename G, Gate kGate, bool kFloors, Pass kPass>
__device__ void fill_together(const Parameters& parameters, Shared<Rule::kda>& shared, int warp) {
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  const bool labels = warp == kGateWarps - 1;
  const int channel = warp * kGateChannelsPerWarp;
  Handover<>& landed = shared.gates_landed[warp];
  Lap gates_lap;
  Cursor<Rule::kda> stage(shared.stages);

  for (int turn = 0; const Item* item = claim_item(queue, shared, turn, warp); ++turn) {
    const int head = item->head;
    const int key_head = item->key_head;
    const int run_begin = item->run.tokens.begin;
    TokenRange rest = first_chunk(item->run.tokens, kPass);
    const GateLane lane(parameters.problem, head, warp);
    do {
      TokenRange next = rest;
      if (!advance(next, run_begin, kPass)) next.length = 0;
      stage->consumed.wait(stage.lap().previous());
      if (elect_one() && rest.length > 0) {
        tma::load(raw_gates_of(stage->chunk, warp), parameters.g, corner(rest, head, channel),
                  landed.expect_bytes(kChunk * kGateChannelsPerWarp * sizeof(G)));
        if (next.length > 0) tma::prefetch_to_l2(parameters.g, corner(next, head, channel));
        start_box_load<kPass>(parameters, *stage, rest, key_head, warp);
      }
      if (labels) label(*stage, *item, rest);
      landed.signal();
      landed.wait(gates_lap);
      gates_lap = gates_lap.next();
      make_decays<G, kGate, kFloors>(stage->chunk, lane, warp, rest.length);
      stage->loaded.signal();
      stage.advance();
      rest = next;
    } while (rest.length > 0);
  }

  // One notice for each prepare warp.
#pragma unroll 1
  for (int i = 0; i < kPrepareWarps; ++i, stage.advance()) give_notice(stage, labels);
}

// By one warp, with a lane for each token.
template <Pass kPass>
__device__ void fill_stage(const Parameters& parameters, const Cursor<Rule::gated_delta>& stage,
                           const Item& item, TokenRange rest, const GateFunction& function) {
  const KdaProblem& problem = parameters.problem;
  const bool exists = lane_index() < rest.length;
  const int token = rest.begin + lane_index();
  const std::uint32_t gate = exists ? load_bits(problem.g, rest.batch, token, item.head) : 0;
  const std::uint32_t beta = exists ? load_bits(problem.beta, rest.batch, token, item.head) : 0;

  HeadChunk& chunk = stage->chunk;
  stage->consumed.wait(stage.lap().previous());
  if (elect_one() && rest.length > 0) {
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i)
      start_box_load<kPass>(parameters, *stage, rest, item.key_head, i);
    if (reads_values<kPass>(item))
      start_value_loads(parameters, chunk, rest, item.head, stage->loaded);
  }
  label(*stage, item, rest);

  const float own = function.halvings(problem.gate, bits_to_float(gate, problem.g.dtype));
  const float sum = running_sum(exists ? own : 0);
  const float total = __shfl_sync(kAllLanes, sum, kChunk - 1);
  const int place = slot_order(lane_index());
  chunk.halvings_so_far[place] = sum;
  chunk.decay_to_end[place] = fast_exp2(sum - total);
  chunk.beta[place] = activate_beta(problem, beta);
  if (lane_index() == 0) chunk.gamma = fast_exp2(-total);
  stage->loaded.signal();
}

// The gated delta rule: a chunk is little work but a long wait, so each warp takes every fourth.
template <Pass kPass>
__device__ void fill_by_turns(const Parameters& parameters, Shared<Rule::gated_delta>& shared,
                              int warp) {
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  Cursor<Rule::gated_delta> stage(shared.stages, warp);
  unsigned chunks = 0;
  for (int turn = 0; const Item* item = claim_item(queue, shared, turn, warp); ++turn) {
    const GateFunction function(parameters.problem, item->head, 0);
    const int run_begin = item->run.tokens.begin;
    TokenRange rest = first_chunk(item->run.tokens, kPass);
    do {
      if (chunks++ % kGateWarps != warp) continue;
      fill_stage<kPass>(parameters, stage, *item, rest, function);
      stage.advance(kGateWarps);
    } while (advance(rest, run_begin, kPass));
  }
  static_assert(kGateWarps == kPrepareWarps);
  give_notice(stage, true);
}

// How many warps signal that a stage is loaded.
template <Rule kRule>
inline constexpr int kFillingWarps = kRule == Rule::kda ? kGateWarps : 1;

template <Pass kPass, Rule kRule>
__device__ void gate_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  if constexpr (kRule == Rule::gated_delta) {
    fill_by_turns<kPass>(parameters, shared, warp);
  } else {
    dispatch_float(parameters.problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
      if (stays_above_floor(parameters.problem))
        return fill_together<G, Gate::bounded, false, kPass>(parameters, shared, warp);
      dispatch_gate(parameters.problem.gate, [&](auto gate) {
        fill_together<G, gate(), true, kPass>(parameters, shared, warp);
      });
    });
  }
}

}  // namespace merganser::delta::hopper
