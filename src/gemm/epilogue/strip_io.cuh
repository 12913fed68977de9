#pragma once

#include <cuda.h>

#include "core/tensor_map.h"
#include "device/global_memory.cuh"
#include "device/pipeline.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/sm90/tma.cuh"
#include "gemm/epilogue/staging.cuh"

// Moves strips between registers and matrices of any floating dtype and strides. They pass through
// shared memory, so that global memory sees whole sectors.
namespace merganser::matmul {

// A matrix that an epilogue writes, with one batch for each of the product's.
struct Destination {
  CUtensorMap maps[2];  // for one strip, and for two
  Matrix matrix;
  int rows;
  bool has_map;

  Destination(const Matrix& matrix, const Product& product, int columns, Tier tier)
      : maps{},
        matrix(matrix),
        rows(product.m),
        has_map(tier != Tier::sm80 && matrix && matrix.dtype != DType::float32 &&
                tma_can_address(matrix)) {
    for (int strips = 1; has_map && strips <= 2; ++strips) {
      maps[strips - 1] = gpu::make_tensor_map(
          matrix, {product.batches[0], product.batches[1], rows, columns},
          {1, 1, Strip::kRows, strips * Strip::kColumns},
          strips == 1 ? gpu::Swizzle::rows_of_64_bytes : gpu::Swizzle::rows_of_128_bytes);
    }
  }

  __device__ explicit operator bool() const { return bool{matrix}; }

  __device__ void prefetch_map() const {
    if (!has_map) return;
    for (const CUtensorMap& map : maps) device::tma::prefetch_map(map);
  }
};

// A warp's ring of staging buffers. All its lanes make each call. Two warps to a scheduler cannot
// hide the cost of a branch, so each call tests once for the usual case and then runs straight
// code.
template <Tier kTier, int kBuffers>
class StripIo {
  static_assert(kBuffers % 2 == 0);
  static constexpr bool kHasTma = kTier != Tier::sm80;

 public:
  __device__ explicit StripIo(StagingBuffer (&buffers)[kBuffers])
      : buffers_(device::shared_address(buffers)) {}

  // Only what lies inside is written.
  template <int kStrips>
  __device__ __forceinline__ void write(const Destination& to,
                                        const WarpAccumulator<kStrips>& acc) {
    const bool by_tma = takes_tma(to, acc);
    if (by_tma) [[likely]] {
      write_by_tma(to, acc);
      if (has_whole_fragments(acc)) [[likely]]
        return;
    }
    // Boxes leave at most the last strip of each half.
    constexpr int kFirstHalf = WarpAccumulator<kStrips>::kFirstHalf;
    // Without TMA this is the usual path, and worth unrolling.
    constexpr int kCopies = kStrips <= 2 && !kHasTma ? kStrips : 1;
#pragma unroll kCopies
    for (int i = 0; i < (by_tma ? 2 : kStrips); ++i) {
      const int columns = i == 0 ? acc.places[0].columns : acc.places[1].columns;
      if (by_tma && (columns <= 0 || columns % Strip::kColumns == 0)) continue;
      const int strip = by_tma ? i * kFirstHalf + columns / Strip::kColumns : i;
      if (const Place at = acc.place(strip); at.columns > 0)
        write_by_lanes(to.matrix, pick(acc.strips, strip), at);
    }
  }

  // `write` without its rarer cases. Returns whether it wrote.
  template <int kStrips>
  __device__ __forceinline__ bool write_if_usual(const Destination& to,
                                                 const WarpAccumulator<kStrips>& acc) {
    if (!takes_tma(to, acc) || !has_whole_fragments(acc)) return false;
    write_by_tma(to, acc);
    return true;
  }

  // Calls use(index, strip) with the matrix's values under each of the accumulator's strips.
  template <int kStrips, typename Use>
  __device__ __forceinline__ void read(const Matrix& from, const WarpAccumulator<kStrips>& under,
                                       Use&& use) {
    constexpr int kAtOnce = kStrips > 2 && kBuffers > 2 ? 4 : 2;
    if (from.dtype == DType::float32) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const Buffers buffers = acquire<2>();
        request(from, buffers, 2,
                [&](int fragment) { return fragment_of(under.place(strip), fragment); });
        receive<2>();
        use(strip, staging::unstage_floats(buffers[0], buffers[1]));
      }
      return;
    }
    const auto& [left, right] = under.places;
    const bool aligned = (left.column | left.columns | right.column | right.columns) % 8 == 0 &&
                         from.rows_aligned(16);
#pragma unroll
    for (int first = 0; first < kStrips; first += kAtOnce) {
      const int count = min(kAtOnce, kStrips - first);
      const Buffers buffers = acquire<kAtOnce>();
      if (aligned) [[likely]] {
        const char* const row = under.places[0].at_column(0, 0).address_in(from, 0, 0);
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const Place at = under.place(first + i);
          staging::for_each_vector(buffers[i], row + 2 * std::int64_t{at.column},
                                   2 * from.stride[kRowAxis], at.rows, 2 * at.columns, Request{});
        }
      } else {
        request(from, buffers, count, [&](int i) { return under.place(first + i); });
      }
      receive<kAtOnce>();
      with_16_bit(from.dtype, [&]<typename T>(T) {
#pragma unroll
        for (int i = 0; i < count; ++i) use(first + i, staging::unstage<T>(buffers[i]));
      });
    }
  }

  // Calls change(value, entry) for each of the lane's values, with its column's entry of a vector.
  template <int kStrips, typename Change>
  __device__ __forceinline__ void with_columns(WarpAccumulator<kStrips>& acc,
                                               const ColumnEntries<kStrips>& entries, DType dtype,
                                               Change&& change) {
    static_assert(kStrips * Strip::kColumns * sizeof(float) <= sizeof(StagingBuffer));
    auto* const staged = device::shared_pointer<float>(acquire<2>()[0]);
    release<2>();
    float* const mine = staged + device::slot_order(device::lane_index());
    device::dispatch_float(dtype, [&]<typename T>(std::type_identity<T>) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const std::uint32_t bits = entries.bits[strip];
        mine[strip * Strip::kColumns] = static_cast<float>(reinterpret_cast<const T&>(bits));
      }
    });
    __syncwarp();
#pragma unroll
    for (int fragment = 0; fragment < 2 * kStrips; ++fragment) {
      const auto columns = device::Columns::load(staged + fragment * kFragmentSize);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        change(acc.strips[fragment / 2].fragments[fragment % 2](i / 4, i % 4), columns.x[i % 4]);
    }
  }

  // Before the warp exits, or its buffers serve anything else.
  __device__ void finish() {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<0>();
  }

 private:
  // Buffers that follow each other in the ring.
  struct Buffers {
    std::uint32_t ring;
    int first;

    __device__ std::uint32_t operator[](int i) const {
      return ring + wrapped(first + i) * sizeof(StagingBuffer);
    }
  };

  __device__ static int wrapped(int index) { return index < kBuffers ? index : index - kBuffers; }

  // Each pair of buffers that is acquired closes one group of stores, so a count of groups tells
  // that it is free.
  template <int kCount>
  __device__ Buffers acquire() {
    if constexpr (kHasTma) device::tma::wait_for_store_reads<(kBuffers - kCount) / 2>();
    __syncwarp();
    const Buffers buffers{buffers_, next_};
    next_ = wrapped(next_ + kCount);
    return buffers;
  }

  template <int kCount>
  __device__ static void release() {
    if constexpr (kHasTma) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) device::tma::commit_stores();
    }
  }

  template <typename Visit>
  __device__ static void with_16_bit(DType dtype, Visit&& visit) {
    dtype == DType::bfloat16 ? visit(device::bf16{}) : visit(device::fp16{});
  }

  // Whether the last strip is half full, as in every tile whose width is an odd multiple of 16.
  template <int kStrips>
  __device__ static bool ends_in_half(const WarpAccumulator<kStrips>& acc) {
    return kStrips > 2 && acc.place(kStrips - 1).columns == kFragmentSize;
  }

  // Whether write_by_tma leaves nothing.
  template <int kStrips>
  __device__ static bool has_whole_fragments(const WarpAccumulator<kStrips>& acc) {
    const auto& [first, second] = acc.places;
    return (first.columns | (ends_in_half(acc) ? 0 : max(second.columns, 0))) % Strip::kColumns ==
           0;
  }

  __device__ static Place fragment_of(const Place& strip, int fragment) {
    return strip.at_column(strip.column + fragment * kFragmentSize,
                           strip.column + min(strip.columns, (fragment + 1) * kFragmentSize));
  }

  // TMA knows where the matrix ends, but not where a half, a tile or a group of rows does.
  template <int kStrips>
  __device__ static bool takes_tma(const Destination& to, const WarpAccumulator<kStrips>& acc) {
    const auto& [first, second] = acc.places;
    return kHasTma && to.has_map && (first.column | second.column) % 8 == 0 &&
           (first.rows == Strip::kRows || first.row + first.rows == to.rows);
  }

  template <typename T>
  __device__ static void write_directly(const Matrix& to, const AccFragment& fragment,
                                        const Place& at) {
    const auto packed = device::pack<T>(fragment);
    T* const corner =
        static_cast<T*>(to.data) + to.offset(at.batch[0], at.batch[1], at.row) + at.column;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Strip::Index first{i % 2, i / 2 * 2};
      device::store_if(first.row() < at.rows,
                       corner + first.row() * to.stride[kRowAxis] + first.column(), packed.x[i]);
    }
  }

  // The strips that are full, and a last one that is half full.
  template <int kStrips>
  __device__ __forceinline__ void write_by_tma(const Destination& to,
                                               const WarpAccumulator<kStrips>& acc) {
    if constexpr (kHasTma) {
      with_16_bit(to.matrix.dtype, [&]<typename T>(T) {
#pragma unroll
        for (int first = 0; first < kStrips; first += 2) write_pair<T>(to, acc, first);
        if (ends_in_half(acc))
          write_directly<T>(to.matrix, acc.strips[kStrips - 1].fragments[0],
                            acc.place(kStrips - 1));
      });
    }
  }

  // A warp waits while TMA's short queue is full, so two strips side by side go as one box.
  template <typename T, int kStrips>
  __device__ __forceinline__ void write_pair(const Destination& to,
                                             const WarpAccumulator<kStrips>& acc, int first) {
    const Place at[] = {acc.place(first), acc.place(first + 1)};
    const bool full[] = {at[0].columns == Strip::kColumns,
                         first + 1 < kStrips && at[1].columns == Strip::kColumns};
    if (!full[0] && !full[1]) return;
    const bool joined = full[0] && full[1] && at[1].column == at[0].column + Strip::kColumns;
    const std::uint32_t pair = acquire<2>()[0];
#pragma unroll
    for (int i = 0; i < min(2, kStrips - first); ++i)
      staging::stage_in_pair<T>(acc.strips[first + i], pair, i, joined);
    device::fence_async_proxy();
    __syncwarp();
    const auto store = [&](const CUtensorMap& map, int i) {
      device::tma::store(map, {{at[i].batch[0], at[i].batch[1], at[i].row, at[i].column}},
                         pair + i * sizeof(StagingBuffer));
    };
    if (device::elect_one()) {
      if (full[0]) store(to.maps[joined], 0);
      if (full[1] && !joined) store(to.maps[0], 1);
    }
    release<2>();
  }

  __device__ __forceinline__ void write_by_lanes(const Matrix& to, const Strip& strip,
                                                 const Place& at) {
    const Buffers buffers = acquire<2>();
    release<2>();
    const bool wide = to.dtype == DType::float32;
    if (wide) {
      staging::stage_floats(strip, buffers[0], buffers[1]);
    } else {
      with_16_bit(to.dtype, [&]<typename T>(T) { staging::stage<T, kHasTma>(strip, buffers[0]); });
    }
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < (wide ? 2 : 1); ++i) {
      staging::traverse(
          buffers[i], to, wide ? fragment_of(at, i) : at,
          [](std::uint32_t shared, char* global) {
            *reinterpret_cast<uint4*>(global) = *device::shared_pointer<uint4>(shared);
          },
          [](std::uint16_t shared, std::uint16_t& global) { global = shared; });
    }
  }

  struct Request {
    __device__ void operator()(std::uint32_t shared, const char* global) const {
      device::cp_async::copy<16>(shared, global);
    }
  };

  template <typename PlaceOf>
  __device__ static void request(const Matrix& from, Buffers buffers, int count,
                                 PlaceOf&& place_of) {
#pragma unroll 1
    for (int i = 0; i < count; ++i)
      staging::traverse(buffers[i], from, place_of(i), Request{},
                        [](std::uint16_t& shared, std::uint16_t global) { shared = global; });
  }

  template <int kCount>
  __device__ static void receive() {
    release<kCount>();
    device::cp_async::wait_all();
    __syncwarp();
  }

  std::uint32_t buffers_;
  int next_ = 0;
};

}  // namespace merganser::matmul
