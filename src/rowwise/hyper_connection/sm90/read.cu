#include <algorithm>
#include <bit>
#include <cstdint>

#include "device/cluster_limit.h"
#include "device/launch.cuh"
#include "device/sm80/mma.cuh"
#include "device/sm90/cluster.cuh"
#include "device/sm90/tma.cuh"
#include "rowwise/common/streams.h"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/hyper_connection/gates.cuh"

// The read in one pass. No column of x is known before all of a token's columns have met the
// weight, which is several times a multiprocessor's shared memory. So the warps of a cluster divide
// the columns, keep their part of the weight for the whole call, and hold a tile of tokens in
// registers while they exchange their sums. The next tile is on its way meanwhile.
namespace merganser::rowwise::hyper {
namespace {

using device::AccFragment;
using device::bf16;
using device::OperandFragment;
using Io = VectorIo<bf16, true>;
using Vector = Io::Vector;

constexpr int kTokens = device::kFragmentSize;  // of a tile
constexpr int kQuadColumns = 4 * kVectorWidth;  // that the four lanes of a token load at once
constexpr int kVectors = 2;                     // that a lane has of each stream of a token
constexpr int kWarpColumns = kVectors * kQuadColumns;
constexpr int kLogitTiles = kLogits / 8;
constexpr int kUsualWarps = 4;  // then two blocks fit a multiprocessor
constexpr int kMaxWarps = 8;
// What x depends on, and so all blocks need: the products for pre, and the squares.
constexpr int kSharedSums = kStreams + 1;
constexpr int kQuads = kTokens / 4;

struct WarpStorage {
  // As the sum of two bfloat16 numbers, and in the order that each lane reads its own.
  uint4 weight[kStreams][kVectors][kLogitTiles][2][kWarpSize];
  float sums[kSums][kTokens];
};

// The warps' storage follows it.
struct alignas(16) BlockStorage {
  float received[2][kMaxClusterSlices][kSharedSums][kTokens];
  device::Mbarrier<> full[2];
};

// A product may take its summed index in any order. So a lane's vectors, as they lie in memory, are
// its part of the left operand, and the weight is read to match.
class Tile {
 public:
  __device__ static int column(int vector) {
    const unsigned warp = blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    return warp * kWarpColumns + vector * kQuadColumns + threadIdx.x % 4 * kVectorWidth;
  }

  __device__ Tile(const ReadInputs& p, int first_token) {
    for_each_vector(p, first_token, [&](int half, int v, int token, int columns) {
#pragma unroll
      for (int j = 0; j < kStreams; ++j)
        vectors_[half][v][j] = Io::load(p.streams, column(v), columns, token, j);
    });
  }

  __device__ void store_sums(WarpStorage& storage) const {
    // The weight's high parts make the first 8 columns of each, and its low parts the others.
    AccFragment products[kLogitTiles]{};
    AccFragment squares{};
#pragma unroll
    for (int i = 0; i < kStreams * kVectors; ++i) {
      const int j = i / kVectors;
      const int v = i % kVectors;
      OperandFragment<bf16> tokens[2];
      pair_up(tokens, vectors_[0][v][j].quads[0], vectors_[1][v][j].quads[0]);
#pragma unroll
      for (int tile = 0; tile < kLogitTiles; ++tile) {
        const auto& parts = storage.weight[j][v][tile];
        OperandFragment<bf16> weight[2];
        pair_up(weight, parts[0][device::lane_index()], parts[1][device::lane_index()]);
        device::mma(products[tile], tokens[0], weight[0]);
        device::mma(products[tile], tokens[1], weight[1]);
      }
      device::mma(squares, tokens[0], tokens[0]);
      device::mma(squares, tokens[1], tokens[1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = device::fragment_row(half);
#pragma unroll
      for (int i = 0; i < 2 * kLogitTiles; ++i) {
        const AccFragment& own = products[i / 2];
        storage.sums[i / 2 * 8 + device::fragment_column(i % 2)][token] =
            own(half, i % 2) + own(half, i % 2 + 2);
      }
      const float of_token = device::diagonal(squares, half);
      if (threadIdx.x % 4 == 0) storage.sums[kLogits][token] = of_token;
    }
  }

  __device__ void store_x(const ReadProblem& p, int first_token,
                          const float (&pre)[2][kStreams]) const {
    for_each_vector(p, first_token, [&](int half, int v, int token, int columns) {
      Io::store(combined(vectors_[half][v], pre[half]), p.x, column(v), columns, token);
    });
  }

 private:
  __device__ static void for_each_vector(const ReadInputs& p, int first_token, auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int token = first_token + device::fragment_row(i / kVectors);
      visit(i / kVectors, i % kVectors, token, token < p.tokens ? p.columns : 0);
    }
  }

  // From a lane's vectors of its upper row and its lower one, the operands of two steps.
  __device__ static void pair_up(OperandFragment<bf16> (&steps)[2], uint4 upper, uint4 lower) {
    steps[0] = {{upper.x, lower.x, upper.y, lower.y}};
    steps[1] = {{upper.z, lower.z, upper.w, lower.w}};
  }

  Vector vectors_[2][kVectors][kStreams];
};

__device__ void load_weight(WarpStorage& storage, const ReadInputs& p) {
#pragma unroll 2
  for (int j = 0; j < kStreams; ++j) {
    Io::Floats exact[kVectors * kLogitTiles];
#pragma unroll
    for (int i = 0; i < kVectors * kLogitTiles; ++i) {
      exact[i] = Io::load_floats(p.weight, Tile::column(i % kVectors), p.columns,
                                 i / kVectors * 8 + device::fragment_row(0), j);
    }
#pragma unroll
    for (int i = 0; i < kVectors * kLogitTiles; ++i) {
      const Vector high = Vector::from([&](int e) { return exact[i][e]; });
      const Vector low = Vector::from([&](int e) { return exact[i][e] - high[e]; });
      auto& parts = storage.weight[j][i % kVectors][i / kVectors];
      parts[0][device::lane_index()] = high.quads[0];
      parts[1][device::lane_index()] = low.quads[0];
    }
  }
}

// By the cluster, in whole rows. Memory then stays busy while no load is in flight.
__device__ void prefetch_tile(const ReadInputs& p, int first_token) {
  const unsigned row = blockIdx.x + threadIdx.x * gridDim.x;
  const int token = first_token + static_cast<int>(row / kStreams);
  if (row < kTokens * kStreams && token < p.tokens)
    device::tma::prefetch_bytes(p.streams.at<bf16>(token, row % kStreams),
                                p.columns * int{sizeof(bf16)});
}

// One sum of four tokens, over the block's warps.
__device__ float4 block_sum(const WarpStorage* warps, int sum, int quad) {
  float4 total{};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    float4 own{};
    if (warp < blockDim.x / kWarpSize)
      own = reinterpret_cast<const float4*>(warps[warp].sums[sum])[quad];
    total = {total.x + own.x, total.y + own.y, total.z + own.z, total.w + own.w};
  }
  return total;
}

// As cluster::send, for four floats.
__device__ void send(float4 value, const float* local, std::uint32_t barrier, int rank) {
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %4, %6; "
      "mapa.shared::cluster.u32 done, %5, %6;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%0, %1, %2, %3}, "
      "[done]; }" ::"f"(value.x),
      "f"(value.y), "f"(value.z), "f"(value.w), "r"(device::shared_address(local)), "r"(barrier),
      "r"(rank)
      : "memory");
}

// The grid's rows are its clusters. Each takes every n-th tile.
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    hyper_read_sm90_kernel(const __grid_constant__ ReadProblem p, const PartialSums partials) {
  auto& shared = device::shared_storage<BlockStorage>();
  auto* warps = reinterpret_cast<WarpStorage*>(&shared + 1);
  WarpStorage& own = warps[threadIdx.x / kWarpSize];
  const auto rank = static_cast<int>(blockIdx.x);
  const int blocks = partials.slices;
  const int step = static_cast<int>(gridDim.y) * kTokens;
  const int quad_lane = threadIdx.x % 4;
  const float per_column = 1 / static_cast<float>(kStreams * p.columns);

  if (threadIdx.x < 2) shared.full[threadIdx.x].init(blockDim.x / kWarpSize);
  // The blocks that a smaller cluster lacks count as zeros.
  for (auto& received : shared.received) {
    for (int i = blocks * kSharedSums * kTokens + threadIdx.x; i < sizeof(received) / sizeof(float);
         i += blockDim.x)
      (&received[0][0][0])[i] = 0;
  }
  __syncwarp();
  device::cluster::arrive();
  int first_token = static_cast<int>(blockIdx.y) * kTokens;
  Tile tile(p, first_token);
  const Affine affine(p, quad_lane);
  load_weight(own, p);
  __syncwarp();
  device::cluster::wait();

#pragma unroll 1
  for (unsigned round = 0; first_token < p.tokens; first_token += step, ++round) {
    const Tile next(p, first_token + step);
    prefetch_tile(p, first_token + 2 * step);
    tile.store_sums(own);
    __syncthreads();

    // Another block can be a round ahead, but not two, for it needs what this one sends.
    auto& received = shared.received[round % 2];
    auto& full = shared.full[round % 2];
    constexpr unsigned kSenders = kSharedSums * kQuads;  // of one message
    if (const unsigned groups = blockDim.x / kSenders; threadIdx.x < groups * kSenders) {
      const unsigned sum = threadIdx.x / kQuads % kSharedSums;
      const unsigned quad = threadIdx.x % kQuads;
      const float4 total = block_sum(warps, sum < kStreams ? sum : kLogits, quad);
#pragma unroll 1
      for (unsigned to = threadIdx.x / kSenders; to < blocks; to += groups)
        send(total, &received[rank][sum][quad * 4], device::shared_address(&full), to);
    }
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < kSums * kQuads; i += blockDim.x) {
      const float4 total = block_sum(warps, i % kSums, i / kSums);
      const float of_tokens[] = {total.x, total.y, total.z, total.w};
      const int token = first_token + static_cast<int>(i / kSums) * 4;
      float* to = partials.of(token, rank) + i % kSums;
#pragma unroll
      for (int t = 0; t < 4; ++t)
        device::store_if(token + t < p.tokens, to + t * blocks * kSums,
                         __float_as_uint(of_tokens[t]));
    }
    // Every thread arrives, so after the wait the warps' sums are free again too.
    if (threadIdx.x == 0) full.expect_tx(blocks * sizeof(received[0]));
    full.arrive();
    full.wait(device::Phase{round / 2 % 2});

    // A token's four lanes find a coefficient each.
    float pre[2][kStreams];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = device::fragment_row(half);
      float product = 0;
      float squares = 0;
#pragma unroll
      for (int from = 0; from < kMaxClusterSlices; ++from) {
        product += received[from][quad_lane][token];
        if (from % 4 == 0) squares += received[from + quad_lane][kStreams][token];
      }
      const float factor = inverse_root(device::quad_sum(squares) * per_column, p.norm_eps);
      const float gate = device::sigmoid(affine(product * factor)) + p.eps;
#pragma unroll
      for (int j = 0; j < kStreams; ++j) pre[half][j] = __shfl_sync(device::kAllLanes, gate, j, 4);
    }
    tile.store_x(p, first_token, pre);
    tile = next;
  }
}

}  // namespace

void read_in_clusters(const ReadProblem& p, const Context& context) {
  // Fewer stay in L2 between two passes, which spread the weight over more of the card.
  constexpr int kLeastTokens = 64;
  if (p.tokens < kLeastTokens || p.streams.dtype != DType::bfloat16 ||
      !are_regular(p.columns, p.streams, p.weight, p.x))
    return read_on_gpu(p, context);

  const int all_warps = ceil_div(p.columns, kWarpColumns);
  int blocks = std::clamp<int>(std::bit_ceil<unsigned>(ceil_div(all_warps, kUsualWarps)),
                               device::kSureClusterBlocks, kMaxClusterSlices);
  if (blocks > device::kSureClusterBlocks)
    blocks = std::min(blocks, device::max_cluster_blocks(context));
  const int warps = ceil_div(all_warps, blocks);
  if (warps > kMaxWarps || blocks < device::kSureClusterBlocks) return read_on_gpu(p, context);

  device::LaunchShape shape{.blocks = dim3(blocks),
                            .threads = dim3(warps * kWarpSize),
                            .shared_bytes = sizeof(BlockStorage) + warps * sizeof(WarpStorage),
                            .cluster_blocks = blocks};
  shape.blocks.y = std::min(device::resident_clusters(hyper_read_sm90_kernel, shape, context),
                            ceil_div(p.tokens, kTokens));
  const PartialSums partials{static_cast<float*>(context.workspace), blocks};
  device::launch(hyper_read_sm90_kernel, shape, context, p, partials);
  finish_read(p, partials, false, context);
}

}  // namespace merganser::rowwise::hyper
