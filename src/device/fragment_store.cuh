#pragma once

#include "device/fragment.cuh"
#include "device/global_memory.cuh"

namespace merganser::device {

// Lane q of a quad ends with word q of each of the four lanes.
__device__ __forceinline__ void transpose_in_quad(std::uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const std::uint32_t got =
          __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
}

// Rounds one of a lane's two rows of AccFragments to T, and writes its first `columns` (a multiple
// of 8) 16 bytes at a time, with no shared memory. The whole warp calls it.
template <typename T, int kFragments>
__device__ __forceinline__ void store_row(const AccFragment (&fragments)[kFragments], int half,
                                          T* row, int columns) {
  static_assert(kFragments % 2 == 0);
  const int first = lane_index() % 4 * 8;
#pragma unroll
  for (int pair = 0; pair < kFragments; pair += 2) {
    std::uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const AccFragment& fragment = fragments[pair + i / 2];
      words[i] = pack<T>(fragment(half, i % 2 * 2), fragment(half, i % 2 * 2 + 1));
    }
    transpose_in_quad(words);
    store_if(pair * kFragmentSize < columns - first, row + first + pair * kFragmentSize,
             uint4{words[0], words[1], words[2], words[3]});
  }
}

}  // namespace merganser::device
