// Turns the pieces' summaries into their true states: S(c) = M(c) S(c - 1) + N(c), in float32.
// Value rows are independent, so a block takes 16 of them, and a warp 16 keys of the result.
#include "delta/kda/schedule.h"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace merganser::delta {
namespace {

using namespace device;

// A sum does not care in which order its terms come, nor a product how its columns are numbered.
// So a lane's four columns stand for four neighbours in memory, in the order that load_map needs.
__device__ Tile load_rows(const float* corner, int stride) {
  Tile tile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 row =
        reinterpret_cast<const float4*>(corner + tile_row(half) * stride)[lane_index() % 4];
    tile(half, 0) = row.x;
    tile(half, 2) = row.y;
    tile(half, 1) = row.z;
    tile(half, 3) = row.w;
  }
  return tile;
}

__device__ void store_rows(const Tile& tile, float* corner, int stride) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    reinterpret_cast<float4*>(corner + tile_row(half) * stride)[lane_index() % 4] = {
        tile(half, 0), tile(half, 2), tile(half, 1), tile(half, 3)};
  }
}

// A tile of M, from a slot that holds M transposed. A lane's two rows are neighbours there.
__device__ Tile load_map(const float* corner) {
  Tile tile;
#pragma unroll
  for (int slot = 0; slot < 4; ++slot) {
    const int row = lane_index() % 4 * 4 + slot % 2 * 2 + slot / 2;
    const float2 pair = reinterpret_cast<const float2*>(corner + row * kSlotSize)[tile_row(0)];
    tile(0, slot) = pair.x;
    tile(1, slot) = pair.y;
  }
  return tile;
}

// Runs write only the first kTiles x 16 keys of a slot.
template <int kTiles>
__global__ void __launch_bounds__(kTiles* kWarpSize)
    kda_chain_kernel(const Schedule schedule, int heads) {
  constexpr int kStride = kSlotSize + 16;  // spreads rows over the banks
  __shared__ float previous[2][kTile * kStride];

  if (static_cast<int>(blockIdx.z) >= schedule.plan->chain_count) return;
  const Chain chain = schedule.plan->chains[blockIdx.z];
  const int key = warp_index() * kTile;
  const auto slot = [&](int index) {
    return schedule.slots +
           ((2 * chain.first_cut + index) * heads + blockIdx.y) * kSlotSize * kSlotSize;
  };
  const auto own_part = [&](int cut) {
    return slot(2 * cut) + blockIdx.x * kTile * kSlotSize + key;
  };
  const auto own_map = [&](int cut, int tile) {
    return slot(2 * cut + 1) + tile * kTile * kSlotSize + key;
  };

  // Each link loads the next one's operands while it multiplies.
  const int last = chain.cuts - 1;
  if (last == 0) return;
  Tile state = load_rows(own_part(0), kSlotSize);
  Tile offset = load_rows(own_part(1), kSlotSize);
  Tile map[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) map[i] = load_map(own_map(1, i));

  for (int cut = 1; cut <= last; ++cut) {
    float* rows = previous[cut % 2];
    store_rows(state, rows + key, kStride);
    __syncthreads();
    state = offset;
    const int next = min(cut + 1, last);
    offset = load_rows(own_part(next), kSlotSize);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      mma_fp32(state, load_rows(rows + i * kTile, kStride), map[i]);
      map[i] = load_map(own_map(next, i));
    }
    store_rows(state, own_part(cut), kSlotSize);
  }
}

}  // namespace

void launch_chain(const KdaProblem& problem, const Schedule& schedule, const Context& context) {
  const int max_chains = std::min(problem.sequences, cut_capacity(problem));
  const int tiles = padded_key_size(problem) / kTile;
  launch(tiles == 4 ? kda_chain_kernel<4> : kda_chain_kernel<8>,
         {.blocks = dim3(kSlotSize / kTile, problem.heads, max_chains),
          .threads = dim3(tiles * kWarpSize)},
         context, schedule, problem.heads);
}

}  // namespace merganser::delta
