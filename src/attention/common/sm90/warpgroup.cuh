#pragma once

#include "device/sm90/wgmma.cuh"
#include "device/warpgroup.cuh"

// What the warp-specialised attention kernels share.
namespace merganser::attention {

namespace wgmma = device::wgmma;
using device::AccFragment;
using device::kFragmentSize;
using device::kWarpgroupWarps;

inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
inline constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentSize;  // the M of a wgmma

template <int kFragments>
__device__ __forceinline__ void pin_all(AccFragment (&fragments)[kFragments]) {
#pragma unroll
  for (AccFragment& fragment : fragments) device::pin(fragment);
}

}  // namespace merganser::attention
