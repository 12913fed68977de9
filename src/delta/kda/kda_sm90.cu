// The Hopper kernel: persistent and warp-specialised. Chunks flow through a ring of stages:
//
//   gate warpgroup     claims work, starts the loads of q and k, and turns gates into decays
//   4 prepare warps    each take every fourth chunk, make its operands, and start the load of v
//   2 state warpgroups each hold half of the state in registers and take every chunk in order
//
// Only the last role is serial. docs/kda-kernel.md explains the design.
#include "core/gpu.h"
#include "core/tensor_map.h"
#include "delta/kda/gates.cuh"
#include "delta/kda/prepare.cuh"
#include "delta/kda/state.cuh"
#include "device/launch.cuh"
#include "device/pipeline.cuh"
#include "device/tma.cuh"
#include "device/wgmma.cuh"

namespace merganser::delta {
namespace {

constexpr int kHeadSize = 128;
constexpr int kBoxChannels = 64;  // of one TMA load
constexpr int kBoxBytes = kChunk * kBoxChannels * 2;
constexpr int kStages = 6;
#ifndef GR
#define GR 64
#endif
#ifndef PFQ
#define PFQ 0
#endif
#ifndef PFG
#define PFG 1
#endif

constexpr int kStateWarps = 8;
constexpr int kPrepareWarps = 4;
constexpr int kGateWarps = 4;
constexpr int kThreads = (kStateWarps + kPrepareWarps + kGateWarps) * kWarpSize;

constexpr int kRegistersAtLaunch = 128;
constexpr int kStateRegisters = 160;
constexpr int kPrepareRegisters = 192 - GR;
constexpr int kGateRegisters = GR;

struct Parameters {
  CUtensorMap q, k, v, g;
  KdaProblem problem;
  Schedule schedule;
  unsigned out_row_bytes;  // in 32 bits, so that a row's address is one instruction
};

using StageChunk = Chunk<kHeadSize, 512>;

struct alignas(1024) Stage {
  StageChunk chunk;
  Handover<> loaded;
  Handover<Reader::async_units> prepared;
  Handover<> consumed;
  int step;  // of `item`; kNoMoreWork tells a role to leave
  Item item;
};
constexpr int kNoMoreWork = -1;
using Cursor = RingCursor<Stage, kStages>;

struct Claim {
  Item item;
  unsigned index;
  int found;
};

struct Shared {
  Stage stages[kStages];
  Handover<> gates_landed[kGateWarps];
  Claim claims[2];
};

// K^ needs only half of the space of the decays. V arrives in the other half.
__device__ SwizzledMatrix<kChunk>& values_of(StageChunk& chunk, int box) {
  return reinterpret_cast<SwizzledMatrix<kChunk>*>(chunk.decay[StageChunk::kSlices / 2])[box];
}

__device__ tma::Corner corner(const Item& item, int step, int head, int channel) {
  return {{item.run.tokens.batch, item.first_token(step), head, channel}};
}

__device__ bool reads_values(const Item& item) { return item.run.source != kIdentityState; }

// ---- The gate warpgroup ----

// A warp's raw gates land where its decays will go.
__device__ void* raw_gates_of(StageChunk& chunk, int warp) {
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
      if (GateLane::tile() * kTile >= tokens - t) raw[t] = pair_of<G>(neutral_gate(kGate));
    }
  }
  __syncwarp();

  float2 sum{};
#pragma unroll
  for (int t = 0; t < kTile; ++t) lane.store_decay(chunk, t, lane.activate<kGate>(unpack<G>(raw[t])), sum);
  lane.store_gamma(chunk, sum);
}

// One gate warp's share of filling the ring.
template <Pass kPass>
class Feeder {
 public:
  __device__ Feeder(const Parameters& parameters, Shared& shared, int warp)
      : parameters_(parameters), stage_(shared.stages), gates_landed_(shared.gates_landed[warp]), warp_(warp) {}

  template <typename G, Gate kGate>
  __device__ void feed(const Item& item, const GateLane& lane) {
    const TokenRange tokens = item.run.tokens;
    Place place{uniform(tokens.batch), uniform(tokens.begin), uniform(item.head), uniform(item.key_head)};
    int remaining = uniform(tokens.length);
    int step = 0;
    do {
      stage_->consumed.wait(stage_.lap().previous());
      if (elect_one() && remaining > 0) start_loads<G>(place, remaining);
      gates_landed_.signal();
      if (warp_ == kGateWarps - 1) write_ticket(item, step);
      gates_landed_.wait(gates_lap_);
      gates_lap_ = gates_lap_.previous();
      make_decays<G, kGate>(stage_->chunk, lane, warp_, remaining);
      hand_over();
      ++step;
      place.token += kChunk;
      remaining -= kChunk;
    } while (remaining > 0);
  }

  // One notice for each prepare warp.
  __device__ void announce_end() {
#pragma unroll 1
    for (int i = 0; i < kPrepareWarps; ++i) {
      stage_->consumed.wait(stage_.lap().previous());
      if (warp_ == kGateWarps - 1 && elect_one()) stage_->step = kNoMoreWork;
      hand_over();
    }
  }

 private:
  struct Place {
    int batch, token, head, key_head;
  };

  // The warp's own gates, and one box of k or q. L2 is kept a step ahead.
  template <typename G>
  __device__ void start_loads(Place at, int remaining) {
    const auto gates = [&](int ahead) {
      return tma::Corner{{at.batch, at.token + ahead * kChunk, at.head, warp_ * kGateChannelsPerWarp}};
    };
    const auto rows = [&](int ahead) {
      return tma::Corner{{at.batch, at.token + ahead * kChunk, at.key_head, warp_ % 2 * kBoxChannels}};
    };
    tma::load(raw_gates_of(stage_->chunk, warp_), parameters_.g, gates(0),
              gates_landed_.expect_bytes(kChunk * kGateChannelsPerWarp * sizeof(G)));
    const bool on_keys = warp_ < 2;
    if (on_keys || kPass == Pass::output) {
      const CUtensorMap& map = on_keys ? parameters_.k : parameters_.q;
      tma::load(stage_->chunk.keys_queries[warp_ % 2].at(on_keys ? 0 : StageChunk::kQueryRow, 0), map,
                rows(0), stage_->loaded.expect_bytes(kBoxBytes));
      if (PFQ && remaining > PFQ * kChunk) tma::prefetch_to_l2(map, rows(PFQ));
    }
    if (remaining > PFG * kChunk) tma::prefetch_to_l2(parameters_.g, gates(PFG));
  }

  // A lane for each word of the item.
  __device__ void write_ticket(const Item& item, int step) {
    const int word = min(lane_index(), static_cast<int>(sizeof(Item) / sizeof(int)));
    const int value = reinterpret_cast<const int*>(&item)[word];
    if (lane_index() < sizeof(Item) / sizeof(int)) reinterpret_cast<int*>(&stage_->item)[word] = value;
    if (elect_one()) stage_->step = step;
  }

  __device__ void hand_over() {
    stage_->loaded.signal();
    stage_.advance();
  }

  const Parameters& parameters_;
  Cursor stage_;
  Handover<>& gates_landed_;
  Lap gates_lap_;
  int warp_;
};

template <Pass kPass>
__device__ void gate_role(const Parameters& parameters, Shared& shared, int warp) {
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  Feeder<kPass> feeder(parameters, shared, warp);
  for (int turn = 0;; ++turn) {
    Claim& claim = shared.claims[turn % 2];
    if (warp == 0 && elect_one()) {
      claim.index = turn == 0 ? blockIdx.x : queue.claim_after(shared.claims[1 - turn % 2].index);
      claim.found = queue.find(claim.index, claim.item);
    }
    sync_group(1, kGateWarps * kWarpSize);
    if (uniform(claim.found) == 0) break;
    const KdaProblem& problem = parameters.problem;
    const GateLane lane(problem, claim.item.head, warp);
    __syncwarp();
    dispatch_float(problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
      dispatch_gate(problem.gate, [&](auto gate) { feeder.template feed<G, gate()>(claim.item, lane); });
    });
  }
  feeder.announce_end();
}

// ---- The prepare warps ----

// Rows past a run's end belong to another sequence, or hold anything.
__device__ void clear_rows_from(StageChunk& chunk, int tokens) {
  const int piece = lane_index();  // 16 bytes of a row of k or q
  auto& rows = chunk.keys_queries[piece / 8 % 2];
#pragma unroll 1
  for (int token = tokens; token < kChunk; ++token) {
    *reinterpret_cast<uint4*>(rows.at(token + piece / 16 * StageChunk::kQueryRow, piece % 8 * 8)) = {};
  }
  __syncwarp();
}

template <typename T, Pass kPass>
__device__ void prepare_role(const Parameters& parameters, Shared& shared, int warp) {
  constexpr bool kWithQueries = kPass == Pass::output;
  for (Cursor stage(shared.stages, warp);; stage.advance(kPrepareWarps)) {
    // Another warp prepared this stage's last lap, so first make sure that lap is over.
    stage->consumed.wait(stage.lap().previous());
    stage->loaded.wait(stage.lap());
    StageChunk& chunk = stage->chunk;
    const Item& item = stage->item;
    const int step = stage->step;
    if (step == kNoMoreWork) {
      stage->prepared.signal();
      return;
    }
    const int tokens = item.tokens_at(step);
    if (tokens < kChunk) clear_rows_from(chunk, tokens);

    const std::uint32_t beta = load_beta(parameters.problem, item, step);
    const ChannelSums sums = prepare_slices<T, kWithQueries, StageChunk::kSlices>(chunk, 0);

    // The decays are spent, so V can land on them while the triangle is inverted.
    fence_async_proxy();
    __syncwarp();
    if (elect_one() && tokens > 0 && reads_values(item)) {
      const std::uint32_t barrier = stage->prepared.expect_bytes(2 * kBoxBytes);
      for (int box = 0; box < 2; ++box) {
        tma::load(&values_of(chunk, box), parameters.v,
                  corner(item, step, item.head, box * kBoxChannels), barrier);
      }
    }
    finish_chunk<kWithQueries>(chunk, parameters.problem, sums, beta);
    stage->prepared.signal();
  }
}

// ---- The state warpgroups ----

// This lane's pairs of values, one for each of its tokens. Tokens from `tokens` on read as zero.
struct ValuePairs {
  std::uint32_t pairs[2][4];  // [tile][slot]

  __device__ ValuePairs(StageChunk& chunk, int warp) {
    auto& values = values_of(chunk, warp / 4);
    const int column = warp % 4 * kTile + value_in_warp(0);
    // The swizzle repeats every 8 rows.
    const std::uint16_t* rows[2] = {values.at(tile_column(0), column), values.at(tile_column(1), column)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      pairs[i / 4][i % 4] = *reinterpret_cast<const std::uint32_t*>(rows[i % 2] + i / 2 * 8 * kBoxChannels);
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

// A predicated store: a branch here would make the compiler serialise the products around it.
__device__ void store_if(bool condition, void* address, std::uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{condition}),
               "l"(__cvta_generic_to_global(address)), "r"(bits));
}

// Advances the state by one chunk. `out` points at this lane's values in its first token's row.
template <typename T, Pass kPass>
__device__ void recur(Tile (&state)[StageChunk::kSlices], StageChunk& chunk, int warp, int tokens,
                      int value_tokens, char* out, unsigned out_row_bytes) {
  constexpr int kSlices = StageChunk::kSlices;
  constexpr int kReadTiles = kPass == Pass::output ? 4 : 2;

  // Nothing is running, but ptxas cannot see that across the loop and would serialise everything.
  wgmma::wait<0>(state);

  // One product reads the state for keys and queries alike: (K+ S)^T, then (Q+ S)^T.
  PackedTile<bf16> rounded[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) rounded[i] = pack<bf16>(state[i]);
  Tile read[kReadTiles];
  wgmma::begin(rounded);
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    wgmma::multiply(read, rounded[i],
                                wgmma::columns(chunk.keys_queries[i / 4], i % 4 * kTile), i > 0);
  }
  wgmma::commit();
  decay_state(state, chunk);
#pragma unroll
  for (Tile& tile : state) pin(tile);
#ifdef VLATE
  wgmma::wait<0>(read);
#endif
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
    for (int i = 0; i < 2; ++i) output[i] = read[2 + i] * Columns::load(&chunk.output_weight[i * kTile]);
#pragma unroll
    for (Tile& tile : output) pin(tile);
  }
  wgmma::wait<0>(solved);

  PackedTile<bf16> u[2] = {pack<bf16>(solved[0]), pack<bf16>(solved[1])};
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
        store_if(tile_column(0) < tokens - static_cast<int>(row), out + std::uint64_t{row} * out_row_bytes,
                 pack<T>(output[i](0, slot), output[i](1, slot)));
      }
    }
  }
  wgmma::wait<0>(state);
}

template <typename T, Pass kPass>
__device__ void state_role(const Parameters& parameters, Shared& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const int first_value = warp * kTile;
  for (Cursor stage(shared.stages);; stage.advance()) {
    stage->prepared.wait(stage.lap());
    if (stage->step == kNoMoreWork) return;

    const Item& first = stage->item;
    Tile state[StageChunk::kSlices];
    load_state(state, problem, parameters.schedule, first, first_value);
    const bool with_values = kPass == Pass::output || reads_values(first);
    auto* out = reinterpret_cast<char*>(
        problem.out.at<T>(first.run.tokens.batch, first.first_token(0) + tile_column(0), first.head,
                          first_value + value_in_warp(0)));
    for (int remaining = first.run.tokens.length;; remaining -= kChunk) {
      recur<T, kPass>(state, stage->chunk, warp, remaining, with_values ? remaining : 0, out,
                      parameters.out_row_bytes);
      if (remaining <= kChunk) break;
      stage->consumed.signal();
      stage.advance();
      out += std::uint64_t{kChunk} * parameters.out_row_bytes;
      stage->prepared.wait(stage.lap());
    }
    const Item last = stage->item;
    stage->consumed.signal();
    store_state(state, problem, parameters.schedule, last, first_value);
  }
}

template <typename T, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = shared_storage<Shared>();
  if (threadIdx.x < kStages) {
    Stage& stage = shared.stages[threadIdx.x];
    stage.loaded.init(kGateWarps);
    stage.prepared.init(1);
    stage.consumed.init(kStateWarps);
  }
  if (threadIdx.x < kGateWarps) shared.gates_landed[threadIdx.x].init(1);
  __syncthreads();

  const int warp = warp_index();
  if (warp < kStateWarps) {
    wgmma::set_register_limit<kStateRegisters, kRegistersAtLaunch>();
    state_role<T, kPass>(parameters, shared, warp);
  } else if (warp < kStateWarps + kPrepareWarps) {
    wgmma::set_register_limit<kPrepareRegisters, kRegistersAtLaunch>();
    prepare_role<T, kPass>(parameters, shared, warp - kStateWarps);
  } else {
    wgmma::set_register_limit<kGateRegisters, kRegistersAtLaunch>();
    gate_role<kPass>(parameters, shared, warp - kStateWarps - kPrepareWarps);
  }
}

void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  Parameters parameters{.problem = problem,
                        .schedule = schedule,
                        .out_row_bytes = static_cast<unsigned>(problem.out.stride[1] * 2)};
  if (problem.tokens > 0) {
    const auto map = [&](const View<4>& view, int heads, int channels, gpu::Swizzle swizzle) {
      return gpu::make_tensor_map(view, {problem.batches, problem.tokens, heads, kHeadSize},
                                  {1, kChunk, 1, channels}, swizzle);
    };
    parameters.q = map(problem.q, problem.key_heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.k = map(problem.k, problem.key_heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.v = map(problem.v, problem.heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.g = map(problem.g, problem.heads, kGateChannelsPerWarp, gpu::Swizzle::none);
  }
  dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    launch(pass == Pass::output ? kda_hopper_kernel<T, Pass::output> : kda_hopper_kernel<T, Pass::summary>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared)}, context,
           parameters);
  });
}

}  // namespace

void kda_sm90(const KdaProblem& problem, const Context& context) {
  const CostModel cost{.blocks = device_info(context.device).multiprocessors,
                       .summary_chunk = 0.75F,
                       .run_start = 7,
                       .chain_link = 1.5F};
  run_passes(problem, cost, launch_pass, context);
}

}  // namespace merganser::delta
