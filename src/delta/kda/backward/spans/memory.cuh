#pragma once

#include "core/tensor_map.h"
#include "delta/kda/backward/problem.h"
#include "delta/kda/hopper/chunks.cuh"
#include "delta/kda/record.cuh"
#include "device/bulk_copy.cuh"
#include "device/pipeline.cuh"
#include "device/tma.cuh"

// One span of one head in shared memory, and how it gets there.
namespace merganser::delta::spans {

using hopper::kBoxChannels;
using hopper::kBoxes;
using hopper::kHeadSize;
using hopper::kSlices;

inline constexpr int kWarps = kSlices;
inline constexpr int kSpanTiles = kSpan / kTile;

struct Parameters {
  CUtensorMap q, k, v, grad_out;
  KdaBackwardProblem problem;
  BackwardWorkspace workspace;
};

struct Task {
  TokenRange tokens;  // none once the work has run out
  int sequence;
  unsigned unit;  // slot x key heads + key head
  int head;
};

using Box = SwizzledMatrix<kSpan>;

// 16 values by kTiles of keys or tokens. They land as a Record has them.
template <int kTiles>
struct RecordedRows {
  uint4 tiles[kTiles][kWarpSize];

  // By one warp: rewrites a tile in place as part of `matrix`, with its values in order.
  __device__ PackedTile<bf16> rearrange(int tile, bool exists = true) {
    const int lane = lane_index();
    const uint4 bits = exists ? tiles[tile][lane] : uint4{};
    const PackedTile<bf16> found{{bits.x, bits.y, bits.z, bits.w}};
    __syncwarp();
    const int value = lane % 8 * 2 + lane / 8 % 2;  // see value_in_warp
    store_tile(found, shared_address(matrix(tile).at(value, lane / 16 * 8)));
    return found;
  }

  __device__ CoreMatrices<128, 256> matrix(int first_tile = 0) { return {tiles[first_tile]}; }
  __device__ wgmma::Operand<true> operand(int first_tile = 0) {
    return wgmma::rows(matrix(first_tile), 0);
  }
};

// The transposes of S, dS', U and Y, for 16 values.
struct ValueSlice {
  RecordedRows<kSlices> state, state_gradient;
  RecordedRows<kSpanTiles> u, y;
};

// Sums over all channels or values, for each token. Each warpgroup has half of one.
enum Sum : std::uint8_t {
  kQuerySquares,
  kKeySquares,
  kValueWeightGradient,
  kKeyWeightGradient,
  kAlongQuery,      // q . dq, before the norm
  kSinceStart,      // the gradient of G, but for the next
  kUntilEnd,        // the gradient of the last G minus this one, through the state
  kSums,
};

struct Shared {
  Box q[kBoxes], k[kBoxes], v[kBoxes], grad_out[kBoxes];
  // dO U^T and Y U^T below the diagonal, decayed. All but `grad_a` have their rows' weights.
  Box grad_p, grad_a, weighted_grad_a;
  ValueSlice slices[kSlices];

  float halvings[kSpan];  // -G to base 2, in slot_order
  float raw_beta[kSpan];
  float diagonal[kSpan];  // of grad_p
  float sums[kSums][kBoxes][kSpan];
  float state_products[kWarps];  // parts of the sum of S dS', element by element
  Handover<> keys_landed, values_landed;

  [[nodiscard]] __device__ float total(Sum sum, int token) const {
    return sums[sum][0][token] + sums[sum][1][token];
  }
};

namespace detail {

// By one lane of each warp. The first four take a box each.
__device__ inline void start_box_load(const CUtensorMap& first_map, Box* first,
                                      const CUtensorMap& second_map, Box* second, TokenRange tokens,
                                      int head, int warp, Handover<>& landed) {
  if (warp >= 2 * kBoxes) return;
  const int box = warp % kBoxes;
  tma::load((warp < kBoxes ? first : second) + box, warp < kBoxes ? first_map : second_map,
            {{tokens.batch, tokens.begin, head, box * kBoxChannels}},
            landed.expect_bytes(sizeof(Box)));
}

}  // namespace detail

// By every warp.
__device__ inline void start_key_loads(const Parameters& parameters, Shared& shared,
                                       const Task& task, int warp) {
  if (elect_one()) {
    detail::start_box_load(parameters.q, shared.q, parameters.k, shared.k, task.tokens,
                           parameters.problem.key_head(task.head), warp, shared.keys_landed);
  }
  shared.keys_landed.signal();
}

// By every warp, each for its own slice.
__device__ inline void start_value_loads(const Parameters& parameters, Shared& shared,
                                         const Task& task, int warp) {
  const KdaProblem& problem = parameters.problem;
  Handover<>& landed = shared.values_landed;
  if (elect_one()) {
    const std::int64_t slot = chunk_slot(problem, task.sequence, task.tokens.begin);
    const int chunks = chunks_in(task.tokens.length);
    const auto load = [&](const Walk& walk, auto& state, int chunk_of_state, auto& solved) {
      const auto record = [&](int chunk) {
        return Record(problem, walk.schedule, slot + chunk, task.head, warp);
      };
      tma::load_bytes(&state, record(chunk_of_state).state_tiles(), sizeof(state),
                      landed.expect_bytes(sizeof(state)));
      constexpr int kBytes = kTokenTiles * kTileBytes;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        tma::load_bytes(solved.tiles[chunk * kTokenTiles], record(chunk).solved_tiles(), kBytes,
                        landed.expect_bytes(kBytes));
      }
    };
    ValueSlice& slice = shared.slices[warp];
    load(parameters.workspace.forwards, slice.state, 0, slice.u);
    load(parameters.workspace.backwards, slice.state_gradient, chunks - 1, slice.y);
    detail::start_box_load(parameters.v, shared.v, parameters.grad_out, shared.grad_out,
                           task.tokens, task.head, warp, landed);
  }
  landed.signal();
}

// By one warp, once its slice has landed. Returns its part of Shared::state_products.
__device__ inline float rearrange(ValueSlice& slice, int tokens) {
  float product = 0;
#pragma unroll
  for (int i = 0; i < kSlices; ++i) {
    const Tile state = unpack(slice.state.rearrange(i));
    const Tile products = state * unpack(slice.state_gradient.rearrange(i));
#pragma unroll
    for (const float term : products.x) product += term;
  }
#pragma unroll
  for (int i = 0; i < kSpanTiles; ++i) {
    const bool exists = i < kTokenTiles || tokens > kChunk;
    slice.u.rearrange(i, exists);
    slice.y.rearrange(i, exists);
  }
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    product += __shfl_xor_sync(kAllLanes, product, distance);
  return product;
}

}  // namespace merganser::delta::spans
