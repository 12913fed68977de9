#pragma once

#include "core/variant.h"
#include "device/cluster.cuh"
#include "rowwise/teams.h"

// How a team agrees on a row's statistic: by shuffles, then through shared memory, then between the
// blocks of a cluster.
//
// A statistic is a struct of floats. Its default value is that of no elements, and `a + b` is that
// of both sets, with the same bits as `b + a`.
namespace merganser::rowwise {

// The simplest statistic.
template <int kCount>
struct Sums {
  float of[kCount]{};

  __device__ Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.of[i] += of[i];
    return other;
  }
};

// On Tier::sm90 a team is a cluster of blocks, and on Tier::sm80 a block or part of a warp.
template <Tier kTier>
class Exchange {
 public:
  // By every thread of the block.
  __device__ explicit Exchange(const Teams& teams) : teams_(teams) {
    if constexpr (kTier == Tier::sm90) {
      if (threadIdx.x < 2) shared().received[threadIdx.x].init(1);
      __syncwarp();
      device::cluster::arrive();
    }
  }

  // Of this block in its team. Cluster sizes are powers of two.
  [[nodiscard]] __device__ int rank() const {
    return kTier == Tier::sm90 ? static_cast<int>(blockIdx.x) & (teams_.blocks - 1) : 0;
  }

  // The whole row's statistic, with the same bits in every thread. By every thread of the block.
  template <typename Statistic>
  __device__ Statistic sum(Statistic value) {
    static_assert(sizeof(Statistic) * kSlots <= sizeof(Slots));
    value = sum_lanes(value, min(teams_.threads, kWarpSize));
    if (teams_.threads <= kWarpSize && kTier != Tier::sm90) return value;

    // Two sets of slots take turns, so that one barrier for each sum is enough.
    auto* slots = reinterpret_cast<Statistic*>(shared().warps[sums_ % 2]);
    if (device::lane_index() == 0) slots[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = sum_slots(slots, teams_.threads / kWarpSize);
    if constexpr (kTier == Tier::sm90) value = sum_blocks(value);
    ++sums_;
    return value;
  }

 private:
  static constexpr int kSlots = 16;
  static_assert(kSlots >= kMaxBlockThreads / kWarpSize && kSlots >= kMaxClusterBlocks);
  using Slots = float[kSlots * 5];

  struct Shared {
    device::Handover<> received[2];
    Slots warps[2];
    Slots blocks[2];
  };

  __device__ static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  // Over groups of `lanes`, a power of two.
  template <typename Statistic>
  __device__ static Statistic sum_lanes(Statistic value, int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      Statistic other = value;
      for (float& x : reinterpret_cast<float (&)[sizeof(other) / sizeof(float)]>(other))
        x = __shfl_xor_sync(device::kAllLanes, x, distance);
      value = value + other;
    }
    return value;
  }

  template <typename Statistic>
  __device__ static Statistic sum_slots(const Statistic* slots, int count) {
    const int lanes = 1 << (32 - __clz(count - 1));
    const int slot = device::lane_index() & (lanes - 1);
    return sum_lanes(slot < count ? slots[slot] : Statistic{}, lanes);
  }

  // Each block sends its part to all. None can leave early, for each waits for all that is sent to
  // it.
  template <typename Statistic>
  __device__ Statistic sum_blocks(const Statistic& value) {
    constexpr int kFloats = sizeof(Statistic) / sizeof(float);
    if (sums_ == 0) device::cluster::wait();
    auto& received = shared().received[sums_ % 2];
    float* slots = shared().blocks[sums_ % 2];
    if (threadIdx.x < kWarpSize) {
      if (device::lane_index() < teams_.blocks) {
        const std::uint32_t barrier = received.expect_bytes(sizeof(Statistic));
#pragma unroll
        for (int i = 0; i < kFloats; ++i) {
          device::cluster::send(reinterpret_cast<const float*>(&value)[i],
                                slots + rank() * kFloats + i, barrier, device::lane_index());
        }
      }
      received.signal();
    }
    received.wait(device::Lap{sums_ / 2 % 2});
    return sum_slots(reinterpret_cast<const Statistic*>(slots), teams_.blocks);
  }

  const Teams& teams_;
  unsigned sums_ = 0;
};

}  // namespace merganser::rowwise
