// The sm80 kernel: the sm90 kernel's arithmetic on mma.sync, one chunk at a time, with any strides.
// Keys are padded to 64, 128 or 256 channels, and a block takes up to 128 values.
#include "core/gpu.h"
#include "delta/kda/fast_gates.cuh"
#include "delta/kda/gates.cuh"
#include "delta/kda/sm80/state_update.cuh"
#include "device/global_memory.cuh"
#include "device/launch.cuh"

namespace merganser::delta::kda {
namespace {

using namespace sm80;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlockValues = kWarps * kFragmentSize;
constexpr int kPrepareWarps = 4;
constexpr int kAccPerLane = sizeof(IntraChunkAcc) / sizeof(float);
static_assert(kBlockValues == kSummarySize, "a block fills a whole summary");

template <int kKeySize>
struct Shared {
  Chunk<kKeySize, 1024> chunk;
  float partial_acc[kPrepareWarps][kAccPerLane][kWarpSize];
  unsigned claim;
};

// A thread's slice of a chunk of k or q, in 16-byte vectors. A warp stalls where it first uses a
// load, so all of a chunk's loads start before anything is stored.
template <int kKeySize>
class RowVectors {
 public:
  // Rows and channels past the ends become zeros.
  __device__ RowVectors(const View<4>& view, TokenRange at, int head, int key_size) {
    const auto* source = view.at<std::uint16_t>(at.batch, at.begin + row(0), head, channel());
    const int channels = key_size - channel();
    const bool whole = channels >= 8 && view.rows_aligned(sizeof(uint4));
#pragma unroll
    for (int i = 0; i < kVectors; ++i, source += kRowsAtOnce * view.stride[1]) {
      if (whole && row(i) < at.length) vectors_[i] = *reinterpret_cast<const uint4*>(source);
    }
    if (whole || channels <= 0) return;
    source -= kChunk * view.stride[1];
#pragma unroll
    for (int i = 0; i < kVectors; ++i, source += kRowsAtOnce * view.stride[1]) {
      const auto element = [&](int j) -> std::uint32_t {
        return j < channels && row(i) < at.length ? source[j * view.stride[3]] : 0;
      };
      const auto pair = [&](int j) { return element(j) | element(j + 1) << 16; };
      vectors_[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  template <typename Chunk>
  __device__ void store(Chunk& chunk, int first_row) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      auto& rows = chunk.keys_queries[channel() / 64];
      *reinterpret_cast<uint4*>(rows.at(first_row + row(i), channel() % 64)) = vectors_[i];
    }
  }

 private:
  static constexpr int kRowsAtOnce = kThreads * 8 / kKeySize;
  static constexpr int kVectors = kChunk / kRowsAtOnce;

  __device__ static int row(int vector) {
    return static_cast<int>(threadIdx.x * 8 / kKeySize) + vector * kRowsAtOnce;
  }
  __device__ static int channel() { return static_cast<int>(threadIdx.x * 8 % kKeySize); }

  uint4 vectors_[kVectors]{};
};

template <typename Chunk>
__device__ void load_decays(Chunk& chunk, const KdaProblem& problem, const GateLane& lane,
                            TokenRange at, int head, int warp) {
  // Channels past the end repeat the last one; they meet zero keys.
  const int first = min(GateLane::channel(warp), problem.key_size - 1);
  const std::int64_t to_second = first + 1 < problem.key_size ? problem.g.stride[3] : 0;
  const int rows = at.length - GateLane::tile() * kFragmentSize;
  float2 gates[kFragmentSize];
  dispatch_float(problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
    const G* row =
        problem.g.at<G>(at.batch, at.begin + GateLane::tile() * kFragmentSize, head, first);
    const G neutral = neutral_gate(problem.gate);
#pragma unroll
    for (int t = 0; t < kFragmentSize; ++t, row += problem.g.stride[1]) {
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
__device__ void prefetch(const KdaProblem& problem, const WorkTile& work, TokenRange at,
                         int input) {
  const View<4>& view =
      input < 2 ? (input == 0 ? problem.q : problem.k) : (input == 2 ? problem.g : problem.v);
  if (lane_index() >= at.length || view.stride[3] != 1) return;
  const std::int64_t offset =
      view.offset(at.batch, at.begin + lane_index(), input < 2 ? work.key_head : work.head);
  const char* row = static_cast<const char*>(view.data) + offset * size_of(view.dtype);
  const int bytes = (input == 3 ? problem.value_size : problem.key_size) * size_of(view.dtype);
  for (int i = 0; i < bytes; i += 128) prefetch_to_l2(row + i);
}

// Split-K: each of four warps takes a quarter of the channels.
template <typename T, int kKeySize>
__device__ void prepare_partial(Shared<kKeySize>& shared, const KdaProblem& problem,
                                const WorkTile& work, TokenRange at, int warp) {
  constexpr int kSlicesPerWarp = kKeySize / kFragmentSize / kPrepareWarps;
  const auto acc =
      Preparation<kSlicesPerWarp, decltype(shared.chunk)>(shared.chunk, warp * kSlicesPerWarp)
          .template run<T, true>(problem, work, at);
#pragma unroll
  for (int i = 0; i < kAccPerLane; ++i) {
    shared.partial_acc[warp][i][lane_index()] = reinterpret_cast<const float*>(&acc)[i];
  }
}

template <int kKeySize>
__device__ IntraChunkAcc reduce_partials(const Shared<kKeySize>& shared) {
  IntraChunkAcc acc;
#pragma unroll 1
  for (const auto& partial : shared.partial_acc) {
#pragma unroll
    for (int i = 0; i < kAccPerLane; ++i)
      reinterpret_cast<float*>(&acc)[i] += partial[i][lane_index()];
  }
  return acc;
}

// Calls visit(address, exists, tile, half, slot) for this lane's elements of V^T or O^T.
template <typename Visit>
__device__ void visit_values(const View<4>& view, TokenRange at, int head, int first_value,
                             int value_size, Visit visit) {
  const int value = first_value + value_in_warp(0);
  auto* row = view.at<std::uint16_t>(at.batch, at.begin + fragment_column(0), head, value);
  const int rows = at.length - fragment_column(0);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool exists = i / 4 * kFragmentSize + slot_offset(i % 4) < rows;
    visit(row, exists && value < value_size, i / 4, 0, i % 4);
    visit(row + view.stride[3], exists && value + 1 < value_size, i / 4, 1, i % 4);
    row += (i % 2 == 0 ? 1 : 7) * view.stride[1];
  }
}

template <typename T, int kKeySize>
__device__ void run_work_tile(Shared<kKeySize>& shared, const KdaProblem& problem,
                              const Schedule& schedule, Pass pass, const WorkTile& work,
                              int first_value) {
  const int warp = warp_index();
  const int value_size = work.segment.source == kIdentityState ? 0 : problem.value_size;
  // The last warps take the gates, because the first have the most to do.
  const int gate_warp = kWarps - 1 - warp;
  const GateLane lane(problem, work.head, gate_warp);
  AccFragment state[kKeySize / kFragmentSize];
  load_state(state, problem, schedule, work, first_value);

  TokenRange at = first_chunk(work.segment.tokens, pass);
  do {
    const RowVectors<kKeySize> k(problem.k, at, work.key_head, problem.key_size);
    const RowVectors<kKeySize> q(problem.q, at, work.key_head, problem.key_size);
    const std::uint32_t beta = load_beta(problem, at, work.head);
    if (gate_warp < kKeySize / kGateChannelsPerWarp) {
      load_decays(shared.chunk, problem, lane, at, work.head, gate_warp);
    }
    k.store(shared.chunk, 0);
    q.store(shared.chunk, kChunk);
    __syncthreads();
    if (warp < kPrepareWarps) {
      prepare_partial<T>(shared, problem, work, at, warp);
    } else if (TokenRange next = at; advance(next, work.segment.tokens.begin, pass)) {
      prefetch(problem, work, next, warp - kPrepareWarps);
    }
    __syncthreads();
    if (warp == 0) finish_chunk<true>(shared.chunk, problem, reduce_partials(shared), beta);

    std::uint32_t raw[2][2][4];
    visit_values(problem.v, at, work.head, first_value, value_size,
                 [&](const std::uint16_t* x, bool exists, int tile, int half, int slot) {
                   raw[tile][half][slot] = exists ? *x : 0;
                 });
    __syncthreads();
    AccFragment values[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] =
          AccFragment::from([&](int half, int slot) { return unpack<T>(raw[i][half][slot]).x; });
    }
    const ChunkState chunk_state(problem, schedule,
                                 chunk_index(problem, work.segment.sequence, at.begin), work.head,
                                 first_value / kFragmentSize);
    const bool has_values = first_value < problem.value_size;
    if (pass != Pass::reverse_scan) {
      advance_state(state, shared.chunk, values, chunk_state,
                    pass == Pass::forward_scan && has_values);
    } else if (has_values) {
      advance_state_gradient(state, shared.chunk, values, chunk_state);
    }
    if (pass == Pass::output) {
      visit_values(problem.out, at, work.head, first_value, value_size,
                   [&](std::uint16_t* x, bool exists, int tile, int half, int slot) {
                     store_if(exists, x,
                              static_cast<std::uint16_t>(pack<T>(values[tile](half, slot), 0)));
                   });
    }
    __syncthreads();
    if (pass == Pass::output && problem.checkpoints.count > 0)
      store_checkpoint(state, problem, work, at, first_value);
  } while (advance(at, work.segment.tokens.begin, pass));
  store_state(state, problem, schedule, work, first_value);
}

template <typename T, int kKeySize>
__global__ void __launch_bounds__(kThreads, 1)
    kda_sm80_kernel(const __grid_constant__ KdaProblem problem,
                    const __grid_constant__ Schedule schedule, Pass pass) {
  auto& shared = shared_storage<Shared<kKeySize>>();
  const TileScheduler scheduler(problem, schedule, pass);
  WorkTile work;
  for (unsigned index = blockIdx.x; scheduler.find(index, work); index = shared.claim) {
    for (int first = 0; first < problem.value_size; first += kBlockValues) {
      run_work_tile<T>(shared, problem, schedule, pass, work, first + warp_index() * kFragmentSize);
    }
    if (warp_index() == 0) {
      const unsigned next = scheduler.claim_after(index);
      if (lane_index() == 0) shared.claim = next;
    }
    __syncthreads();
  }
}

template <int kKeySize>
void launch_padded(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                   const Context& context) {
  static_assert(sizeof(Shared<kKeySize>) <= kPortableSharedBytes);
  dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    launch(kda_sm80_kernel<T, kKeySize>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared<kKeySize>)},
           context, problem, schedule, pass);
  });
}

}  // namespace

void launch_pass_sm80(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                      const Context& context) {
  switch (padded_key_size(problem)) {
    case 64: return launch_padded<64>(problem, schedule, pass, blocks, context);
    case 128: return launch_padded<128>(problem, schedule, pass, blocks, context);
    default: return launch_padded<256>(problem, schedule, pass, blocks, context);
  }
}

void run_sm80(const KdaProblem& problem, const Context& context) {
  const CostModel cost{.blocks = device_info(context.device).multiprocessors,
                       .summary_chunk = 1,
                       .paired_chunk = 1,
                       .segment_start = 1.5F,
                       .chain_link = 0.4F};
  run_passes(problem, cost, launch_pass_sm80, context);
}

}  // namespace merganser::delta::kda
