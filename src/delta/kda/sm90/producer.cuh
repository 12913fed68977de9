#pragma once

#include "delta/kda/gates.cuh"
#include "delta/kda/prepare.cuh"
#include "delta/kda/sm90/stage.cuh"
#include "device/reduce.cuh"

// The producer warpgroup claims work tiles, issues the TMA loads of g, k and q, and
// turns gates into decays.
namespace merganser::delta::kda::sm90 {

// A warp's raw gates land where its decays will go.
__device__ inline void* raw_gates_of(ChannelChunk& chunk, int warp) {
  return chunk.decay[warp * kGateChannelsPerWarp / kFragmentSize];
}

template <typename G, Gate kGate, bool kFloors>
__device__ void make_decays(ChannelChunk& chunk, const GateLane& lane, int warp, int tokens) {
  constexpr int kPairsPerRow = kGateChannelsPerWarp / 2;
  const auto* first = static_cast<const Pair<G>*>(raw_gates_of(chunk, warp)) +
                      GateLane::tile() * kFragmentSize * kPairsPerRow + GateLane::channel(0) / 2;
  Pair<G> raw[kFragmentSize];
#pragma unroll
  for (int t = 0; t < kFragmentSize; ++t) raw[t] = first[t * kPairsPerRow];
  if (tokens < kChunk) {
#pragma unroll
    for (int t = 0; t < kFragmentSize; ++t) {
      if (GateLane::tile() * kFragmentSize >= tokens - t)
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
              stage.full.expect_tx(kBoxBytes));
  }
}

// Tells the later roles what a stage holds. A lane copies each word of the work tile.
__device__ void write_header(auto& stage, const WorkTile& work, TokenRange rest) {
  if (const unsigned word = lane_index(); word < sizeof(WorkTile) / sizeof(int)) {
    reinterpret_cast<int*>(&stage.work)[word] = reinterpret_cast<const int*>(&work)[word];
  }
  if (lane_index() == 0) stage.rest = rest;
}

// Passes on a stage which says that there is no more work.
__device__ void send_stop(const auto& stage, bool writes_header) {
  stage.producer_acquire();
  if (writes_header && lane_index() == 0) stage->rest.length = kNoMoreWork;
  stage.producer_commit();
}

// By the whole warpgroup: the block's next work tile, or null. It stays valid through the next
// iteration too.
__device__ const WorkTile* next_work_tile(const TileScheduler& scheduler, auto& shared,
                                          int iteration, int warp) {
  Claim& claim = shared.claims[iteration % 2];
  if (warp == 0) {
    const unsigned index = iteration == 0
                               ? shared.first_index
                               : scheduler.claim_after(shared.claims[1 - iteration % 2].index);
    WorkTile work{};
    const bool found = scheduler.find(index, work);
    __syncwarp();
    if (lane_index() == 0) claim = {work, index, found};
  }
  named_barrier_sync(1, kProducerWarps * kWarpSize);
  return claim.found ? &claim.work : nullptr;
}

// KDA: each warp takes a quarter of the channels of every chunk. It wants its gates, of dtype G, at
// once, so it keeps L2 a chunk ahead.
template <typename G, Gate kGate, bool kFloors, Pass kPass>
__device__ void produce_by_channel(const Parameters& parameters, Shared<Rule::kda>& shared,
                                   int warp) {
  const TileScheduler scheduler(parameters.problem, parameters.schedule, kPass);
  const bool writes_header = warp == kProducerWarps - 1;
  const int channel = warp * kGateChannelsPerWarp;
  Mbarrier<>& full = shared.gates_full[warp];
  Phase gates_phase;
  PipelineState stage(shared.stages);

  for (int iteration = 0; const WorkTile* work = next_work_tile(scheduler, shared, iteration, warp);
       ++iteration) {
    const int head = work->head;
    const int key_head = work->key_head;
    const int segment_begin = work->segment.tokens.begin;
    TokenRange rest = first_chunk(work->segment.tokens, kPass);
    const GateLane lane(parameters.problem, head, warp);
    do {
      TokenRange next = rest;
      if (!advance(next, segment_begin, kPass)) next.length = 0;
      stage.producer_acquire();
      if (elect_one() && rest.length > 0) {
        tma::load(raw_gates_of(stage->chunk, warp), parameters.g, corner(rest, head, channel),
                  full.expect_tx(kChunk * kGateChannelsPerWarp * sizeof(G)));
        if (next.length > 0) tma::prefetch_to_l2(parameters.g, corner(next, head, channel));
        start_box_load<kPass>(parameters, *stage, rest, key_head, warp);
      }
      if (writes_header) write_header(*stage, *work, rest);
      full.arrive();
      full.wait(gates_phase);
      gates_phase = gates_phase.next();
      make_decays<G, kGate, kFloors>(stage->chunk, lane, warp, rest.length);
      stage.producer_commit();
      stage.advance();
      rest = next;
    } while (rest.length > 0);
  }

  // One stop for each prepare warp.
#pragma unroll 1
  for (int i = 0; i < kPrepareWarps; ++i, stage.advance()) send_stop(stage, writes_header);
}

// By one warp, with a lane for each token.
template <Pass kPass>
__device__ void produce_stage(const Parameters& parameters, const auto& stage, const WorkTile& work,
                              TokenRange rest, const GateFunction& function) {
  const KdaProblem& problem = parameters.problem;
  const bool exists = lane_index() < rest.length;
  const int token = rest.begin + lane_index();
  const std::uint32_t gate = exists ? load_bits(problem.g, rest.batch, token, work.head) : 0;
  const std::uint32_t beta = exists ? load_bits(problem.beta, rest.batch, token, work.head) : 0;

  HeadChunk& chunk = stage->chunk;
  stage.producer_acquire();
  if (elect_one() && rest.length > 0) {
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i)
      start_box_load<kPass>(parameters, *stage, rest, work.key_head, i);
    if (reads_values<kPass>(work))
      start_value_loads(parameters, chunk, rest, work.head, stage->full);
  }
  write_header(*stage, work, rest);

  const float own = function.neg_log2_decay(problem.gate, bits_to_float(gate, problem.g.dtype));
  const float sum = inclusive_scan(exists ? own : 0);
  const float total = __shfl_sync(kAllLanes, sum, kChunk - 1);
  const int place = slot_order(lane_index());
  chunk.neg_log2_cumsum[place] = sum;
  chunk.decay_to_end[place] = fast_exp2(sum - total);
  chunk.beta[place] = activate_beta(problem, beta);
  if (lane_index() == 0) chunk.gamma = fast_exp2(-total);
  stage.producer_commit();
}

// The gated delta rule: a chunk is little work but a long wait, so each warp takes every fourth.
template <Pass kPass>
__device__ void produce_round_robin(const Parameters& parameters, Shared<Rule::gated_delta>& shared,
                                    int warp) {
  const TileScheduler scheduler(parameters.problem, parameters.schedule, kPass);
  PipelineState stage(shared.stages, warp);
  unsigned chunks = 0;
  for (int iteration = 0; const WorkTile* work = next_work_tile(scheduler, shared, iteration, warp);
       ++iteration) {
    const GateFunction function(parameters.problem, work->head, 0);
    const int segment_begin = work->segment.tokens.begin;
    TokenRange rest = first_chunk(work->segment.tokens, kPass);
    do {
      if (chunks++ % kProducerWarps != warp) continue;
      produce_stage<kPass>(parameters, stage, *work, rest, function);
      stage.advance(kProducerWarps);
    } while (advance(rest, segment_begin, kPass));
  }
  static_assert(kProducerWarps == kPrepareWarps);
  send_stop(stage, true);
}

// How many warps arrive at a stage's full barrier.
template <Rule kRule>
inline constexpr int kProducersPerStage = kRule == Rule::kda ? kProducerWarps : 1;

template <Pass kPass, bool kFastGates, Rule kRule>
__device__ void producer_role(const Parameters& parameters, Shared<kRule>& shared, int warp) {
  if constexpr (kRule == Rule::gated_delta) {
    produce_round_robin<kPass>(parameters, shared, warp);
  } else {
    dispatch_float(parameters.problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
      if (!kFastGates || stays_above_floor(parameters.problem))
        return produce_by_channel<G, Gate::bounded, false, kPass>(parameters, shared, warp);
      dispatch_gate(parameters.problem.gate, [&](auto gate) {
        produce_by_channel<G, gate(), true, kPass>(parameters, shared, warp);
      });
    });
  }
}

}  // namespace merganser::delta::kda::sm90
