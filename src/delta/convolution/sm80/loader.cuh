#pragma once

#include <algorithm>
#include <cstdint>

#include "delta/convolution/problem.h"
#include "delta/convolution/sm80/vector.cuh"
#include "device/launch.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/warp.cuh"

// A thread's segment: which rows and channels it has, and the loads that go ahead of it.
namespace merganser::delta::convolution::sm80 {

inline constexpr int kThreads = 128;

struct Segment {
  int index;
  int begin;
  int end;
  int channel;  // the thread's first
};

// A warp stays within one segment, so that its lanes meet the same boundaries.
struct Grid {
  int segments;
  int segment_length;
  int warps_per_segment;

  // One wave: long segments load the filter and read their neighbours' tokens least often.
  static Grid filling(const Context& context, int blocks_per_multiprocessor,
                      const WholeSequences& p, int channels_per_thread, int max_segments) {
    const int blocks = device_info(context.device).multiprocessors * blocks_per_multiprocessor;
    const int warps_per_segment = ceil_div(p.channels, kWarpSize * channels_per_thread);
    const int segments =
        std::clamp(blocks * (kThreads / kWarpSize) / warps_per_segment, 1, max_segments);
    return {segments, ceil_div(p.rows(), segments), warps_per_segment};
  }

  [[nodiscard]] device::LaunchShape shape() const {
    return {.blocks = dim3(ceil_div(segments * warps_per_segment, kThreads / kWarpSize)),
            .threads = dim3(kThreads)};
  }

  // This thread's. If it has none, the index or the channel is out of range.
  template <int kChannels>
  __device__ Segment segment(int rows) const {
    const int thread = blockIdx.x * kThreads + threadIdx.x;
    const int index = thread / (warps_per_segment * kWarpSize);
    const auto row = [&](std::int64_t segment) {
      return min(segment * segment_length, std::int64_t{rows});
    };
    return {index, static_cast<int>(row(index)), static_cast<int>(row(index + 1)),
            thread % (warps_per_segment * kWarpSize) * kChannels};
  }
};

// Each warp looks at them all, since no thread may trust one while another is bad.
__device__ inline bool boundaries_are_bad(const WholeSequences& p) {
  return p.cu_seqlens &&
         __any_sync(device::kAllLanes, p.has_bad_boundary(device::lane_index(), kWarpSize));
}

// A multistage cp.async pipeline that brings a thread its vectors of some tensors row by row. They
// wait in shared memory, which costs no registers. A thread reads only what it copied itself, so
// there is no barrier.
template <typename T, int kChannels, int kTensors>
class RowPipeline {
 public:
  static constexpr int kStages = 8;
  using Storage = ChannelVector<T, kChannels>[kStages][kTensors][kThreads];

  struct Row {
    Floats<kChannels> of[kTensors];
  };

  __device__ RowPipeline(Storage& storage, const View<3> (&tensors)[kTensors], int tokens,
                         int begin, int end, int channel)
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
    for (int i = 0; i < kStages - 1; ++i) request();
  }

  __device__ Row pop() {
    request();  // into the stage that the last call read
    device::cp_async::wait<kStages - 1>();
    Row row;
#pragma unroll
    for (int i = 0; i < kTensors; ++i) {
      const ChannelVector<T, kChannels> vector = storage_[stage_][i][threadIdx.x];
      row.of[i] = vector.floats();
    }
    return row;
  }

 private:
  struct Source {
    const T* address;
    std::int64_t to_next_token;
    std::int64_t to_next_batch;
  };

  __device__ static void copy(ChannelVector<T, kChannels>& stage, const T* address) {
    if constexpr (sizeof(stage) == kVectorBytes) {
      device::cp_async::copy<kVectorBytes>(device::shared_address(&stage), address);
    } else {
      stage = load_vector<kChannels>(address);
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
      if (wanted) copy(storage_[stage_][i][threadIdx.x], source.address);
      source.address += ends_batch ? source.to_next_batch : source.to_next_token;
    }
    device::cp_async::commit();
    stage_ = (stage_ + 1) % kStages;
  }

  Storage& storage_;
  Source sources_[kTensors];
  int tokens_;
  int token_;
  int unrequested_;
  unsigned stage_ = 0;  // the next to be filled, which is also the oldest
};

}  // namespace merganser::delta::convolution::sm80
