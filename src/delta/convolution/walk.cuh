#pragma once

#include <algorithm>
#include <cstdint>

#include "delta/convolution/piece.cuh"
#include "delta/convolution/problem.h"
#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"

// A thread's way along its run: which rows and channels it has, and the loads that go ahead of it.
namespace merganser::delta::convolution {

inline constexpr int kThreads = 128;

struct Run {
  int index;
  int begin;
  int end;
  int channel;  // the thread's first
};

// A warp stays within one run, so that its lanes meet the same boundaries.
struct Grid {
  int runs;
  int run_length;
  int warps_per_run;

  // One wave: long runs load the filter and read their neighbours' tokens least often.
  static Grid filling(const Context& context, int blocks_per_multiprocessor,
                      const WholeSequences& p, int channels_per_thread, int most_runs) {
    const int blocks = device_info(context.device).multiprocessors * blocks_per_multiprocessor;
    const int warps_per_run = ceil_div(p.channels, kWarpSize * channels_per_thread);
    const int runs = std::clamp(blocks * (kThreads / kWarpSize) / warps_per_run, 1, most_runs);
    return {runs, ceil_div(p.rows(), runs), warps_per_run};
  }

  [[nodiscard]] device::LaunchShape shape() const {
    return {.blocks = dim3(ceil_div(runs * warps_per_run, kThreads / kWarpSize)),
            .threads = dim3(kThreads)};
  }

  // This thread's. If it has none, the index or the channel is out of range.
  template <int kChannels>
  __device__ Run run(int rows) const {
    const int thread = blockIdx.x * kThreads + threadIdx.x;
    const int index = thread / (warps_per_run * kWarpSize);
    const auto row = [&](std::int64_t run) { return min(run * run_length, std::int64_t{rows}); };
    return {index, static_cast<int>(row(index)), static_cast<int>(row(index + 1)),
            thread % (warps_per_run * kWarpSize) * kChannels};
  }
};

// Each warp looks at them all, since no thread may trust one while another is bad.
__device__ inline bool boundaries_are_bad(const WholeSequences& p) {
  return p.cu_seqlens &&
         __any_sync(device::kAllLanes, p.has_bad_boundary(device::lane_index(), kWarpSize));
}

// Hands a thread its pieces of some tensors row by row, with the next rows always on their way.
// They wait in shared memory, which costs no registers. A thread reads only what it copied itself,
// so there is no barrier.
template <typename T, int kChannels, int kTensors>
class RowQueue {
 public:
  static constexpr int kDepth = 8;
  using Storage = Piece<T, kChannels>[kDepth][kTensors][kThreads];

  struct Row {
    Floats<kChannels> of[kTensors];
  };

  __device__ RowQueue(Storage& storage, const View<3> (&tensors)[kTensors], int tokens, int begin,
                      int end, int channel)
      : storage_(storage), tokens_(tokens), unrequested_(end - begin) {
    const int batch = begin / max(tokens, 1);
    token_ = begin - batch * tokens;
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      const View<3>& tensor = tensors[i];
      sources_[i] = {tensor.at<T>(batch, token_, channel), tensor.offset(0, 1),
                     tensor.offset(1, 1 - tokens)};
    }
#pragma unroll 1
    for (int i = 0; i < kDepth - 1; ++i) request();
  }

  __device__ Row pop() {
    request();  // into the slot that the last call read
    device::async_copy::wait<kDepth - 1>();
    Row row;
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      const Piece<T, kChannels> piece = storage_[slot_][i][threadIdx.x];
      row.of[i] = piece.floats();
    }
    return row;
  }

 private:
  struct Source {
    const T* address;
    std::int64_t to_next_token;
    std::int64_t to_next_batch;
  };

  __device__ static void copy(Piece<T, kChannels>& slot, const T* address) {
    if constexpr (sizeof(slot) == kPieceBytes) {
      device::async_copy::start<kPieceBytes>(device::shared_address(&slot), address);
    } else {
      slot = load_piece<kChannels>(address);
    }
  }

  // Past the end it commits empty groups, so that a wait always means the same row.
  __device__ void request() {
    const bool wanted = unrequested_-- > 0;
    const bool ends_batch = ++token_ == tokens_;
    if (ends_batch) token_ = 0;
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      Source& source = sources_[i];
      if (wanted) copy(storage_[slot_][i][threadIdx.x], source.address);
      source.address += ends_batch ? source.to_next_batch : source.to_next_token;
    }
    device::async_copy::commit();
    slot_ = (slot_ + 1) % kDepth;
  }

  Storage& storage_;
  Source sources_[kTensors];
  int tokens_;
  int token_;
  int unrequested_;
  unsigned slot_ = 0;  // the next to be filled, which is also the oldest
};

}  // namespace merganser::delta::convolution
