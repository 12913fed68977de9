#pragma once

#include "delta/kda/gates.cuh"
#include "delta/kda/hopper/ring.cuh"

// The gate warpgroup fills the ring: it claims work, starts the loads of g, k and q, and turns
// gates into decays.
namespace merganser::delta::hopper {

// A warp's raw gates land where its decays will go.
__device__ inline void* raw_gates_of(StageChunk& chunk, int warp) {
  return chunk.decay[warp * kGateChannelsPerWarp / kTile];
}

template <typename G, Gate kGate>
__device__ void make_decays(StageChunk& chunk, const GateLane& lane, int warp, int tokens) {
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

  float2 sum{};
#pragma unroll
  for (int t = 0; t < kTile; ++t)
    lane.store_decay(chunk, t, lane.activate<kGate>(unpack<G>(raw[t])), sum);
  lane.store_gamma(chunk, sum);
}

// A gate warp loads its own gates and one box of k or q. It wants the gates at once, so it keeps
// L2 a chunk ahead.
template <typename G, Pass kPass>
__device__ void start_loads(const Parameters& parameters, Stage& stage, Handover<>& gates_landed,
                            TokenRange rest, int head, int key_head, int warp) {
  const int channel = warp * kGateChannelsPerWarp;
  tma::load(raw_gates_of(stage.chunk, warp), parameters.g, corner(rest, head, channel),
            gates_landed.expect_bytes(kChunk * kGateChannelsPerWarp * sizeof(G)));
  const bool on_keys = warp < 2;
  const int box = warp % 2;
  if (on_keys || kPass == Pass::output) {
    tma::load(stage.chunk.keys_queries[box].at(on_keys ? 0 : StageChunk::kQueryRow, 0),
              on_keys ? parameters.k : parameters.q, corner(rest, key_head, box * kBoxChannels),
              stage.loaded.expect_bytes(kBoxBytes));
  }
  if (advance(rest)) tma::prefetch_to_l2(parameters.g, corner(rest, head, channel));
}

// Tells the later roles what a stage holds. A lane copies each word of the item.
__device__ inline void label(Stage& stage, const Item& item, TokenRange rest) {
  if (const unsigned word = lane_index(); word < sizeof(Item) / sizeof(int)) {
    reinterpret_cast<int*>(&stage.item)[word] = reinterpret_cast<const int*>(&item)[word];
  }
  if (lane_index() == 0) stage.rest = rest;
}

// By the whole warpgroup: the block's next item, or null. It stays valid for the turn after too.
__device__ inline const Item* claim_item(const ItemQueue& queue, Shared& shared, int turn,
                                         int warp) {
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

template <typename G, Gate kGate, Pass kPass>
__device__ void gate_role(const Parameters& parameters, Shared& shared, int warp) {
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  const bool labels = warp == kGateWarps - 1;
  Handover<>& gates_landed = shared.gates_landed[warp];
  Lap gates_lap;
  Cursor stage(shared.stages);

  for (int turn = 0; const Item* item = claim_item(queue, shared, turn, warp); ++turn) {
    const int head = item->head;
    const int key_head = item->key_head;
    const GateLane lane(parameters.problem, head, warp);
    TokenRange rest = item->run.tokens;
    do {
      stage->consumed.wait(stage.lap().previous());
      if (elect_one() && rest.length > 0) {
        start_loads<G, kPass>(parameters, *stage, gates_landed, rest, head, key_head, warp);
      }
      gates_landed.signal();
      if (labels) label(*stage, *item, rest);
      gates_landed.wait(gates_lap);
      gates_lap = gates_lap.next();
      make_decays<G, kGate>(stage->chunk, lane, warp, rest.length);
      stage->loaded.signal();
      stage.advance();
    } while (advance(rest));
  }

  // One notice for each prepare warp.
#pragma unroll 1
  for (int i = 0; i < kPrepareWarps; ++i, stage.advance()) {
    stage->consumed.wait(stage.lap().previous());
    if (labels && lane_index() == 0) stage->rest.length = kNoMoreWork;
    stage->loaded.signal();
  }
}

}  // namespace merganser::delta::hopper
