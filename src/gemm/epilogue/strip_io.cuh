#pragma once

#include <cuda.h>

#include "core/tensor_map.h"
#include "device/async_copy.cuh"
#include "device/pipeline.cuh"
#include "device/shared_tile.cuh"
#include "device/tma.cuh"
#include "gemm/epilogue/strip.cuh"

// Moves strips between registers and matrices of any floating dtype and strides. They pass through
// shared memory, so that global memory sees whole sectors.
namespace merganser::matmul {

// 16 rows of 64 bytes in TMA's 64-byte swizzle: a strip of 16-bit elements, or half of one in
// float32.
struct alignas(512) Slot {
  static constexpr int kRowBytes = 64;
  char bytes[Strip::kRows * kRowBytes];

  __device__ static int offset(int row, int byte) {
    return row * kRowBytes + (byte ^ (row / 2 % 4 * 16));
  }
};

// A matrix that an epilogue writes, with one batch for each of the product's.
struct Destination {
  CUtensorMap map;
  Matrix matrix;
  bool has_map = false;

  Destination(const Matrix& matrix, const Product& product, int columns, Tier tier)
      : map{}, matrix(matrix) {
    has_map = tier != Tier::sm80 && matrix && tma_can_address(matrix);
    if (!has_map) return;
    map = gpu::make_tensor_map(matrix, {product.batches[0], product.batches[1], product.m, columns},
                               {1, 1, Strip::kRows, Slot::kRowBytes / size_of(matrix.dtype)},
                               gpu::Swizzle::rows_of_64_bytes);
  }

  __device__ explicit operator bool() const { return bool{matrix}; }
};

// A warp's ring of slots. All its lanes make each call.
template <Tier kTier, int kSlots>
class StripIo {
  static_assert(kSlots >= 2);
  static constexpr bool kHasTma = kTier != Tier::sm80;

 public:
  __device__ explicit StripIo(Slot (&slots)[kSlots]) : slots_(device::shared_address(slots)) {}

  // Only what lies inside is written.
  __device__ void write(const Destination& to, const Strip& strip, const Place& at) {
    if (at.columns <= 0) return;
    const DType dtype = to.matrix.dtype;
    if (dtype != DType::float32) {
      const std::uint32_t slot = acquire();
      if (dtype == DType::bfloat16) {
        stage<device::bf16>(strip, slot);
      } else {
        stage<device::fp16>(strip, slot);
      }
      return send<std::uint16_t>(to, slot, at);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t slot = acquire();
      for_each_pair(slot, [&](float2& staged, int half, int first) {
        staged = {strip.tiles[i](half, first), strip.tiles[i](half, first + 1)};
      });
      send<float>(to, slot, tile_of(at, i));
    }
  }

  // Two strips at once, so that their latencies overlap.
  __device__ void read(const Matrix& from, Strip (&strips)[2], const Place (&at)[2]) {
    if (from.dtype != DType::float32) {
      const std::uint32_t slots[] = {request<std::uint16_t>(from, at[0]),
                                     request<std::uint16_t>(from, at[1])};
      receive();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        strips[i] = from.dtype == DType::bfloat16 ? unstage<device::bf16>(slots[i])
                                                  : unstage<device::fp16>(slots[i]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t slots[] = {request<float>(from, tile_of(at[i], 0)),
                                     request<float>(from, tile_of(at[i], 1))};
      receive();
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        for_each_pair(slots[j], [&](const float2& staged, int half, int first) {
          strips[i].tiles[j](half, first) = staged.x;
          strips[i].tiles[j](half, first + 1) = staged.y;
        });
      }
    }
  }

  // Before the warp exits, or its slots serve anything else.
  __device__ void finish() {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<0>();
  }

 private:
  __device__ static Place tile_of(const Place& at, int i) {
    return at.at_column(at.column + i * kTile, at.column + min(at.columns, (i + 1) * kTile));
  }

  // Each use of a slot closes one group of stores, so a count of groups tells that it is free.
  __device__ std::uint32_t acquire() {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<kSlots - 1>();
    __syncwarp();
    next_ = next_ + 1 == kSlots ? 0 : next_ + 1;
    return slots_ + next_ * sizeof(Slot);
  }
  __device__ static void release() {
    if constexpr (kHasTma) device::tma::commit_stores();
  }

  __device__ static std::uint32_t tile_address(std::uint32_t slot, int i) {
    const int lane = device::lane_index();
    return slot + Slot::offset(lane % 16, lane / 16 * 16 + i * 32);
  }

  template <typename T>
  __device__ static void stage(const Strip& strip, std::uint32_t slot) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto tile = device::pack<T>(strip.tiles[i]);
      if constexpr (kHasTma) {
        device::store_tile(tile, tile_address(slot, i));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int byte = 2 * (i * kTile + device::tile_column(j / 2 * 2));
          *device::shared_pointer<std::uint32_t>(
              slot + Slot::offset(device::tile_row(j % 2), byte)) = tile.x[j];
        }
      }
    }
  }

  template <typename T>
  __device__ static Strip unstage(std::uint32_t slot) {
    return {{device::unpack(device::load_tile<T>(tile_address(slot, 0))),
             device::unpack(device::load_tile<T>(tile_address(slot, 1)))}};
  }

  // Calls visit(staged, half, first slot) for the lane's pairs of a float32 tile.
  template <typename Visit>
  __device__ static void for_each_pair(std::uint32_t slot, Visit&& visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int offset = Slot::offset(device::tile_row(i % 2), 4 * device::tile_column(i / 2 * 2));
      visit(*device::shared_pointer<float2>(slot + offset), i % 2, i / 2 * 2);
    }
  }

  // Calls whole(shared, global) for each 16 bytes if the rows allow that, and else one(shared,
  // global) for each element.
  template <typename Bits, typename Whole, typename One>
  __device__ static void traverse(const Matrix& matrix, std::uint32_t slot, const Place& at,
                                  Whole&& whole, One&& one) {
    constexpr int kPerPiece = 16 / sizeof(Bits);
    constexpr int kPerRow = Slot::kRowBytes / sizeof(Bits);
    const int lane = device::lane_index();
    Bits* const corner = static_cast<Bits*>(matrix.data) + at.offset_in(matrix, 0, 0);
    const std::int64_t row_stride = matrix.stride[kRowAxis];
    const std::int64_t column_stride = matrix.stride[kColumnAxis];
    if (column_stride == 1 &&
        (reinterpret_cast<std::uintptr_t>(corner) / sizeof(Bits) | row_stride | at.columns) %
                kPerPiece ==
            0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = device::tile_row(half);
        const int column = lane % 4 * kPerPiece;
        if (row < at.rows && column < at.columns)
          whole(slot + Slot::offset(row, lane % 4 * 16), corner + row * row_stride + column);
      }
      return;
    }
    const int column = lane % kPerRow;
#pragma unroll 1
    for (int row = lane / kPerRow; row < at.rows && column < at.columns;
         row += kWarpSize / kPerRow) {
      one(*device::shared_pointer<Bits>(slot + Slot::offset(row, column * sizeof(Bits))),
          corner[row * row_stride + column * column_stride]);
    }
  }

  template <typename Bits>
  __device__ void send(const Destination& to, std::uint32_t slot, const Place& at) {
    if constexpr (kHasTma) {
      // TMA knows the matrix's edges, but not those of a half or of a group of rows.
      const bool whole = at.rows == Strip::kRows && at.columns * sizeof(Bits) == Slot::kRowBytes;
      if (to.has_map && whole && at.column * sizeof(Bits) % 16 == 0) {
        device::fence_async_proxy();
        __syncwarp();
        if (device::elect_one())
          device::tma::store(to.map, {{at.batch[0], at.batch[1], at.row, at.column}}, slot);
        return release();
      }
    }
    __syncwarp();
    traverse<Bits>(
        to.matrix, slot, at,
        [](std::uint32_t shared, Bits* global) {
          *reinterpret_cast<uint4*>(global) = *device::shared_pointer<uint4>(shared);
        },
        [](const Bits& shared, Bits& global) { global = shared; });
    release();
  }

  template <typename Bits>
  __device__ std::uint32_t request(const Matrix& from, const Place& at) {
    const std::uint32_t slot = acquire();
    traverse<Bits>(
        from, slot, at,
        [](std::uint32_t shared, const Bits* global) {
          device::async_copy::start<16>(shared, global);
        },
        [](Bits& shared, const Bits& global) { shared = global; });
    release();
    return slot;
  }

  __device__ static void receive() {
    device::async_copy::wait_all();
    __syncwarp();
  }

  std::uint32_t slots_;
  int next_ = 0;
};

template <typename Io>
__device__ void write(const Destination& to, const Patch& patch, Io& io) {
  io.write(to, patch.strips[0], patch.places[0]);
  io.write(to, patch.strips[1], patch.places[1]);
}

}  // namespace merganser::matmul
