#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/common/softmax.cuh"
#include "attention/paged/scheduler.cuh"
#include "device/fragment.cuh"

namespace merganser::attention::paged::sm80 {

using device::kFragmentSize;

// One thread runs the scheduler, a work tile ahead. In shared memory it costs the others no
// registers.
struct WorkBuffer {
  TileScheduler scheduler;
  KvSplit work_tiles[2];
  bool found[2];

  // By the whole block, which must then synchronise.
  __device__ void start(const Problem& problem, const Plan& plan, int worker, int member) {
    if (device::warp_index() != 0) return;
    const TileScheduler own = make_scheduler(problem, plan, worker, From::first_unit, member);
    if (threadIdx.x == 0) scheduler = own;
    find(problem, plan, 0);
  }

  __device__ void find(const Problem& problem, const Plan& plan, int index) {
    if (threadIdx.x != 0) return;
    TileScheduler own = scheduler;
    KvSplit work;
    found[index] = own.next(problem, plan, work);
    work_tiles[index] = work;
    scheduler = own;
  }
};

// How a thread block holds a tile. Heads may be smaller than kKeySize, and are padded with zeros.
//
// A *row group* of warps has 16 rows. Each of its warps has at most 144 of their channels, which
// keeps Q and the accumulator in registers.
//
// With kIsShort it is for sm90/short_kernel.cu: tiles have at most 16 rows, and stages fill a
// Hopper's shared memory.
template <typename Query, bool kIsFloat8, int kSize, bool kIsShort = false>
struct Config {
  using T = Query;
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr bool kShort = kIsShort;
  static constexpr bool kLatent = kSize == kLatentKeySize;
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = kLatent ? kLatentValueSize : kSize;

  static constexpr int kRowGroupWarps = std::max(kValueSize / 128, 1);
  static constexpr int kRowGroups = kRowGroupWarps == 1 ? 4 : 2;
  static constexpr int kWarps = kRowGroups * kRowGroupWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kRowGroups * kFragmentSize;
  static constexpr int kKeys = kRowGroups * kFragmentSize;  // of a block
  static constexpr int kKeyFragments = kKeySize / kRowGroupWarps / kFragmentSize;
  static constexpr int kValueFragments = kValueSize / kRowGroupWarps / kFragmentSize;

  static constexpr int kElementBytes = kFloat8 ? 1 : 2;
  static constexpr int kRowBytes = kKeySize * kElementBytes;
  // The padding sends eight consecutive rows to different banks.
  static constexpr int kPitch = kRowBytes + 16;
  static constexpr int kValueOffset = kLatent ? 0 : kKeys * kPitch;
  static constexpr int kStageBytes = kValueOffset + kKeys * kPitch;

  // Where a row group's warps reduce their partial scores.
  static constexpr int kReducedFragments = kRowGroupWarps > 1 ? kWarps * kRowGroups : 0;
  static constexpr int kReduceBytes =
      kReducedFragments * kFragmentSize * kFragmentSize * sizeof(float);

  // Two thread blocks share an SM where they fit, so that one streams while one starts or ends.
  static constexpr int kBlocksPerSm = kLatent ? 1 : 2;
  static constexpr int kMostBytes = (kShort ? 112 : 75) << 10;
  static constexpr int kStages =
      std::clamp((kMostBytes - kReduceBytes) / kStageBytes, 2, kShort ? 5 : 4);

  // A row's attention over its row group's keys, for the epilogue. Its size staggers the banks.
  struct alignas(32) Result {
    float values[kValueSize];
    SoftmaxStats stats;
  };

  struct SharedStorage {
    union {
      alignas(16) std::uint8_t stages[kStages][kStageBytes];
      Result results[kRows];
    };
    float4 reduce_buffer[std::max<int>(kReduceBytes / sizeof(float4), 1)];
    WorkBuffer work_buffer;
  };
};

}  // namespace merganser::attention::paged::sm80
