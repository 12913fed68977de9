#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host_device.h"
#include "core/view.h"

// NaN in place of results that bad indices have made meaningless.
namespace merganser {

struct Interval {
  int begin;
  int end;
};

// The threads that share a fill: lanes go along the last axis, and warps along the one before.
struct Team {
  int lane = 0;
  int lanes = 1;
  int warp = 0;
  int warps = 1;
};

#ifdef __CUDACC__
__device__ inline Team whole_block() {
  return {.lane = static_cast<int>(threadIdx.x % kWarpSize),
          .lanes = kWarpSize,
          .warp = static_cast<int>(threadIdx.x / kWarpSize),
          .warps = static_cast<int>(blockDim.x / kWarpSize)};
}
#endif

namespace detail {

template <typename... Inner>
MERGANSER_HOST_DEVICE void fill_nan(std::byte* corner, const std::int64_t* stride, int bytes,
                                    Team team, Interval outer, Inner... inner) {
  constexpr int kInner = sizeof...(Inner);
  const int first = kInner == 0 ? team.lane : (kInner == 1 ? team.warp : 0);
  const int step = kInner == 0 ? team.lanes : (kInner == 1 ? team.warps : 1);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int i = outer.begin + first; i < outer.end; i += step) {
    std::byte* address = corner + i * *stride * bytes;
    if constexpr (kInner > 0) {
      fill_nan(address, stride + 1, bytes, team, inner...);
    } else if (bytes == 2) {
      *reinterpret_cast<std::uint16_t*>(address) = 0x7fff;  // in bfloat16 and float16 alike
    } else {
      *reinterpret_cast<std::uint32_t*>(address) = 0x7fffffff;
    }
  }
}

}  // namespace detail

// Fills view[index, box...], unless the view is absent.
template <int kRank, typename... Intervals>
MERGANSER_HOST_DEVICE void fill_nan(Team team, const View<kRank>& view, std::int64_t index,
                                    Intervals... box) {
  static_assert(sizeof...(Intervals) == kRank - 1);
  if (!view) return;
  const int bytes = size_of(view.dtype);
  detail::fill_nan(static_cast<std::byte*>(view.data) + view.offset(index) * bytes, view.stride + 1,
                   bytes, team, box...);
}

// Fills the whole of a view with these sizes, unless it is absent.
template <int kRank, typename... Sizes>
MERGANSER_HOST_DEVICE void fill_all_nan(Team team, const View<kRank>& view, Sizes... sizes) {
  static_assert(sizeof...(Sizes) == kRank);
  if (!view) return;
  detail::fill_nan(static_cast<std::byte*>(view.data), view.stride, size_of(view.dtype), team,
                   Interval{0, sizes}...);
}

}  // namespace merganser
