#pragma once

#include "attention/common/sm90/warpgroup.cuh"
#include "attention/common/softmax.cuh"
#include "attention/dense_backward/sm90/plan.h"
#include "device/fragment_store.cuh"

// From a warp's accumulator to memory.
namespace merganser::attention::dense_backward::sm90 {

inline constexpr int kTileFragments = kBlockColumns / kFragmentSize;

// Calls visit(a lane's vector in the tile, the four accumulators that belong there).
template <typename Visit>
__device__ __forceinline__ void for_each_vector(AccTile& tile, AccFragment* fragments,
                                                Visit&& visit) {
#pragma unroll
  for (int i = 0; i < AccTile::kVectors; ++i) {
    visit(*reinterpret_cast<float4*>(tile.vectors[i][device::lane_index()]),
          &fragments[i / 2].x[i % 2 * 4]);
  }
}

__device__ __forceinline__ void store_tile(AccFragment* fragments, AccTile& tile) {
  for_each_vector(tile, fragments,
                  [](float4& vector, const float* x) { vector = {x[0], x[1], x[2], x[3]}; });
}

struct Destination {
  int batch, head, row, column;
  Range own;
};

template <typename T, int kFragments>
__device__ __forceinline__ void store_rows(AccFragment (&fragments)[kFragments],
                                           const Output& output, const Destination& to) {
  scale_rows(fragments, {{output.factor, output.factor}});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = to.row + device::fragment_row(half);
    device::store_row(fragments, half, output.view.at<T>(to.batch, row, to.head) + to.column,
                      to.own.contains(row) ? output.columns - to.column : 0);
  }
}

}  // namespace merganser::attention::dense_backward::sm90
