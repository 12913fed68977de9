#pragma once

#include "delta/kda/problem.h"
#include "device/convert.cuh"
#include "device/warp.cuh"

namespace merganser::delta::kda {

using namespace device;

// By the whole block, and a barrier for it.
__device__ inline bool boundaries_are_bad(const KdaProblem& problem) {
  return __syncthreads_or(problem.has_bad_boundary(static_cast<int>(threadIdx.x),
                                                   static_cast<int>(blockDim.x))) != 0;
}

// The tokens before the first packed sequence and after the last, as `blocks` blocks share them.
// They get zeros. Under bad boundaries every token counts as one, and gets NaN.
class UnusedRows {
 public:
  __device__ UnusedRows(const KdaProblem& problem, int block, int blocks)
      : bad_(boundaries_are_bad(problem)),
        before_(bad_ ? problem.tokens : problem.boundary(0)),
        end_(max(problem.boundary(problem.sequences), before_)),
        count_(before_ + problem.tokens - end_),
        warp_(block * block_warps() + warp_index()),
        warps_(blocks * block_warps()) {}

  // In an operand of [1, T, heads, size], or with no last axis. A warp takes each token's head.
  template <int kRank>
  __device__ void fill(const View<kRank>& view, int heads, int size) const {
    for (std::int64_t row = warp_; row < std::int64_t{count_} * heads; row += warps_) {
      const auto unused = static_cast<int>(row / heads);
      const int token = unused < before_ ? unused : unused - before_ + end_;
      for (int i = lane_index(); i < size; i += kWarpSize) {
        if constexpr (kRank == 4) {
          store_float(bad_ ? NAN : 0, view, 0, token, row % heads, i);
        } else {
          store_float(bad_ ? NAN : 0, view, 0, token, row % heads);
        }
      }
    }
  }

 private:
  __device__ static int block_warps() { return static_cast<int>(blockDim.x) / kWarpSize; }

  bool bad_;
  int before_, end_, count_;
  int warp_, warps_;
};

}  // namespace merganser::delta::kda
