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

// A warp's ring of slots, which it uses two at a time: for a patch of 16-bit elements, or for each
// strip of one in float32. All its lanes make each call.
template <Tier kTier, int kSlots>
class StripIo {
  static_assert(kSlots >= 2);
  static constexpr bool kHasTma = kTier != Tier::sm80;

 public:
  __device__ explicit StripIo(Slot (&slots)[kSlots]) : slots_(device::shared_address(slots)) {}

  // Only what lies inside is written.
  __device__ void write(const Destination& to, const Patch& patch) {
    const DType dtype = to.matrix.dtype;
#pragma unroll 1
    for (int round = 0; round < rounds(dtype); ++round) {
      const Pair pair = acquire(patch.places, dtype, round);
      if (dtype == DType::bfloat16) {
        stage<device::bf16>(patch.strips, pair);
      } else if (dtype == DType::float16) {
        stage<device::fp16>(patch.strips, pair);
      } else {
        round == 0 ? stage(patch.strips[0], pair) : stage(patch.strips[1], pair);
      }
      send(to, pair);
    }
  }

  __device__ void read(const Matrix& from, Strip (&strips)[2], const Place (&places)[2]) {
    if (from.dtype == DType::float32) {
      unstage(strips[0], fetch(from, acquire(places, DType::float32, 0)));
      unstage(strips[1], fetch(from, acquire(places, DType::float32, 1)));
      return;
    }
    const Pair pair = fetch(from, acquire(places, DType::bfloat16, 0));
    from.dtype == DType::bfloat16 ? unstage<device::bf16>(strips, pair)
                                  : unstage<device::fp16>(strips, pair);
  }

  // Before the warp exits, or its slots serve anything else.
  __device__ void finish() {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<0>();
  }

 private:
  // Two slots, and where their contents lie in the matrix.
  struct Pair {
    std::uint32_t slots[2];
    Place places[2];
    int element_bytes;
  };

  __device__ static int rounds(DType dtype) { return dtype == DType::float32 ? 2 : 1; }

  // Each use of a slot closes one group of stores, so a count of groups tells that it is free.
  __device__ Pair acquire(const Place (&places)[2], DType dtype, int round) {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<kSlots - 2>();
    __syncwarp();
    Pair pair{{advance(), advance()}, {places[0], places[0]}, 2};
    int column = places[1].column;
    int columns = places[1].columns;
    if (dtype == DType::float32) {
      const int first = round == 0 ? places[0].column : column;
      const int count = round == 0 ? places[0].columns : columns;
      pair.places[0].column = first;
      pair.places[0].columns = min(count, kTile);
      column = first + kTile;
      columns = count - kTile;
      pair.element_bytes = 4;
    }
    pair.places[1].column = column;
    pair.places[1].columns = columns;
    return pair;
  }

  __device__ std::uint32_t advance() {
    next_ = next_ + 1 == kSlots ? 0 : next_ + 1;
    return slots_ + next_ * sizeof(Slot);
  }

  __device__ static void release() {
    if constexpr (kHasTma) device::tma::commit_stores();
  }

  // Where this lane points for tile i of the strip in a slot.
  __device__ static std::uint32_t tile_address(std::uint32_t slot, int i) {
    const int lane = device::lane_index();
    return slot + Slot::offset(lane % 16, lane / 16 * 16 + i * 32);
  }

  template <typename T>
  __device__ static void stage(const Strip (&strips)[2], const Pair& pair) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t slot = pair.slots[i / 2];
      const auto tile = device::pack<T>(strips[i / 2].tiles[i % 2]);
      if constexpr (kHasTma) {
        device::store_tile(tile, tile_address(slot, i % 2));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int byte = 2 * (i % 2 * kTile + device::tile_column(j / 2 * 2));
          *device::shared_pointer<std::uint32_t>(
              slot + Slot::offset(device::tile_row(j % 2), byte)) = tile.x[j];
        }
      }
    }
  }

  template <typename T>
  __device__ static void unstage(Strip (&strips)[2], const Pair& pair) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      strips[i / 2].tiles[i % 2] =
          device::unpack(device::load_tile<T>(tile_address(pair.slots[i / 2], i % 2)));
  }

  // Where a float32 element and the next are staged.
  __device__ static float2& staged(const Pair& pair, Strip::Index i) {
    const int offset = Slot::offset(i.row(), 4 * device::tile_column(i.slot % 4));
    return *device::shared_pointer<float2>(pair.slots[i.slot / 4] + offset);
  }

  __device__ static void stage(const Strip& strip, const Pair& pair) {
    Strip::for_each([&](Strip::Index i) {
      if (i.slot % 2 == 0) staged(pair, i) = {strip[i], strip[{i.half, i.slot + 1}]};
    });
  }

  __device__ static void unstage(Strip& strip, const Pair& pair) {
    strip = Strip::from([&](Strip::Index i) {
      const float2 both = staged(pair, {i.half, i.slot / 2 * 2});
      return i.slot % 2 == 0 ? both.x : both.y;
    });
  }

  // Calls sixteen(shared, global) for each 16 bytes of a slot whose rows allow that, and else
  // two(shared, global) for each 2.
  template <typename Sixteen, typename Two>
  __device__ static void traverse(const Matrix& matrix, const Pair& pair, Sixteen&& sixteen,
                                  Two&& two) {
    const int size = pair.element_bytes;
    const std::int64_t row_step = matrix.stride[kRowAxis] * size;
    std::uint32_t lane = device::lane_index();
    device::pin(
        lane);  // What follows from it would be kept in registers through the whole epilogue.
    std::uint32_t slot = pair.slots[0];
    Place at = pair.places[0];
#pragma unroll 1
    for (int i = 0; i < 2; ++i, slot = pair.slots[1], at = pair.places[1]) {
      char* const corner = static_cast<char*>(matrix.data) + at.offset_in(matrix, 0, 0) * size;
      const int row_bytes = at.columns * size;
      if (matrix.stride[kColumnAxis] == 1 &&
          (reinterpret_cast<std::uintptr_t>(corner) | row_step | row_bytes) % 16 == 0) {
        const int byte = static_cast<int>(lane % 4 * 16);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = static_cast<int>(lane / 4) + 8 * half;
          if (row < at.rows && byte < row_bytes)
            sixteen(slot + Slot::offset(row, byte), corner + row * row_step + byte);
        }
      } else if (const int byte = static_cast<int>(2 * lane); byte < row_bytes) {
        char* address = corner + (byte & -size) * matrix.stride[kColumnAxis] + (byte & (size - 1));
#pragma unroll 1
        for (int row = 0; row < at.rows; ++row, address += row_step) {
          two(*device::shared_pointer<std::uint16_t>(slot + Slot::offset(row, byte)),
              *reinterpret_cast<std::uint16_t*>(address));
        }
      }
    }
  }

  __device__ static void send(const Destination& to, const Pair& pair) {
    if constexpr (kHasTma) {
      // TMA knows the matrix's edges, but not those of a half or of a group of rows.
      const auto fills_box = [&](const Place& at) {
        return at.columns * pair.element_bytes == Slot::kRowBytes &&
               at.column * pair.element_bytes % 16 == 0;
      };
      const auto& [first, second] = pair.places;
      if (to.has_map && first.rows == Strip::kRows && fills_box(first) &&
          (second.columns <= 0 || fills_box(second))) [[likely]] {
        device::fence_async_proxy();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Place& at = pair.places[i];
          if ((i == 0 || at.columns > 0) && device::elect_one())
            device::tma::store(to.map, {{at.batch[0], at.batch[1], at.row, at.column}},
                               pair.slots[i]);
          release();
        }
        return;
      }
    }
    __syncwarp();
    traverse(
        to.matrix, pair,
        [](std::uint32_t shared, char* global) {
          *reinterpret_cast<uint4*>(global) = *device::shared_pointer<uint4>(shared);
        },
        [](std::uint16_t shared, std::uint16_t& global) { global = shared; });
    release();
    release();
  }

  __device__ static Pair fetch(const Matrix& from, const Pair& pair) {
    traverse(
        from, pair,
        [](std::uint32_t shared, const char* global) {
          device::async_copy::start<16>(shared, global);
        },
        [](std::uint16_t& shared, std::uint16_t global) { shared = global; });
    release();
    release();
    device::async_copy::wait_all();
    __syncwarp();
    return pair;
  }

  std::uint32_t slots_;
  int next_ = 0;
};

}  // namespace merganser::matmul
