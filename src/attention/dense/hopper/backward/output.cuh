#pragma once

#include "attention/dense/hopper/backward/plan.h"
#include "attention/softmax.cuh"
#include "device/global_rows.cuh"

// From a warp's sums to memory.
namespace merganser::attention::dense::hopper::backward {

inline constexpr int kFragmentTiles = kBlockColumns / device::kTile;

// Calls visit(a lane's piece of the fragment, the four sums that belong there).
template <typename Visit>
__device__ __forceinline__ void for_each_piece(Fragment& fragment, device::Tile* tiles,
                                               Visit&& visit) {
#pragma unroll
  for (int i = 0; i < Fragment::kPieces; ++i) {
    visit(*reinterpret_cast<float4*>(fragment.pieces[i][device::lane_index()]),
          &tiles[i / 2].x[i % 2 * 4]);
  }
}

__device__ __forceinline__ void store_fragment(device::Tile* tiles, Fragment& fragment) {
  for_each_piece(fragment, tiles,
                 [](float4& piece, const float* x) { piece = {x[0], x[1], x[2], x[3]}; });
}

struct Destination {
  int batch, head, row, column;
  Range own;
};

template <typename T, int kTiles>
__device__ __forceinline__ void store_rows(device::Tile (&tiles)[kTiles], const Output& output,
                                           const Destination& to) {
  scale_rows(tiles, {{output.factor, output.factor}});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = to.row + device::tile_row(half);
    device::store_row(tiles, half, output.view.at<T>(to.batch, row, to.head) + to.column,
                      to.own.contains(row) ? output.columns - to.column : 0);
  }
}

}  // namespace merganser::attention::dense::hopper::backward
