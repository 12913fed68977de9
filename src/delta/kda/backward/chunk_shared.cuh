#pragma once

#include <algorithm>
#include <cstddef>

#include "delta/kda/backward/channels.cuh"
#include "delta/kda/backward/parked.cuh"

// What the warps that find one chunk's gradients share.
namespace merganser::delta {

// Sums over all channels or values, for each token.
enum TokenSum : std::uint8_t {
  kQuerySquares,
  kKeySquares,
  kValueWeightGradient,  // Y . v, but not with beta_sigmoid
  kDiagonal,             // dO . U
  kAlongQuery,           // q . dq, before the norm
  kAlongKey,             // minus the gradient of the key weight
  kHeadGateGradient,
  kSums,
};

template <typename T, int kWarps>
struct ChunkShared {
  // The widest heads leave no room to park in.
  template <typename Value>
  using Parking = Parked<Value, (kWarps <= 8 ? kWarps * kWarpSize : 0)>;

  Parking<TokenPairs<T>>::Place queries, keys;
  Parking<TokenTiles>::Place gates;
  float sums[kSums][kWarps][kWarpSize];
  std::uint32_t largest[2][kWarps];  // the bits of the largest |dO| or |Y|, and of the largest |U|
  float solved_products[kChunk];     // Y . U
  TokenGradients tokens;
  union {
    ValueTiles values[1];  // one for each 16 values
    Parking<TokenTiles>::Place decays;
  };

  static constexpr std::size_t bytes(int value_tiles) {
    return std::max(sizeof(ChunkShared),
                    offsetof(ChunkShared, values) + value_tiles * sizeof(ValueTiles));
  }

  __device__ void post(TokenSum sum, PerToken part) {
    sums[sum][warp_index()][lane_index()] = part.own;
  }

  [[nodiscard]] __device__ float total(TokenSum sum) const {
    float result = 0;
#pragma unroll
    for (const auto& part : sums[sum]) result += part[lane_index()];
    return result;
  }

  // No entry of dO U^T or Y U^T is more than V times this.
  [[nodiscard]] __device__ float size() const {
    const auto of = [&](int i) {
      const std::uint32_t bits = __reduce_max_sync(kAllLanes, largest[i][lane_index() % kWarps]);
      // Both products are then zero, but the terms from the states are divided by this too.
      return bits == 0 ? 1.0F : __uint_as_float(bits);
    };
    return fmaxf(of(0) * of(1), 0x1p-100F);
  }
};

}  // namespace merganser::delta
