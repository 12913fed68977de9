#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/paged/gather.cuh"
#include "attention/paged/hopper/block.cuh"
#include "device/global_memory.cuh"

namespace merganser::attention::paged::hopper {

// A warp of the warpgroup that fills the ring with keys and values in turn. It has a quarter of the
// rows of each, and runs on from one piece to the next without waiting for the consumers.
template <typename T, int kSize>
class Producer {
  using B = Block<kSize>;

 public:
  __device__ Producer(const Parameters& parameters, B::Shared& shared, int warp)
      : p_(parameters), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    TaskCursor tasks(shared_.tasks);
#pragma unroll 1
    for (device::Lap lap;; lap = lap.next(), tasks.advance()) {
      Task& task = *tasks;
      if (warp_ == kGroupWarps - 1 && device::elect_one()) plan(task);
      __syncwarp();
      task.planned.wait(tasks.lap());
      if (task.steps == 0) break;
      load(task, lap);
    }
    device::async_copy::wait_all();
#pragma unroll 1
    while (waiting_ > 0) widen_oldest();
  }

 private:
  static constexpr int kWarpKeys = B::kKeys / kGroupWarps;
  static constexpr int kArrivalBytes = B::kKeys * kSize;

  __device__ __forceinline__ void plan(Task& task) const {
    const bool found = shared_.walk.next(p_.problem, p_.plan, task.piece);
    task.steps = found ? max(task.piece.blocks.size(), 1) : 0;
    task.planned.signal();
  }

  __device__ __forceinline__ void load(const Task& task, device::Lap lap) {
    const Problem& problem = p_.problem;
    const int own =
        p_.float8 ? row_to_find<kWarpKeys, kSize>() : row_to_find<kWarpKeys, 2 * kSize>();
    KeyFinder<B::kKeys> finder(problem, task.piece, warp_ * kWarpKeys + own);
    if (const T* query = own_query(task.piece)) {
#pragma unroll
      for (int i = 0; i < kSize; i += 64) device::prefetch_to_l2(query + i, i < problem.key_size);
    }
#pragma unroll 1
    for (int step = 0; step < task.steps; ++step) {
      const KeyRows rows = finder.next(p_.float8 ? 1 : 2);
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const std::uint64_t row = i == 0 ? rows.key : rows.value;
        const int size = i == 0 ? problem.key_size : problem.value_size;
        if (p_.float8) {
          load_float8(row, size);
        } else {
          load_16_bits(row, size);
        }
      }
      // Their buffer is the last to come free.
      if (step == 0) load_queries(task.piece, lap);
    }
  }

  template <int kWarpRows, int kMatrixRows>
  __device__ __forceinline__ void gather(device::SwizzledMatrix<kMatrixRows>* matrices,
                                         std::uint64_t own_row, int size) const {
    const std::uint32_t own = device::shared_address(matrices) + warp_ * kWarpRows * 128;
    gather_rows<kWarpRows, 2 * kSize, Placement::swizzled(kMatrixRows)>(own, own_row, 2 * size);
  }

  // Null for a row past the piece's last.
  [[nodiscard]] __device__ const T* own_query(const Piece& piece) const {
    const int row = warp_ * kWarpSize + row_to_find<kWarpSize, 2 * kSize>();
    const auto [token, head] = piece.place(p_.problem, row);
    return row < piece.rows ? p_.problem.q.at<T>(piece.request.batch, token, head) : nullptr;
  }

  __device__ __forceinline__ void load_queries(const Piece& piece, device::Lap lap) {
    // The consumers hold the last piece's queries until they have had its keys. So only its last
    // values and this piece's first step may stay in the queue.
    constexpr int kMayWait = 3;
    if constexpr (B::kArrivals - 1 > kMayWait) {
      if (waiting_ > kMayWait) device::async_copy::wait<kMayWait>();
#pragma unroll 1
      while (waiting_ > kMayWait) widen_oldest();
    }
    const T* query = own_query(piece);
    Signal& signal = shared_.query_signals[warp_ * kWarpSize / kGroupRows];
    signal.emptied.wait(lap.previous());
    gather<kWarpSize>(shared_.queries, query ? __cvta_generic_to_global(query) : kNoRow,
                      p_.problem.key_size);
    signal.filled.arrive_after_copies();
  }

  __device__ __forceinline__ void load_16_bits(std::uint64_t own_row, int size) {
    Signal& signal = shared_.signals[slot_.index];
    signal.emptied.wait(slot_.lap.previous());
    gather<kWarpKeys>(shared_.ring[slot_.index], own_row, size);
    signal.filled.arrive_after_copies();
    slot_.advance(p_.slots);
  }

  // Float8 rows arrive in a queue of the warp's own, and go from there to the ring.
  __device__ __forceinline__ void load_float8(std::uint64_t own_row, int size) {
    const int newest = oldest_ + waiting_;
    const std::uint32_t rows = arrival(newest < B::kArrivals ? newest : newest - B::kArrivals);
    gather_rows<kWarpKeys, kSize, Placement{kSize}>(rows, own_row, size);
    device::async_copy::commit();
    if (++waiting_ < B::kArrivals) return;
    device::async_copy::wait<B::kArrivals - 1>();
    widen_oldest();
  }

  [[nodiscard]] __device__ std::uint32_t arrival(int index) const {
    return device::shared_address(shared_.ring[B::kFloat8Slots]) + index * kArrivalBytes +
           warp_ * kWarpKeys * kSize;
  }

  __device__ __forceinline__ void widen_oldest() {
    constexpr int kRowLanes = kSize / 8;
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    constexpr int kBatch = 8;  // loads in flight
    const unsigned lane = device::lane_index();
    const auto* from = device::shared_pointer<const uint2>(arrival(oldest_)) + lane;
    const std::uint32_t to =
        device::shared_address(shared_.ring[slot_.index]) + warp_ * kWarpKeys * 128;
    Signal& signal = shared_.signals[slot_.index];
    signal.emptied.wait(slot_.lap.previous());
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kWarpKeys; first += kBatch * kRowsAtOnce) {
      uint2 bytes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) bytes[i] = from[first * kRowLanes + i * kWarpSize];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        constexpr Placement kTo = Placement::swizzled(B::kKeys);
        const int row = i * kRowsAtOnce;
        const std::uint32_t address =
            to + kTo.offset(lane / kRowLanes + row % 8, lane % kRowLanes * 16) +
            (first + row / 8 * 8) * kTo.row_pitch;
        *device::shared_pointer<uint4>(address) = {widened<0>(bytes[i].x), widened<1>(bytes[i].x),
                                                   widened<0>(bytes[i].y), widened<1>(bytes[i].y)};
      }
    }
    __syncwarp();
    signal.filled.signal();
    slot_.advance(p_.slots);
    oldest_ = oldest_ + 1 == B::kArrivals ? 0 : oldest_ + 1;
    --waiting_;
  }

  // Two of a word's four float8 numbers, as T.
  template <int kPair>
  __device__ static std::uint32_t widened(std::uint32_t word) {
    std::uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<std::uint16_t>(word >> 16 * kPair)));
    if constexpr (std::is_same_v<T, device::bf16>) {
      // Nothing needs rounding.
      const float2 numbers = device::unpack<device::fp16>(pair);
      pair = __byte_perm(__float_as_uint(numbers.x), __float_as_uint(numbers.y), 0x7632);
    }
    return pair;
  }

  const Parameters& p_;
  B::Shared& shared_;
  int warp_;
  Slot slot_;
  int oldest_ = 0;   // in the queue of float8 rows
  int waiting_ = 0;  // matrices in it
};

}  // namespace merganser::attention::paged::hopper
