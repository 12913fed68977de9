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

// A gate warp loads one box of k or q.
template <Pass kPass>
__device__ void start_box_load(const Parameters& parameters, Stage& stage, TokenRange rest,
                               int key_head, int warp) {
  const bool on_keys = warp < 2;
  const int box = warp % 2;
  if (on_keys || uses_queries(kPass)) {
    tma::load(stage.chunk.keys_queries[box].at(on_keys ? 0 : StageChunk::kQueryRow, 0),
              on_keys ? parameters.k : parameters.q, corner(rest, key_head, box * kBoxChannels),
              stage.loaded.expect_bytes(kBoxBytes));
  }
}

// KDA's gates, of dtype G, for one item. A warp wants its own at once, so it keeps L2 a chunk
// ahead.
template <typename G, Gate kGate>
class ChannelGates {
 public:
  __device__ ChannelGates(const Parameters& parameters, TokenRange /*first*/, int head, int warp)
      : parameters_(parameters), lane_(parameters.problem, head, warp), head_(head), warp_(warp) {}

  // By one lane. `next` has no tokens after the last chunk.
  __device__ void start(Stage& stage, Handover<>& landed, TokenRange rest, TokenRange next) const {
    const int channel = warp_ * kGateChannelsPerWarp;
    tma::load(raw_gates_of(stage.chunk, warp_), parameters_.g, corner(rest, head_, channel),
              landed.expect_bytes(kChunk * kGateChannelsPerWarp * sizeof(G)));
    if (next.length > 0) tma::prefetch_to_l2(parameters_.g, corner(next, head_, channel));
  }

  __device__ void finish(Stage& stage, Handover<>& landed, Lap& lap, TokenRange rest,
                         TokenRange /*next*/) const {
    landed.signal();
    landed.wait(lap);
    lap = lap.next();
    make_decays<G, kGate>(stage.chunk, lane_, warp_, rest.length);
  }

 private:
  const Parameters& parameters_;
  GateLane lane_;
  int head_;
  int warp_;
};

// The gated delta rule's. A lane loads one token's, a chunk ahead.
class HeadGates {
 public:
  __device__ HeadGates(const Parameters& parameters, TokenRange first, int head, int warp)
      : problem_(parameters.problem),
        function_(problem_, head, 0),
        head_(head),
        warp_(warp),
        bits_(load(first)) {}

  __device__ void start(Stage&, Handover<>&, TokenRange, TokenRange) const {}

  __device__ void finish(Stage& stage, Handover<>&, Lap&, TokenRange rest, TokenRange next) {
    const float raw = lane_index() < rest.length ? bits_to_float(bits_, problem_.g.dtype)
                                                 : neutral_gate(problem_.gate);
    bits_ = load(next);
    store_head_decays(stage.chunk, function_, problem_.gate, raw, warp_);
  }

 private:
  [[nodiscard]] __device__ std::uint32_t load(TokenRange rest) const {
    return lane_index() < rest.length
               ? load_bits(problem_.g, rest.batch, rest.begin + lane_index(), head_)
               : 0;
  }

  const KdaProblem& problem_;
  GateFunction function_;
  int head_;
  int warp_;
  std::uint32_t bits_;
};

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

template <typename Gates, Pass kPass>
__device__ void fill_ring(const Parameters& parameters, Shared& shared, int warp) {
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  const bool labels = warp == kGateWarps - 1;
  Handover<>& gates_landed = shared.gates_landed[warp];
  Lap gates_lap;
  Cursor stage(shared.stages);

  for (int turn = 0; const Item* item = claim_item(queue, shared, turn, warp); ++turn) {
    const int key_head = item->key_head;
    const int run_begin = item->run.tokens.begin;
    TokenRange rest = first_chunk(item->run.tokens, kPass);
    Gates gates(parameters, rest, item->head, warp);
    do {
      TokenRange next = rest;
      if (!advance(next, run_begin, kPass)) next.length = 0;
      stage->consumed.wait(stage.lap().previous());
      if (elect_one() && rest.length > 0) {
        gates.start(*stage, gates_landed, rest, next);
        start_box_load<kPass>(parameters, *stage, rest, key_head, warp);
      }
      if (labels) label(*stage, *item, rest);
      gates.finish(*stage, gates_landed, gates_lap, rest, next);
      stage->loaded.signal();
      stage.advance();
      rest = next;
    } while (rest.length > 0);
  }

  // One notice for each prepare warp.
#pragma unroll 1
  for (int i = 0; i < kPrepareWarps; ++i, stage.advance()) {
    stage->consumed.wait(stage.lap().previous());
    if (labels && lane_index() == 0) stage->rest.length = kNoMoreWork;
    stage->loaded.signal();
  }
}

template <Rule kRule, Pass kPass>
__device__ void gate_role(const Parameters& parameters, Shared& shared, int warp) {
  if constexpr (kRule == Rule::gated_delta) {
    fill_ring<HeadGates, kPass>(parameters, shared, warp);
  } else {
    dispatch_float(parameters.problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
      dispatch_gate(parameters.problem.gate, [&](auto gate) {
        fill_ring<ChannelGates<G, gate()>, kPass>(parameters, shared, warp);
      });
    });
  }
}

}  // namespace merganser::delta::hopper
