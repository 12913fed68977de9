#pragma once

#include <cstdint>
#include <type_traits>

#include "device/fragment.cuh"
#include "device/smem_tile.cuh"

// From what a cache holds to the operands of mma. `address` is a lane's, as for device::ldmatrix.
namespace merganser::attention::paged::sm80 {

// For a 16-bit cache.
struct AsStored {};

// A float8 number is so many times a bfloat16 with its exponent and mantissa.
inline constexpr float kBfloat16Shortfall = 0x1p120F;

// Widens the even or the odd bytes of a word of float8 numbers. Each is spread with its sign and
// moves up to meet T's exponent, which is exact for subnormals too, and leaves it a power of two
// too small, unless kRescales. A NaN would take several more instructions, so it becomes 480 and is
// only noted.
template <typename T, bool kRescales>
class Widening {
 public:
  __device__ std::uint32_t even(std::uint32_t word) {
    // For all four bytes: only a NaN carries into its sign, or beyond.
    carries_ |= (word + 0x01010101) ^ word;
    return widened<0xa280>(word);
  }

  __device__ static std::uint32_t odd(std::uint32_t word) { return widened<0xb391>(word); }

  // By the whole warp. If so, the product is repeated with OnlyNans, and added.
  [[nodiscard]] __device__ bool met_nan() const {
    return __any_sync(device::kAllLanes, (carries_ & 0x80808080) != 0) != 0;
  }

 private:
  template <int kSelector>
  __device__ static std::uint32_t widened(std::uint32_t word) {
    std::uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
    pair = std::is_same_v<T, device::bf16> ? pair << 4 & 0x87f087f0 : pair << 7 & 0xbf80bf80;
    if constexpr (kRescales) {
      auto& numbers = reinterpret_cast<__nv_bfloat162&>(pair);
      numbers = __hmul2(numbers, __float2bfloat162_rn(kBfloat16Shortfall));
    }
    return pair;
  }

  std::uint32_t carries_ = 0;
};

// As Widening, with zero for every number.
struct OnlyNans {
  __device__ static std::uint32_t even(std::uint32_t word) {
    return (((word & 0x007f007f) + 0x00010001) >> 7 & 0x00010001) * 0x7fff;
  }

  __device__ static std::uint32_t odd(std::uint32_t word) { return even(word >> 8); }
};

template <typename T, bool kFloat8>
struct Operands {
  using Packed = device::OperandFragment<T>;
  using KeyConversion = AsStored;
  using ValueConversion = AsStored;

  static constexpr int kFragmentsPerLoad = 1;
  static constexpr float kScale = 1;

  __device__ static void load_keys(Packed (&fragments)[1], std::uint32_t address, AsStored) {
    fragments[0] = device::ldmatrix<T>(address);
  }

  __device__ static void load_values(Packed (&fragments)[1], std::uint32_t address, AsStored) {
    fragments[0] = device::ldmatrix_transposed<T>(address);
  }

  __device__ static Packed pack_probs(const device::AccFragment& fragment) {
    return device::pack<T>(fragment);
  }

  // One of a lane's two rows of a tile, given how many of its 16 channels there are.
  __device__ static void load_query(Packed& fragment, int half, const T* row, int channels) {
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(row + device::fragment_column(0));
    fragment.x[half] = channels > 0 ? __ldg(pairs) : 0;
    fragment.x[half + 2] = channels > 8 ? __ldg(pairs + 4) : 0;
  }

  __device__ static void store_acc(const device::AccFragment& fragment, int half, float* row) {
    auto* pairs = reinterpret_cast<float2*>(row + device::fragment_column(0));
    pairs[0] = {fragment(half, 0), fragment(half, 1)};
    pairs[4] = {fragment(half, 2), fragment(half, 3)};
  }
};

// Float8 is widened in registers, where a word's even bytes make one pair and its odd bytes
// another. So a lane's slots are channels 0, 2, 1 and 3 of four neighbours. Q is read and the
// accumulator written in that order too, and nothing moves between lanes.
template <typename T>
struct Operands<T, true> {
  using Packed = device::OperandFragment<T>;
  static constexpr bool kBfloat16 = std::is_same_v<T, device::bf16>;
  using KeyConversion = Widening<T, kBfloat16>;
  using ValueConversion = Widening<T, false>;

  static constexpr int kFragmentsPerLoad = 2;
  // The cache's numbers are so many times the operands.
  static constexpr float kScale = kBfloat16 ? 1 : 0x1p8F;

  __device__ static void load_keys(Packed (&fragments)[2], std::uint32_t address, auto& to) {
    const Packed raw = device::ldmatrix<T>(address);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const std::uint32_t first = raw.x[2 * t];
      const std::uint32_t second = raw.x[2 * t + 1];
      fragments[t] = {{to.even(first), to.even(second), to.odd(first), to.odd(second)}};
    }
  }

  __device__ static void load_values(Packed (&fragments)[2], std::uint32_t address, auto& to) {
    const Packed raw = device::ldmatrix_transposed<T>(address);
#pragma unroll
    for (int t = 0; t < 2; ++t)
      fragments[t] = {
          {to.even(raw.x[t]), to.odd(raw.x[t]), to.even(raw.x[t + 2]), to.odd(raw.x[t + 2])}};
  }

  // They are fewer than the values, and at most 1, so they are rescaled instead.
  __device__ static Packed pack_probs(const device::AccFragment& fragment) {
    Packed packed = device::pack<T>(fragment);
    if constexpr (kBfloat16) packed = packed * kBfloat16Shortfall;
    return packed;
  }

  __device__ static void load_query(Packed& fragment, int half, const T* row, int channels) {
    const auto* four = reinterpret_cast<const uint2*>(row + 2 * device::fragment_column(0));
    const uint2 bits = channels > 0 ? __ldg(four) : uint2{};
    fragment.x[half] = __byte_perm(bits.x, bits.y, 0x5410);
    fragment.x[half + 2] = __byte_perm(bits.x, bits.y, 0x7632);
  }

  __device__ static void store_acc(const device::AccFragment& fragment, int half, float* row) {
    *reinterpret_cast<float4*>(row + 2 * device::fragment_column(0)) = {
        fragment(half, 0), fragment(half, 2), fragment(half, 1), fragment(half, 3)};
  }
};

}  // namespace merganser::attention::paged::sm80
