#pragma once

#include <cstdint>
#include <type_traits>

#include "device/shared_tile.cuh"
#include "device/tile.cuh"

// From what a cache holds to the operands of mma. `address` is a lane's, as for device::load_tile.
namespace merganser::attention::paged::portable {

template <typename T, bool kFloat8>
struct Operands {
  using Packed = device::PackedTile<T>;

  static constexpr int kTilesOfLoad = 1;
  static constexpr float kScale = 1;

  __device__ static void load_keys(Packed (&tiles)[1], std::uint32_t address) {
    tiles[0] = device::load_tile<T>(address);
  }

  __device__ static void load_values(Packed (&tiles)[1], std::uint32_t address) {
    tiles[0] = device::load_tile_transposed<T>(address);
  }

  // One of a lane's two rows of a tile, given how many of its 16 channels there are.
  __device__ static void load_query(Packed& tile, int half, const T* row, int channels) {
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(row + device::tile_column(0));
    tile.x[half] = channels > 0 ? __ldg(pairs) : 0;
    tile.x[half + 2] = channels > 8 ? __ldg(pairs + 4) : 0;
  }

  __device__ static void store_sums(const device::Tile& tile, int half, float* row) {
    auto* pairs = reinterpret_cast<float2*>(row + device::tile_column(0));
    pairs[0] = {tile(half, 0), tile(half, 1)};
    pairs[4] = {tile(half, 2), tile(half, 3)};
  }
};

// Float8 is widened in registers, where a word's even bytes make one pair and its odd bytes
// another. So a lane's slots are channels 0, 2, 1 and 3 of four neighbours. The queries are read
// and the sums written in that order too, and nothing moves between lanes.
template <typename T>
struct Operands<T, true> {
  using Packed = device::PackedTile<T>;
  static constexpr bool kBfloat16 = std::is_same_v<T, device::bf16>;

  static constexpr int kTilesOfLoad = 2;
  // The cache's numbers are so many times the operands.
  static constexpr float kScale = kBfloat16 ? 1 : 0x1p8F;

  __device__ static void load_keys(Packed (&tiles)[2], std::uint32_t address) {
    const Packed raw = device::load_tile<T>(address);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const std::uint32_t first = raw.x[2 * t];
      const std::uint32_t second = raw.x[2 * t + 1];
      tiles[t] = widened({{first << 8, second << 8, first, second}});
    }
  }

  __device__ static void load_values(Packed (&tiles)[2], std::uint32_t address) {
    const Packed raw = device::load_tile_transposed<T>(address);
#pragma unroll
    for (int t = 0; t < 2; ++t)
      tiles[t] = widened({{raw.x[t] << 8, raw.x[t], raw.x[t + 2] << 8, raw.x[t + 2]}});
  }

  __device__ static void load_query(Packed& tile, int half, const T* row, int channels) {
    const auto* four = reinterpret_cast<const uint2*>(row + 2 * device::tile_column(0));
    const uint2 bits = channels > 0 ? __ldg(four) : uint2{};
    tile.x[half] = __byte_perm(bits.x, bits.y, 0x5410);
    tile.x[half + 2] = __byte_perm(bits.x, bits.y, 0x7632);
  }

  __device__ static void store_sums(const device::Tile& tile, int half, float* row) {
    *reinterpret_cast<float4*>(row + 2 * device::tile_column(0)) = {tile(half, 0), tile(half, 2),
                                                                    tile(half, 1), tile(half, 3)};
  }

 private:
  // Of the high byte of each element. Exponent and mantissa move down together, which is exact for
  // subnormals too, and leaves the number a power of two too small. NaN becomes 480.
  __device__ static Packed widened(Packed tile) {
    constexpr int kShift = kBfloat16 ? 4 : 1;
#pragma unroll
    for (auto& pair : tile.x) pair = (pair & 0x80008000) | (pair >> kShift & 0x7f007f00 >> kShift);
    if constexpr (kBfloat16) return tile * 0x1p120F;
    return tile;
  }
};

}  // namespace merganser::attention::paged::portable
