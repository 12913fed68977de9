// Turns the pieces' summaries into their true states: S(c) = M(c) S(c - 1) + N(c), in float32.
// Value rows are independent, so a block takes 16 of them, and a warp 16 keys of the result.
#include "delta/kda/schedule.h"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace merganser::delta {
namespace {

using namespace device;  // NOLINT(google-build-using-namespace)


// `rows` points at the tile's corner in a row-major matrix.
__device__ Tile load_rows(const float* rows, int stride) {
  Tile tile;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2;
    const int slot = i & 2;
    const auto pair = *reinterpret_cast<const float2*>(rows + tile_row(half) * stride + tile_column(slot));
    tile(half, slot) = pair.x;
    tile(half, slot + 1) = pair.y;
  }
  return tile;
}

__device__ void store_rows(const Tile& tile, float* rows, int stride) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2;
    const int slot = i & 2;
    *reinterpret_cast<float2*>(rows + tile_row(half) * stride + tile_column(slot)) = {
        tile(half, slot), tile(half, slot + 1)};
  }
}

// Runs write only the first kTiles x 16 keys of a slot.
template <int kTiles>
__global__ void __launch_bounds__(kTiles * kWarpSize) kda_chain_kernel(const Schedule schedule, int heads) {
  constexpr int kStride = kSlotSize + 8;  // spreads rows over the banks
  __shared__ float previous[2][kTile * kStride];

  if (static_cast<int>(blockIdx.z) >= schedule.plan->chain_count) return;
  const Chain chain = schedule.plan->chains[blockIdx.z];
  const int key = warp_index() * kTile;
  const auto slot = [&](int index) {
    return schedule.slots + ((2 * chain.first_cut + index) * heads + blockIdx.y) * kSlotSize * kSlotSize;
  };
  const auto own_part = [&](int cut) { return slot(2 * cut) + blockIdx.x * kTile * kSlotSize + key; };
  // A slot holds M transposed, like any state.
  const auto load_map = [&](int cut, int tile) {
    const float* corner = slot(2 * cut + 1) + tile * kTile * kSlotSize + key;
    return Tile::from([&](int half, int s) { return corner[tile_column(s) * kSlotSize + tile_row(half)]; });
  };

  // Each link loads the next one's operands while it multiplies.
  const int last = chain.cuts - 1;
  if (last == 0) return;
  Tile state = load_rows(own_part(0), kSlotSize);
  Tile offset = load_rows(own_part(1), kSlotSize);
  Tile map[kTiles];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) map[i] = load_map(1, i);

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
      map[i] = load_map(next, i);
    }
    store_rows(state, own_part(cut), kSlotSize);
  }
}

}  // namespace

void launch_chain(const KdaProblem& problem, const Schedule& schedule, const Context& context) {
  const int max_chains = std::min(problem.sequences, cut_capacity(problem));
  const int tiles = padded_key_size(problem) / kTile;
  launch(tiles == 4 ? kda_chain_kernel<4> : kda_chain_kernel<8>,
         {.blocks = dim3(kSlotSize / kTile, problem.heads, max_chains), .threads = tiles * kWarpSize},
         context, schedule, problem.heads);
}

}  // namespace merganser::delta
