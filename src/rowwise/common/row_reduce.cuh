#pragma once

#include "core/variant.h"
#include "device/reduce.cuh"
#include "device/sm90/cluster.cuh"
#include "rowwise/common/config.h"

// All-reduce of a row's statistic: warp shuffles, then shared memory, then distributed shared
// memory within a cluster.
//
// A statistic is a struct of floats. Its default value is that of no elements, and `a + b` is that
// of both sets, with the same bits as `b + a`.
namespace merganser::rowwise {

// The simplest statistic.
template <int kCount>
struct Sums {
  float values[kCount]{};

  __device__ Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.values[i] += values[i];
    return other;
  }
};

// On Tier::sm90 a group is a cluster of blocks, and on Tier::sm80 a block or part of a warp.
template <Tier kTier>
class RowReduce {
 public:
  // By every thread of the block.
  __device__ explicit RowReduce(const RowConfig& config) : config_(config) {
    if constexpr (kTier == Tier::sm90) {
      if (threadIdx.x < 2) shared().full[threadIdx.x].init(1);
      __syncwarp();
      device::cluster::arrive();
    }
  }

  // Of this block in its group. Cluster sizes are powers of two.
  [[nodiscard]] __device__ int rank() const {
    return kTier == Tier::sm90 ? static_cast<int>(blockIdx.x) & (config_.blocks - 1) : 0;
  }

  // The whole row's statistic, with the same bits in every thread. By every thread of the block.
  template <typename Statistic>
  __device__ Statistic all_reduce(Statistic value) {
    static_assert(sizeof(Statistic) * kMaxPartials <= sizeof(Partials));
    value = device::warp_sum(value, min(config_.threads, kWarpSize));
    if (config_.threads <= kWarpSize && kTier != Tier::sm90) return value;

    // The partials are double-buffered, so one barrier per reduction is enough.
    auto* partials = reinterpret_cast<Statistic*>(shared().warps[round_ % 2]);
    if (device::lane_index() == 0) partials[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = reduce_partials(partials, config_.threads / kWarpSize);
    if constexpr (kTier == Tier::sm90) value = reduce_cluster(value);
    ++round_;
    return value;
  }

 private:
  static constexpr int kMaxPartials = 16;
  static_assert(kMaxPartials >= kMaxBlockThreads / kWarpSize && kMaxPartials >= kMaxClusterBlocks);
  using Partials = float[kMaxPartials * 5];

  struct Shared {
    device::Mbarrier<> full[2];
    Partials warps[2];
    Partials blocks[2];
  };

  __device__ static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  template <typename Statistic>
  __device__ static Statistic reduce_partials(const Statistic* partials, int count) {
    const int lanes = 1 << (32 - __clz(count - 1));
    const int index = device::lane_index() & (lanes - 1);
    return device::warp_sum(index < count ? partials[index] : Statistic{}, lanes);
  }

  // Each block sends its partial to every block. None can exit early, because each waits for all
  // that is sent to it.
  template <typename Statistic>
  __device__ Statistic reduce_cluster(const Statistic& value) {
    constexpr int kFloats = sizeof(Statistic) / sizeof(float);
    if (round_ == 0) device::cluster::wait();
    auto& full = shared().full[round_ % 2];
    float* partials = shared().blocks[round_ % 2];
    if (threadIdx.x < kWarpSize) {
      if (device::lane_index() < config_.blocks) {
        const std::uint32_t barrier = full.expect_tx(sizeof(Statistic));
#pragma unroll
        for (int i = 0; i < kFloats; ++i) {
          device::cluster::send(reinterpret_cast<const float*>(&value)[i],
                                partials + rank() * kFloats + i, barrier, device::lane_index());
        }
      }
      full.arrive();
    }
    full.wait(device::Phase{round_ / 2 % 2});
    return reduce_partials(reinterpret_cast<const Statistic*>(partials), config_.blocks);
  }

  const RowConfig& config_;
  unsigned round_ = 0;
};

}  // namespace merganser::rowwise
