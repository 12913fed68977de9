#pragma once

#include "rowwise/stash.cuh"

namespace merganser::rowwise {

// The gradient of a weight or bias, summed over a group's rows.
template <typename L>
class WeightSums {
 public:
  __device__ WeightSums(const Rows& partials, int stash)
      : partials_(partials), stash_(stash), sums_(stash) {
    if (partials_) sums_.clear();
  }

  __device__ void add(const auto& values, const auto& part) const {
    if (partials_) sums_.add(values, part);
  }

  // Moves the block's sums to the group's partial sums, or adds them if those have `begun`.
  __device__ void flush(const Share<L>& slots, bool begun) const {
    if (!partials_) return;
#pragma unroll 1
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
      __syncthreads();
      const Stash<L> other(stash_, half * blockDim.x);
      if (threadIdx.y < half)
        slots.for_each_part([&](const auto& part) { sums_.add(other.load(part), part); });
    }
    if (threadIdx.y != 0) return;
    if (L::kTakesPasses && begun) sums_.add(load_as<float>(partials_, slots), slots);
    store_as<float>(sums_.load(slots), partials_, slots);
    sums_.clear();
  }

 private:
  const Rows& partials_;
  int stash_;
  Stash<L> sums_;
};

}  // namespace merganser::rowwise
