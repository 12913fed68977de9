#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/paged/gather.cuh"
#include "device/convert.cuh"
#include "gemm/formats/decode.cuh"

namespace merganser::attention::paged {

// The lane's index, such that nothing that follows from it is hoisted out of a loop. Hopper's
// producer has no registers for that.
__device__ inline unsigned fresh_lane() {
  unsigned thread = threadIdx.x;
  device::pin(thread);
  return thread % kWarpSize;
}

// Brings a warp's kRows latents, in any format of cache, to rows of kLatentKeySize in T. A latent
// is its value and then a *tail*, which is zeros if the cache has none, and a MissingKey if the
// page is not in the cache.
//
// Float8 is widened in place, so it needs no buffer and no barrier. A lane takes *pieces* of 16
// channels, and each lands in the first half of the 32 bytes that it will fill.
template <typename T, int kRows, SmemLayout kTo>
class LatentGather {
 public:
  __device__ static bool is_float8(const Problem& problem) {
    return problem.k_cache.dtype != problem.q.dtype;
  }

  // Which of the rows this lane must find.
  __device__ static int own_row(const Problem& problem) {
    return is_float8(problem) ? Piece(0).row : lookup_row<kRows, kTailBytes>(fresh_lane());
  }

  // Starts to copy the next block.
  template <int kBlockKeys>
  __device__ __forceinline__ static void request(const Problem& problem, std::uint32_t matrix,
                                                 PagedKvIterator<kBlockKeys, true>& latents) {
    const int element_bytes = is_float8(problem) ? 1 : 2;
    const KeyRows rows = latents.next(element_bytes);
    const int tail_byte = has_scales(problem) ? ScaledRow::wide_byte(kLatentValueSize)
                                              : kLatentValueSize * element_bytes;
    const std::uint64_t own_tail =
        problem.key_size > kLatentValueSize ? rows.value + tail_byte : kNoRow;
    const std::uint64_t tail = rows.value == kNoRow ? rows.key : own_tail;
    if (is_float8(problem)) return request_float8(problem, matrix, rows.value, tail);
    const unsigned lane = fresh_lane();
    gather_rows<kRows, kValueBytes, kTo>(matrix, rows.value, kValueBytes, lane);
    gather_rows<kRows, kTailBytes, kTo>(matrix + kTailOffset, tail, kTailBytes, lane);
  }

  // For float8, once this lane's copies have landed.
  __device__ __forceinline__ static void widen(const Problem& problem, std::uint32_t matrix) {
    has_scales(problem) ? widen<true>(Piece(matrix)) : widen<false>(Piece(matrix));
  }

 private:
  static constexpr int kValueBytes = 2 * kLatentValueSize;
  static constexpr int kTailBytes = 2 * kLatentKeySize - kValueBytes;
  static constexpr int kPieceChannels = kCopyBytes;
  static constexpr unsigned kRowLanes = kWarpSize / kRows;
  // In a round, each lane takes a piece.
  static constexpr int kRoundChannels = kRowLanes * kPieceChannels;
  static constexpr int kValueRounds = kLatentValueSize / kRoundChannels;
  static constexpr unsigned kRoundOffset = kTo.offset(0, 2 * kRoundChannels);
  static constexpr unsigned kTailOffset = kValueRounds * kRoundOffset;
  // Each lane keeps a ScaledRow's scales in the free half of the last piece that needs them.
  static constexpr unsigned kScalesOffset = kTailOffset - kRoundOffset;

  __device__ static bool has_scales(const Problem& problem) {
    return problem.k_cache.dtype == DType::uint8;
  }

  // A lane's piece of the first round.
  struct Piece {
    int row;
    int channel;
    std::uint32_t first, second;  // its halves

    __device__ explicit Piece(std::uint32_t matrix) {
      const unsigned lane = fresh_lane();
      row = static_cast<int>(lane / kRowLanes);
      channel = static_cast<int>(lane % kRowLanes) * kPieceChannels;
      first = matrix + kTo.offset(row, 2 * channel);
      second = matrix + kTo.offset(row, 2 * channel + kCopyBytes);
    }

    [[nodiscard]] __device__ bool is_in_tail() const {
      return 2 * kRoundChannels <= kTailBytes || 2 * channel < kTailBytes;
    }
  };

  __device__ static uint4& quad(std::uint32_t address) {
    return *device::shared_pointer<uint4>(address);
  }

  __device__ __forceinline__ static void request_float8(const Problem& problem,
                                                        std::uint32_t matrix, std::uint64_t value,
                                                        std::uint64_t tail) {
    const Piece piece(matrix);
    const auto copy = [&](std::uint32_t to, std::uint64_t row, std::uint64_t from) {
      device::cp_async::copy<kCopyBytes>(to, from, row == kNoRow ? 0 : kCopyBytes);
    };
    const std::uint64_t own_value = value + piece.channel;
#pragma unroll
    for (int round = 0; round < kValueRounds; ++round)
      copy(piece.first + round * kRoundOffset, value, own_value + round * kRoundChannels);
    const bool scaled = has_scales(problem);
    if (scaled) copy(piece.second + kScalesOffset, value, value + ScaledRow::scale_byte(0));
    if (!piece.is_in_tail()) return;
    const std::uint64_t own_tail = tail + (scaled ? 2 : 1) * piece.channel;
    copy(piece.first + kTailOffset, tail, own_tail);
    if (scaled) copy(piece.second + kTailOffset, tail, own_tail + kCopyBytes);
  }

  // One warp does this for Hopper's kernel, at the pace of its instructions' latency. So there is
  // no loop to pay for, and no product where there is no scale.
  template <bool kScaled>
  __device__ __forceinline__ static void widen(const Piece& piece) {
    const auto* scales = device::shared_pointer<const float>(piece.second + kScalesOffset);
#pragma unroll
    for (int round = 0; round < kValueRounds + (kScaled ? 0 : 1); ++round) {
      if (round == kValueRounds && !piece.is_in_tail()) break;
      const uint4 bytes = quad(piece.first + round * kRoundOffset);
      const float scale = kScaled ? scales[round / (ScaledRow::kGroup / kRoundChannels)] : 1;
      const auto pair = [&](std::uint32_t two) {
        using matmul::quantized::from_e4m3;
        if constexpr (!kScaled) return matmul::quantized::bits_in(from_e4m3<T>(two));
        const float2 numbers = __half22float2(from_e4m3<device::fp16>(two));
        return device::pack<T>(numbers.x * scale, numbers.y * scale);
      };
      const auto widened = [&](std::uint32_t low, std::uint32_t high) {
        return uint4{pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
      };
      quad(piece.first + round * kRoundOffset) = widened(bytes.x, bytes.y);
      quad(piece.second + round * kRoundOffset) = widened(bytes.z, bytes.w);
    }
    if constexpr (kScaled && std::is_same_v<T, device::fp16>) {
      if (!piece.is_in_tail()) return;
      convert_from_bf16(quad(piece.first + kTailOffset));
      convert_from_bf16(quad(piece.second + kTailOffset));
    }
  }

  __device__ static void convert_from_bf16(uint4& pairs) {
    const auto converted = [](std::uint32_t pair) {
      const float2 numbers = device::unpack<device::bf16>(pair);
      return device::pack<T>(numbers.x, numbers.y);
    };
    const uint4 stored = pairs;
    pairs = {converted(stored.x), converted(stored.y), converted(stored.z), converted(stored.w)};
  }
};

}  // namespace merganser::attention::paged
