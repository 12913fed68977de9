#pragma once

#include "attention/dense/problem.h"
#include "device/launch.cuh"

namespace merganser::attention::dense::sm80 {

inline constexpr int kBoundaryThreads = 256;

// Bad boundaries are a caller's mistake, so one block is enough to replace the results by NaN.
template <typename Problem>
__global__ void __launch_bounds__(kBoundaryThreads)
    attention_boundaries_kernel(const __grid_constant__ Problem p) {
  if (__syncthreads_or(p.masks.has_bad_boundary(static_cast<int>(threadIdx.x), kBoundaryThreads)) !=
      0)
    p.spoil(whole_block());
}

template <typename Problem>
void launch_boundaries(const Problem& problem, const Context& context) {
  if (!problem.masks.is_packed()) return;
  device::launch(attention_boundaries_kernel<Problem>, {dim3(1), kBoundaryThreads}, context,
                 problem);
}

}  // namespace merganser::attention::dense::sm80
