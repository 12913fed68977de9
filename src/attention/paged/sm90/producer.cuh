#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/paged/gather.cuh"
#include "attention/paged/sm90/config.cuh"
#include "device/global_memory.cuh"
#include "gemm/formats/decode.cuh"

namespace merganser::attention::paged::sm90 {

// A warp of the producer warpgroup, which fills the stages with K and V alternately. It has a
// quarter of the rows of each, and runs on from one work tile to the next without waiting for the
// consumers.
template <typename T, int kSize>
class Producer {
  using C = Config<kSize>;

 public:
  __device__ Producer(const Parameters& parameters, C::SharedStorage& shared, int warp)
      : p_(parameters), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run() {
    WorkQueue::Cursor queue(shared_.work_queue);
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      if (warp_ == kWarpgroupWarps - 1 && device::elect_one()) schedule(queue);
      __syncwarp();
      const WorkTile& tile = queue.pop();
      if (tile.steps == 0) break;
      load(tile, phase);
    }
    device::cp_async::wait_all();
#pragma unroll 1
    while (staged_ > 0) widen_oldest();
  }

 private:
  static constexpr int kWarpKeys = C::kKeys / kWarpgroupWarps;
  static constexpr int kStagingBytes = C::kKeys * kSize;

  __device__ __forceinline__ void schedule(WorkQueue::Cursor queue) const {
    queue.emplace([&](WorkTile& tile) {
      const bool found = shared_.scheduler.next(p_.problem, p_.plan, tile.split);
      tile.steps = found ? max(tile.split.blocks.size(), 1) : 0;
    });
  }

  __device__ __forceinline__ void load(const WorkTile& tile, device::Phase phase) {
    const Problem& problem = p_.problem;
    const int own = p_.float8 ? lookup_row<kWarpKeys, kSize>() : lookup_row<kWarpKeys, 2 * kSize>();
    PagedKvIterator<C::kKeys> kv(problem, tile.split, warp_ * kWarpKeys + own);
    if (const T* query = own_query(tile.split)) {
#pragma unroll
      for (int i = 0; i < kSize; i += 64) device::prefetch_to_l2(query + i, i < problem.key_size);
    }
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const KeyRows rows = kv.next(p_.float8 ? 1 : 2);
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
      if (step == 0) load_queries(tile.split, phase);
    }
  }

  template <int kWarpRows, int kMatrixRows>
  __device__ __forceinline__ void gather(device::SwizzledMatrix<kMatrixRows>* matrices,
                                         std::uint64_t own_row, int size) const {
    const std::uint32_t own = device::shared_address(matrices) + warp_ * kWarpRows * 128;
    gather_rows<kWarpRows, 2 * kSize, SmemLayout::swizzled(kMatrixRows)>(own, own_row, 2 * size);
  }

  // Null for a row past the tile's last.
  [[nodiscard]] __device__ const T* own_query(const KvSplit& work) const {
    const int row = warp_ * kWarpSize + lookup_row<kWarpSize, 2 * kSize>();
    const auto [token, head] = work.token_head(p_.problem, row);
    return row < work.rows ? p_.problem.q.at<T>(work.request.batch, token, head) : nullptr;
  }

  __device__ __forceinline__ void load_queries(const KvSplit& work, device::Phase phase) {
    // The consumers hold the last work tile's Q until they have had its keys. So only its last V
    // and this one's first step may stay in the staging buffers.
    constexpr int kMaxStaged = 3;
    if constexpr (C::kStagingBuffers - 1 > kMaxStaged) {
      if (staged_ > kMaxStaged) device::cp_async::wait<kMaxStaged>();
#pragma unroll 1
      while (staged_ > kMaxStaged) widen_oldest();
    }
    const T* query = own_query(work);
    device::StageBarriers<>& barriers = shared_.q_pipeline[warp_ * kWarpSize / kWarpgroupRows];
    barriers.producer_acquire(phase);
    gather<kWarpSize>(shared_.queries, query ? __cvta_generic_to_global(query) : kNoRow,
                      p_.problem.key_size);
    barriers.full.arrive_after_cp_async();
  }

  __device__ __forceinline__ void load_16_bits(std::uint64_t own_row, int size) {
    device::StageBarriers<>& barriers = shared_.kv_pipeline[kv_state_.index];
    barriers.producer_acquire(kv_state_.phase);
    gather<kWarpKeys>(shared_.kv[kv_state_.index], own_row, size);
    barriers.full.arrive_after_cp_async();
    kv_state_.advance(p_.stages);
  }

  // Float8 rows land in staging buffers of the warp's own, and are widened from there into a stage.
  __device__ __forceinline__ void load_float8(std::uint64_t own_row, int size) {
    const int newest = oldest_ + staged_;
    const std::uint32_t rows =
        staging_buffer(newest < C::kStagingBuffers ? newest : newest - C::kStagingBuffers);
    gather_rows<kWarpKeys, kSize, SmemLayout{kSize}>(rows, own_row, size);
    device::cp_async::commit();
    if (++staged_ < C::kStagingBuffers) return;
    device::cp_async::wait<C::kStagingBuffers - 1>();
    widen_oldest();
  }

  [[nodiscard]] __device__ std::uint32_t staging_buffer(int index) const {
    return device::shared_address(shared_.kv[C::kFloat8Stages]) + index * kStagingBytes +
           warp_ * kWarpKeys * kSize;
  }

  __device__ __forceinline__ void widen_oldest() {
    constexpr int kRowLanes = kSize / 8;
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    constexpr int kBatch = 8;  // loads in flight
    const unsigned lane = device::lane_index();
    const auto* from = device::shared_pointer<const uint2>(staging_buffer(oldest_)) + lane;
    const std::uint32_t to =
        device::shared_address(shared_.kv[kv_state_.index]) + warp_ * kWarpKeys * 128;
    device::StageBarriers<>& barriers = shared_.kv_pipeline[kv_state_.index];
    barriers.producer_acquire(kv_state_.phase);
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kWarpKeys; first += kBatch * kRowsAtOnce) {
      uint2 bytes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) bytes[i] = from[first * kRowLanes + i * kWarpSize];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        constexpr SmemLayout kTo = SmemLayout::swizzled(C::kKeys);
        const int row = i * kRowsAtOnce;
        const std::uint32_t address =
            to + kTo.offset(lane / kRowLanes + row % 8, lane % kRowLanes * 16) +
            (first + row / 8 * 8) * kTo.row_pitch;
        *device::shared_pointer<uint4>(address) = {widened<0>(bytes[i].x), widened<1>(bytes[i].x),
                                                   widened<0>(bytes[i].y), widened<1>(bytes[i].y)};
      }
    }
    __syncwarp();
    barriers.full.arrive();
    kv_state_.advance(p_.stages);
    oldest_ = oldest_ + 1 == C::kStagingBuffers ? 0 : oldest_ + 1;
    --staged_;
  }

  // Two of a word's four float8 numbers, as T.
  template <int kPair>
  __device__ static std::uint32_t widened(std::uint32_t word) {
    return matmul::quantized::bits_in(matmul::quantized::from_e4m3<T>(word >> 16 * kPair));
  }

  const Parameters& p_;
  C::SharedStorage& shared_;
  int warp_;
  KvState kv_state_;
  int oldest_ = 0;  // of the staging buffers
  int staged_ = 0;  // matrices in them
};

}  // namespace merganser::attention::paged::sm90
