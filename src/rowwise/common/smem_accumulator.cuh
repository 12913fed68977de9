#pragma once

#include "rowwise/common/fragment.cuh"

namespace merganser::rowwise {

// A float for each of a thread's elements, in dynamic shared memory: for what lasts over many rows
// and would crowd the registers. Each thread has its own, so they need no barrier.
template <typename L>
class SmemAccumulator {
 public:
  // The `index`-th accumulator of the thread that is `offset` further on in the block.
  __device__ explicit SmemAccumulator(int index, unsigned offset = 0) {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x + offset;
    const unsigned warp = (index * blockDim.x * blockDim.y + thread) / kWarpSize;
    warp_ = &shared_storage<WarpStorage>() + warp;
    lane_ = thread % kWarpSize;
  }

  // Each of these takes the thread's slice, or a part of it.
  template <typename P>
  [[nodiscard]] __device__ Floats<P> load(const ThreadSlice<P>& slice) const {
    Floats<P> values;
#pragma unroll
    for (int i = 0; i < 2 * P::kVectors; ++i)
      values.vectors[i / 2].quads[i % 2] = quad(2 * slice.vector_index + i);
    if constexpr (P::kHasEdge) values.edge = edge();
    return values;
  }

  template <typename P>
  __device__ void store(const Floats<P>& values, const ThreadSlice<P>& slice) const {
#pragma unroll
    for (int i = 0; i < 2 * P::kVectors; ++i)
      quad(2 * slice.vector_index + i) = values.vectors[i / 2].quads[i % 2];
    if constexpr (P::kHasEdge) edge() = values.edge;
  }

  __device__ void add(const auto& values, const auto& slice) const {
    const auto before = load(slice);
    store(slice.map([&](int i) { return before[i] + values[i]; }), slice);
  }

  __device__ void clear() const { store({}, ThreadSlice<L>{}); }

 private:
  struct WarpStorage {
    uint4 quads[2 * L::kVectors][kWarpSize];
    float edges[kWarpSize];
  };
  static_assert(sizeof(WarpStorage) == kWarpSize * smem_accumulator_bytes(L::kVectors));

  [[nodiscard]] __device__ uint4& quad(int i) const { return warp_->quads[i][lane_]; }
  [[nodiscard]] __device__ float& edge() const { return warp_->edges[lane_]; }

  WarpStorage* warp_;
  unsigned lane_;
};

}  // namespace merganser::rowwise
