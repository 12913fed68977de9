// The portable kernel: the Hopper kernel's arithmetic on mma.sync, one chunk at a time, with any
// strides. Keys are padded to 64, 128 or 256 channels, and a block takes up to 128 values.
#include "core/gpu.h"
#include "delta/kda/backward/problem.h"
#include "delta/kda/fast_gates.cuh"
#include "delta/kda/gates.cuh"
#include "delta/kda/reverse.cuh"
#include "device/global_memory.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockValues = kWarps * kTile;
constexpr int kPrepareWarps = 4;
constexpr int kSumsPerLane = sizeof(ChannelSums) / sizeof(float);
static_assert(kBlockValues == kSlotSize, "a summary run fills a whole slot");

template <int kKeySize>
struct Shared {
  Chunk<kKeySize, 1024> chunk;
  float partial_sums[kPrepareWarps][kSumsPerLane][kWarpSize];
  unsigned claim;
};

// A thread's share of a chunk of k or q, in 16-byte pieces. A warp stalls where it first uses a
// load, so all of a chunk's loads start before anything is stored.
template <int kKeySize>
class RowPieces {
 public:
  // Rows and channels past the ends become zeros.
  __device__ RowPieces(const View<4>& view, TokenRange at, int head, int key_size) {
    const auto* source = view.at<std::uint16_t>(at.batch, at.begin + row(0), head, channel());
    const int channels = key_size - channel();
    const bool whole = channels >= 8 && view.rows_aligned(sizeof(uint4));
#pragma unroll
    for (int i = 0; i < kPieces; ++i, source += kRowsAtOnce * view.stride[1]) {
      if (whole && row(i) < at.length) pieces_[i] = *reinterpret_cast<const uint4*>(source);
    }
    if (whole || channels <= 0) return;
    source -= kChunk * view.stride[1];
#pragma unroll
    for (int i = 0; i < kPieces; ++i, source += kRowsAtOnce * view.stride[1]) {
      const auto element = [&](int j) -> std::uint32_t {
        return j < channels && row(i) < at.length ? source[j * view.stride[3]] : 0;
      };
      const auto pair = [&](int j) { return element(j) | element(j + 1) << 16; };
      pieces_[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  template <typename Chunk>
  __device__ void store(Chunk& chunk, int first_row) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      auto& rows = chunk.keys_queries[channel() / 64];
      *reinterpret_cast<uint4*>(rows.at(first_row + row(i), channel() % 64)) = pieces_[i];
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads * 8 / kKeySize;
  static constexpr int kPieces = kChunk / kRowsAtOnce;

  __device__ static int row(int piece) {
    return static_cast<int>(threadIdx.x * 8 / kKeySize) + piece * kRowsAtOnce;
  }
  __device__ static int channel() { return static_cast<int>(threadIdx.x * 8 % kKeySize); }

  uint4 pieces_[kPieces]{};
};

template <typename Chunk>
__device__ void load_decays(Chunk& chunk, const KdaProblem& problem, const GateLane& lane,
                            TokenRange at, int head, int warp) {
  // Channels past the end repeat the last one; they meet zero keys.
  const int first = min(GateLane::channel(warp), problem.key_size - 1);
  const std::int64_t to_second = first + 1 < problem.key_size ? problem.g.stride[3] : 0;
  const int rows = at.length - GateLane::tile() * kTile;
  float2 gates[kTile];
  dispatch_float(problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
    const G* row = problem.g.at<G>(at.batch, at.begin + GateLane::tile() * kTile, head, first);
    const G neutral = neutral_gate(problem.gate);
#pragma unroll
    for (int t = 0; t < kTile; ++t, row += problem.g.stride[1]) {
      gates[t] = {t < rows ? row[0] : neutral, t < rows ? row[to_second] : neutral};
    }
  });
  dispatch_gate(problem.gate, [&](auto gate) {
#pragma unroll
    for (float2& pair : gates) pair = lane.activate<gate()>(pair);
  });
  lane.store_decays<true>(chunk, [&](int row) { return gates[row]; });
}

// Brings a chunk's rows of one input into L2, a lane for each token.
__device__ void prefetch(const KdaProblem& problem, const Item& item, TokenRange at, int input) {
  const View<4>& view =
      input < 2 ? (input == 0 ? problem.q : problem.k) : (input == 2 ? problem.g : problem.v);
  if (lane_index() >= at.length || view.stride[3] != 1) return;
  const std::int64_t offset =
      view.offset(at.batch, at.begin + lane_index(), input < 2 ? item.key_head : item.head);
  const char* row = static_cast<const char*>(view.data) + offset * size_of(view.dtype);
  const int bytes = (input == 3 ? problem.value_size : problem.key_size) * size_of(view.dtype);
  for (int i = 0; i < bytes; i += 128) prefetch_to_l2(row + i);
}

// Four warps share the slices.
template <typename T, int kKeySize>
__device__ void prepare_share(Shared<kKeySize>& shared, const KdaProblem& problem, const Item& item,
                              TokenRange at, int warp) {
  constexpr int kSlicesPerWarp = kKeySize / kTile / kPrepareWarps;
  const auto sums =
      Preparation<kSlicesPerWarp, decltype(shared.chunk)>(shared.chunk, warp * kSlicesPerWarp)
          .template run<T, true>(problem, item, at);
#pragma unroll
  for (int i = 0; i < kSumsPerLane; ++i) {
    shared.partial_sums[warp][i][lane_index()] = reinterpret_cast<const float*>(&sums)[i];
  }
}

template <int kKeySize>
__device__ ChannelSums add_shares(const Shared<kKeySize>& shared) {
  ChannelSums sums;
#pragma unroll 1
  for (const auto& partial : shared.partial_sums) {
#pragma unroll
    for (int i = 0; i < kSumsPerLane; ++i)
      reinterpret_cast<float*>(&sums)[i] += partial[i][lane_index()];
  }
  return sums;
}

// Calls visit(address, exists, tile, half, slot) for this lane's elements of V^T or O^T.
template <typename Visit>
__device__ void visit_values(const View<4>& view, TokenRange at, int head, int first_value,
                             int value_size, Visit visit) {
  const int value = first_value + value_in_warp(0);
  auto* row = view.at<std::uint16_t>(at.batch, at.begin + tile_column(0), head, value);
  const int rows = at.length - tile_column(0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool exists = i / 4 * kTile + slot_offset(i % 4) < rows;
    visit(row, exists && value < value_size, i / 4, 0, i % 4);
    visit(row + view.stride[3], exists && value + 1 < value_size, i / 4, 1, i % 4);
    row += (i % 2 == 0 ? 1 : 7) * view.stride[1];
  }
}

// Advances the state by one chunk, and replaces `values` by the output.
template <int kSlices, typename Chunk>
__device__ void recur(Tile (&state)[kSlices], Chunk& chunk, Tile (&values)[2], const Record& record,
                      bool records) {
  Tile read[4]{};  // (K+ S)^T, then (Q+ S)^T
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    const auto rounded = pack<bf16>(state[i]);
    if (records) record.store_state(i, rounded);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      mma(read[j], rounded,
          load_tile<bf16>(chunk.keys_queries[i / 4].lane_address(j * kTile, i % 4 * kTile)));
    }
  }
  const PackedTile<bf16> residuals[2] = {residual(chunk, 0, values[0], read[0]),
                                         residual(chunk, 1, values[1], read[1])};
  PackedTile<bf16> u[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    Tile solved{};
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      mma(solved, residuals[j],
          load_tile_transposed<bf16>(chunk.x_transposed().lane_address(j * kTile, i * kTile)));
    }
    u[i] = pack<bf16>(solved);
    if (records) record.store_solved(i, u[i]);
    values[i] = read[2 + i] * Columns::load(&chunk.output_weight[i * kTile]);
#pragma unroll
    for (int j = 0; j <= i; ++j)
      mma(values[i], u[j], load_tile<bf16>(chunk.p().lane_address(i * kTile, j * kTile)));
  }
  decay_state(state, chunk);
#pragma unroll
  for (int i = 0; i < 2 * kSlices; ++i) {
    mma(state[i / 2], u[i % 2],
        load_tile_transposed<bf16>(chunk.k_hat().lane_address(i % 2 * kTile, i / 2 * kTile)));
  }
}

template <typename T, int kKeySize>
__device__ void run_item(Shared<kKeySize>& shared, const KdaProblem& problem,
                         const Schedule& schedule, Pass pass, const Item& item, int first_value) {
  const int warp = warp_index();
  const int value_size = item.run.source == kIdentityState ? 0 : problem.value_size;
  // The last warps take the gates, because the first have the most to do.
  const int gate_warp = kWarps - 1 - warp;
  const GateLane lane(problem, item.head, gate_warp);
  Tile state[kKeySize / kTile];
  load_state(state, problem, schedule, item, first_value);

  TokenRange at = first_chunk(item.run.tokens, pass);
  do {
    const RowPieces<kKeySize> k(problem.k, at, item.key_head, problem.key_size);
    const RowPieces<kKeySize> q(problem.q, at, item.key_head, problem.key_size);
    const std::uint32_t beta = load_beta(problem, at, item.head);
    if (gate_warp < kKeySize / kGateChannelsPerWarp) {
      load_decays(shared.chunk, problem, lane, at, item.head, gate_warp);
    }
    k.store(shared.chunk, 0);
    q.store(shared.chunk, kChunk);
    __syncthreads();
    if (warp < kPrepareWarps) {
      prepare_share<T>(shared, problem, item, at, warp);
    } else if (TokenRange next = at; advance(next, item.run.tokens.begin, pass)) {
      prefetch(problem, item, next, warp - kPrepareWarps);
    }
    __syncthreads();
    if (warp == 0) finish_chunk<true>(shared.chunk, problem, add_shares(shared), beta);

    std::uint32_t raw[2][2][4];
    visit_values(problem.v, at, item.head, first_value, value_size,
                 [&](const std::uint16_t* x, bool exists, int tile, int half, int slot) {
                   raw[tile][half][slot] = exists ? *x : 0;
                 });
    __syncthreads();
    Tile values[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] = Tile::from([&](int half, int slot) { return unpack<T>(raw[i][half][slot]).x; });
    }
    const Record record(problem, schedule, chunk_slot(problem, item.run.sequence, at.begin),
                        item.head, first_value / kTile);
    const bool has_values = first_value < problem.value_size;
    if (pass != Pass::reverse) {
      recur(state, shared.chunk, values, record, pass == Pass::replay && has_values);
    } else if (has_values) {
      reverse(state, shared.chunk, values, record);
    }
    if (pass == Pass::output) {
      visit_values(problem.out, at, item.head, first_value, value_size,
                   [&](std::uint16_t* x, bool exists, int tile, int half, int slot) {
                     store_if(exists, x,
                              static_cast<std::uint16_t>(pack<T>(values[tile](half, slot), 0)));
                   });
    }
    __syncthreads();
    if (pass == Pass::output && problem.checkpoints.count > 0)
      store_checkpoint(state, problem, item, at, first_value);
  } while (advance(at, item.run.tokens.begin, pass));
  store_state(state, problem, schedule, item, first_value);
}

template <typename T, int kKeySize>
__global__ void __launch_bounds__(kThreads, 1)
    kda_portable_kernel(const __grid_constant__ KdaProblem problem,
                        const __grid_constant__ Schedule schedule, Pass pass) {
  auto& shared = shared_storage<Shared<kKeySize>>();
  const ItemQueue queue(problem, schedule, pass);
  Item item;
  for (unsigned index = blockIdx.x; queue.find(index, item); index = shared.claim) {
    for (int first = 0; first < problem.value_size; first += kBlockValues) {
      run_item<T>(shared, problem, schedule, pass, item, first + warp_index() * kTile);
    }
    if (warp_index() == 0) {
      const unsigned next = queue.claim_after(index);
      if (lane_index() == 0) shared.claim = next;
    }
    __syncthreads();
  }
}

template <int kKeySize>
void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  static_assert(sizeof(Shared<kKeySize>) <= kPortableSharedBytes);
  dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    launch(kda_portable_kernel<T, kKeySize>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared<kKeySize>)},
           context, problem, schedule, pass);
  });
}

PassLauncher launcher_for(const KdaProblem& problem) {
  switch (padded_key_size(problem)) {
    case 64: return launch_pass<64>;
    case 128: return launch_pass<128>;
    default: return launch_pass<256>;
  }
}

void launch_walks(const BackwardWorkspace& workspace, const Context& context) {
  const auto& [forwards, backwards, gate_sums] = workspace;
  const int blocks = std::min(forwards.problem.sequences * forwards.problem.heads,
                              device_info(context.device).multiprocessors);
  const PassLauncher launcher = launcher_for(forwards.problem);
  launcher(forwards.problem, forwards.schedule, Pass::replay, blocks, context);
  launcher(backwards.problem, backwards.schedule, Pass::reverse, blocks, context);
}

}  // namespace

void kda_sm80(const KdaProblem& problem, const Context& context) {
  const CostModel cost{.blocks = device_info(context.device).multiprocessors,
                       .summary_chunk = 1,
                       .paired_chunk = 1,
                       .run_start = 1.5F,
                       .chain_link = 0.4F};
  run_passes(problem, cost, launcher_for(problem), context);
}

void kda_backward_sm80(const KdaBackwardProblem& problem, const Context& context) {
  run_backward(problem, launch_walks, launch_chunk_gradients, context);
}

}  // namespace merganser::delta
