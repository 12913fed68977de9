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
#ifndef PF
#define PF 2
#endif
constexpr int kPrefetchSteps = PF;  // how far L2 runs ahead of the loads

constexpr int kStateWarps = 8;
constexpr int kPrepareWarps = 4;
constexpr int kGateWarps = 4;
constexpr int kThreads = (kStateWarps + kPrepareWarps + kGateWarps) * kWarpSize;

constexpr int kRegistersAtLaunch = 128;
constexpr int kStateRegisters = 160;
constexpr int kPrepareRegisters = 128;
constexpr int kGateRegisters = 64;

struct Parameters {
  CUtensorMap q, k, v, g;
  KdaProblem problem;
  Schedule schedule;
  // In 32 bits, a row's address is one instruction.
  unsigned gate_row_bytes;
  unsigned out_row_bytes;
};

using StageChunk = Chunk<kHeadSize, 512>;

// What a stage holds.
struct Ticket {
  Item item;
  int step;  // kNoMoreWork tells a role to leave
};
constexpr int kNoMoreWork = -1;

struct Claim {
  Item item;
  unsigned index;
  int found;
};

struct Shared {
  StageChunk stages[kStages];
  Ticket tickets[kStages];
  // Each barrier of `loaded` always goes to the same prepare warp, which so sees its every lap.
  Handover<2 * kPrepareWarps> loaded;
  Handover<kStages, Reader::async_units> prepared;
  Handover<kStages> consumed;
  Claim claims[2];
};

// K^ needs only half of the space of the decays. V arrives in the other half.
__device__ SwizzledMatrix<kChunk>& values_of(StageChunk& chunk, int box) {
  return reinterpret_cast<SwizzledMatrix<kChunk>*>(chunk.decay[StageChunk::kSlices / 2])[box];
}

__device__ tma::Corner corner(const Item& item, int step, int head, int box) {
  return {{item.run.tokens.batch, item.first_token(step), head, box * kBoxChannels}};
}

__device__ bool reads_values(const Item& item) { return item.run.source != kIdentityState; }

// ---- The gate warpgroup ----

// Rows from `tokens` on repeat the last one; they are masked later.
template <typename G>
__device__ void load_gates(Pair<G> (&raw)[GateLane::kPartRows], int part, const char* first_row,
                           unsigned row_bytes, int tokens) {
  if (tokens <= 0) return;
  const int first = GateLane::first_row() + part * GateLane::kPartRows;
#pragma unroll
  for (int t = 0; t < GateLane::kPartRows; ++t) {
    const unsigned row = min(first + t, tokens - 1);
    raw[t] = __ldg(reinterpret_cast<const Pair<G>*>(first_row + std::uint64_t{row} * row_bytes));
  }
}

template <typename G, Pass kPass>
__device__ void gate_role(const Parameters& parameters, Shared& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const ItemQueue queue(problem, parameters.schedule, kPass);
  // Each warp copies one box of k or q, and prefetches it with one box of g or v.
  const int box = warp % 2;
  const bool on_keys = warp < 2;
  const bool copies = on_keys || kPass == Pass::output;
  const CUtensorMap& copied = on_keys ? parameters.k : parameters.q;

  std::uint32_t ring_step = 0;
  const auto acquire_stage = [&] {
    if (ring_step >= kStages) shared.consumed.wait(ring_step - kStages);
    return ring_step % kStages;
  };

  for (int turn = 0;; turn ^= 1) {
    // The item lives in shared memory, because the gates need every register.
    Claim& claim = shared.claims[turn];
    if (warp == 0 && tma::elect_one()) {
      claim.index = ring_step == 0 ? blockIdx.x : queue.claim_after(shared.claims[turn ^ 1].index);
      claim.found = queue.find(claim.index, claim.item);
    }
    sync_group(1, kGateWarps * kWarpSize);
    if (uniform(claim.found) == 0) break;
    const Item& item = claim.item;

    const auto prefetch = [&](int step) {
      if (!tma::elect_one() || item.tokens_at(step) <= 0) return;
      if (copies) tma::prefetch_to_l2(copied, corner(item, step, item.key_head, box));
      if (on_keys || reads_values(item)) {
        tma::prefetch_to_l2(on_keys ? parameters.g : parameters.v, corner(item, step, item.head, box));
      }
    };
#pragma unroll 1
    for (int step = 0; step < kPrefetchSteps; ++step) prefetch(step);

    const unsigned row_bytes = parameters.gate_row_bytes;
    const auto* gates = reinterpret_cast<const char*>(problem.g.at<G>(
        item.run.tokens.batch, item.first_token(0), item.head, GateLane::channel(warp)));
    int remaining = uniform(item.run.tokens.length);
    Pair<G> raw[GateLane::kParts][GateLane::kPartRows]{};
#pragma unroll
    for (int part = 0; part < GateLane::kParts; ++part) {
      load_gates<G>(raw[part], part, gates, row_bytes, remaining);
    }
    const GateLane lane(problem, item.head, warp);

    int step = 0;
    do {
      prefetch(step + kPrefetchSteps);
      const int stage = acquire_stage();
      StageChunk& chunk = shared.stages[stage];
      if (tma::elect_one()) {
        if (copies && remaining > 0) {
          tma::load(chunk.keys_queries[box].at(on_keys ? 0 : StageChunk::kQueryRow, 0), copied,
                    corner(item, step, item.key_head, box),
                    shared.loaded.expect_bytes(ring_step, kBoxBytes));
        }
        if (warp == kGateWarps - 1) shared.tickets[stage] = {item, step};
      }

      // Each part's registers start loading the next chunk as soon as they are read.
      gates += std::uint64_t{kChunk} * row_bytes;
      float2 sum{};
#pragma unroll
      for (int part = 0; part < GateLane::kParts; ++part) {
        GateLane::Part values;
#pragma unroll
        for (int t = 0; t < GateLane::kPartRows; ++t) values[t] = lane.argument(unpack<G>(raw[part][t]));
        lane.store_decays(chunk, part, values, sum, problem.gate, remaining);
        load_gates<G>(raw[part], part, gates, row_bytes, remaining - kChunk);
      }
      lane.store_gamma(chunk, sum);
      shared.loaded.signal(ring_step++);
      ++step;
      remaining -= kChunk;
    } while (remaining > 0);
  }

#pragma unroll 1
  for (int i = 0; i < kPrepareWarps; ++i, ++ring_step) {
    const int stage = acquire_stage();
    if (warp == 0 && tma::elect_one()) shared.tickets[stage].step = kNoMoreWork;
    shared.loaded.signal(ring_step);
  }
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
  for (std::uint32_t ring_step = warp;; ring_step += kPrepareWarps) {
    shared.loaded.wait(ring_step);
    StageChunk& chunk = shared.stages[ring_step % kStages];
    const Ticket& ticket = shared.tickets[ring_step % kStages];
    if (uniform(ticket.step) == kNoMoreWork) {
      shared.prepared.signal(ring_step);
      return;
    }
    const int tokens = uniform(ticket.item.tokens_at(ticket.step));
    if (tokens < kChunk) clear_rows_from(chunk, tokens);

    const std::uint32_t beta = load_beta(parameters.problem, ticket.item, ticket.step);
    const ChannelSums sums = prepare_slices<T, kWithQueries, StageChunk::kSlices>(chunk, 0);

    // The decays are spent, so V can land on them while the triangle is inverted.
    fence_async_proxy();
    __syncwarp();
    if (tma::elect_one() && tokens > 0 && reads_values(ticket.item)) {
      const std::uint32_t barrier = shared.prepared.expect_bytes(ring_step, 2 * kBoxBytes);
      for (int box = 0; box < 2; ++box) {
        tma::load(&values_of(chunk, box), parameters.v,
                  corner(ticket.item, ticket.step, ticket.item.head, box), barrier);
      }
    }
    finish_chunk<kWithQueries>(chunk, parameters.problem, sums, beta);
    shared.prepared.signal(ring_step);
  }
}

// ---- The state warpgroups ----

// This lane's pairs of values, one for each of its tokens. Tokens from `tokens` on read as zero.
struct ValuePairs {
  std::uint32_t pairs[2][4];  // [tile][slot]

  __device__ ValuePairs(StageChunk& chunk, int warp, int tokens) {
    auto& values = values_of(chunk, warp / 4);
    const int column = warp % 4 * kTile + value_in_warp(0);
    // The swizzle repeats every 8 rows.
    const std::uint16_t* rows[2] = {values.at(tile_column(0), column), values.at(tile_column(1), column)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      pairs[i / 4][i % 4] = *reinterpret_cast<const std::uint32_t*>(rows[i % 2] + i / 2 * 8 * kBoxChannels);
    }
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
  wgmma::wait<0, kSlices>(state);

  // One product reads the state for keys and queries alike: (K+ S)^T, then (Q+ S)^T.
  PackedTile<bf16> rounded[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) rounded[i] = pack<bf16>(state[i]);
  Tile read[kReadTiles];
  wgmma::begin(rounded);
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    wgmma::multiply<kReadTiles>(read, rounded[i],
                                wgmma::columns(chunk.keys_queries[i / 4], i % 4 * kTile), i > 0);
  }
  wgmma::commit();
  decay_state(state, chunk);
  wgmma::pin<kSlices>(state);
  wgmma::wait<0, kReadTiles>(read);
  const ValuePairs values(chunk, warp, value_tokens);

  PackedTile<bf16> residuals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    residuals[i] = residual(chunk, i, values.tile<T>(i), read[i]);
  }
  Tile solved[2];
  wgmma::begin(residuals);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::multiply<2>(solved, residuals[i], wgmma::rows(chunk.x_transposed(), i * kTile), i > 0);
  }
  wgmma::commit();
  Tile output[2];
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) output[i] = read[2 + i] * Columns::load(&chunk.output_weight[i * kTile]);
    wgmma::pin<2>(output);
  }
  wgmma::wait<0, 2>(solved);

  PackedTile<bf16> u[2] = {pack<bf16>(solved[0]), pack<bf16>(solved[1])};
  wgmma::begin(u);
  if constexpr (kPass == Pass::output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      wgmma::multiply<2>(output, u[i], wgmma::columns(chunk.p(), i * kTile), true);
    }
    wgmma::commit();
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    wgmma::multiply<kSlices>(state, u[i], wgmma::rows(chunk.k_hat(), i * kTile), true);
  }
  wgmma::commit();

  // The output leaves while the state is updated.
  if constexpr (kPass == Pass::output) {
    wgmma::wait<1, 2>(output);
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
  wgmma::wait<0, kSlices>(state);
}

template <typename T, Pass kPass>
__device__ void state_role(const Parameters& parameters, Shared& shared, int warp) {
  const KdaProblem& problem = parameters.problem;
  const int first_value = warp * kTile;
  for (std::uint32_t ring_step = 0;;) {
    shared.prepared.wait(ring_step);
    const Ticket& first = shared.tickets[ring_step % kStages];
    if (uniform(first.step) == kNoMoreWork) return;

    Tile state[StageChunk::kSlices];
    load_state(state, problem, parameters.schedule, first.item, first_value);
    const bool with_values = kPass == Pass::output || uniform(reads_values(first.item));
    auto* out = reinterpret_cast<char*>(problem.out.at<T>(first.item.run.tokens.batch, first.item.first_token(0) + tile_column(0),
                               first.item.head, first_value + value_in_warp(0)));
    for (int remaining = uniform(first.item.run.tokens.length);; remaining -= kChunk) {
      recur<T, kPass>(state, shared.stages[ring_step % kStages], warp, remaining,
                      with_values ? remaining : 0, out, parameters.out_row_bytes);
      if (remaining <= kChunk) break;
      shared.consumed.signal(ring_step++);
      out += std::int64_t{kChunk} * parameters.out_row_bytes;
      shared.prepared.wait(ring_step);
    }
    const Item item = shared.tickets[ring_step % kStages].item;
    shared.consumed.signal(ring_step++);
    store_state(state, problem, parameters.schedule, item, first_value);
  }
}

template <typename T, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = shared_storage<Shared>();
  if (threadIdx.x == 0) {
    shared.loaded.init(kGateWarps);
    shared.prepared.init(1);
    shared.consumed.init(kStateWarps);
  }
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
    const int gate_warp = warp - kStateWarps - kPrepareWarps;
    switch (parameters.problem.g.dtype) {
      case DType::bfloat16: return gate_role<bf16, kPass>(parameters, shared, gate_warp);
      case DType::float16: return gate_role<fp16, kPass>(parameters, shared, gate_warp);
      default: return gate_role<float, kPass>(parameters, shared, gate_warp);
    }
  }
}

void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  const auto row_bytes = [](const View<4>& view) {
    return static_cast<unsigned>(view.stride[1] * size_of(view.dtype));
  };
  Parameters parameters{.problem = problem,
                        .schedule = schedule,
                        .gate_row_bytes = row_bytes(problem.g),
                        .out_row_bytes = row_bytes(problem.out)};
  if (problem.tokens > 0) {
    const auto map = [&](const View<4>& view, int heads) {
      return gpu::make_tensor_map(view, {problem.batches, problem.tokens, heads, kHeadSize},
                                  {1, kChunk, 1, kBoxChannels});
    };
    parameters.q = map(problem.q, problem.key_heads);
    parameters.k = map(problem.k, problem.key_heads);
    parameters.v = map(problem.v, problem.heads);
    parameters.g = map(problem.g, problem.heads);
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
