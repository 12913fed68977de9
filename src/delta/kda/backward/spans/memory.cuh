#pragma once

#include "core/tensor_map.h"
#include "delta/kda/backward/problem.h"
#include "delta/kda/hopper/chunks.cuh"
#include "device/pipeline.cuh"

// One span of one head in shared memory.
namespace merganser::delta::spans {

using hopper::kBoxChannels;
using hopper::kBoxes;
using hopper::kHeadSize;
using hopper::kSlices;

inline constexpr int kSummingWarps = kSlices;
inline constexpr int kSpanTiles = kSpan / kTile;

struct Parameters {
  CUtensorMap q, k, v, grad_out;
  KdaBackwardProblem problem;
  BackwardWorkspace workspace;
};

struct Task {
  TokenRange tokens;  // none once the work has run out
  int head;
  int key_head;
  bool has_last_head;  // of those that share the key head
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
  kAlongQuery,  // q . dq, before the norm
  kSinceStart,  // the gradient of G, less what kUntilEnd stands for
  kUntilEnd,    // the gradient of G_last - G, through the state
  kSums,
};

struct Shared {
  Box q[kBoxes], k[kBoxes], v[kBoxes], grad_out[kBoxes];
  // Below the diagonal: dP, dA times the digits of w, and -diag(w) dA. See share.cuh.
  Box grad_p, grad_a, weighted_grad_a;
  ValueSlice slices[kSlices];

  float halvings_so_far[kSpan];  // -G to base 2, in slot_order
  float raw_beta[kSpan];
  float diagonal[kSpan];         // of grad_p
  float solved_products[kSpan];  // Y . U
  float sums[kSums][kBoxes][kSpan];
  float state_products[kSummingWarps];  // parts of the sum of S dS', element by element
  Task task;

  // In the order of a task. The keys stay for all that share them.
  Handover<> values_landed, keys_landed;
  Handover<Reader::async_units> values_spent, keys_spent;
  Handover<> sums_posted, sums_read;

  [[nodiscard]] __device__ float total(Sum sum, int token) const {
    return sums[sum][0][token] + sums[sum][1][token];
  }
};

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
