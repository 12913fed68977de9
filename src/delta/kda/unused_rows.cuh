#pragma once

#include "delta/kda/problem.h"
#include "device/convert.cuh"
#include "device/warp.cuh"

namespace merganser::delta {

using namespace device;

// The tokens before the first packed sequence and after the last, as `blocks` blocks share them.
class UnusedRows {
 public:
  __device__ UnusedRows(const KdaProblem& problem, int block, int blocks)
      : before_(problem.boundary(0)),
        end_(max(problem.boundary(problem.sequences), before_)),
        count_(before_ + problem.tokens - end_),
        warp_(block * block_warps() + warp_index()),
        warps_(blocks * block_warps()) {}

  // In an operand of [1, T, heads, size], or with no last axis. A warp takes each token's head.
  template <int kRank>
  __device__ void zero(const View<kRank>& view, int heads, int size) const {
    for (std::int64_t row = warp_; row < std::int64_t{count_} * heads; row += warps_) {
      const auto unused = static_cast<int>(row / heads);
      const int token = unused < before_ ? unused : unused - before_ + end_;
      for (int i = lane_index(); i < size; i += kWarpSize) {
        if constexpr (kRank == 4) {
          store_float(0, view, 0, token, row % heads, i);
        } else {
          store_float(0, view, 0, token, row % heads);
        }
      }
    }
  }

 private:
  __device__ static int block_warps() { return static_cast<int>(blockDim.x) / kWarpSize; }

  int before_, end_, count_;
  int warp_, warps_;
};

}  // namespace merganser::delta
