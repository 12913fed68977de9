#pragma once

#include "rowwise/fragment.cuh"

namespace merganser::rowwise {

// A float for each of a thread's elements, in dynamic shared memory: for what lasts over many rows
// and would crowd the registers. Each thread has its own, so they need no barrier.
template <typename L>
class Stash {
 public:
  // The `index`-th stash of the thread that is `offset` further on in the block.
  __device__ explicit Stash(int index, unsigned offset = 0) {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x + offset;
    const unsigned warp = (index * blockDim.x * blockDim.y + thread) / kWarpSize;
    warp_ = &shared_storage<WarpStash>() + warp;
    lane_ = thread % kWarpSize;
  }

  // Each of these takes the thread's share, or a part of it.
  template <typename P>
  [[nodiscard]] __device__ Floats<P> load(const Share<P>& share) const {
    Floats<P> values;
#pragma unroll
    for (int i = 0; i < 2 * P::kVectors; ++i)
      values.vectors[i / 2].pieces[i % 2] = piece(2 * share.slot + i);
    if constexpr (P::kHasEdge) values.edge = edge();
    return values;
  }

  template <typename P>
  __device__ void store(const Floats<P>& values, const Share<P>& share) const {
#pragma unroll
    for (int i = 0; i < 2 * P::kVectors; ++i)
      piece(2 * share.slot + i) = values.vectors[i / 2].pieces[i % 2];
    if constexpr (P::kHasEdge) edge() = values.edge;
  }

  __device__ void add(const auto& values, const auto& share) const {
    const auto before = load(share);
    store(share.map([&](int i) { return before[i] + values[i]; }), share);
  }

  __device__ void clear() const { store({}, Share<L>{}); }

 private:
  struct WarpStash {
    uint4 pieces[2 * L::kVectors][kWarpSize];
    float edges[kWarpSize];
  };
  static_assert(sizeof(WarpStash) == kWarpSize * stash_bytes(L::kVectors));

  [[nodiscard]] __device__ uint4& piece(int i) const { return warp_->pieces[i][lane_]; }
  [[nodiscard]] __device__ float& edge() const { return warp_->edges[lane_]; }

  WarpStash* warp_;
  unsigned lane_;
};

}  // namespace merganser::rowwise
