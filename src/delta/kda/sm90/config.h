#pragma once

#include "delta/kda/schedule.h"

// The shapes, warps and register budgets of the sm90 kernel.
namespace merganser::delta::kda::sm90 {

inline constexpr int kHeadSize = 128;
inline constexpr int kSlices = kHeadSize / 16;  // of 16 channels
inline constexpr int kBoxChannels = 64;         // of one TMA load
inline constexpr int kBoxes = kHeadSize / kBoxChannels;
inline constexpr int kBoxBytes = kChunk * kBoxChannels * 2;

template <Rule kRule>
inline constexpr int kStages = kRule == Rule::kda ? 6 : 7;

inline constexpr int kConsumerWarps = 8;
inline constexpr int kPrepareWarps = 4;
inline constexpr int kProducerWarps = 4;
inline constexpr int kThreads = (kConsumerWarps + kPrepareWarps + kProducerWarps) * kWarpSize;

inline constexpr int kRegistersAtLaunch = 128;
// kFastGates says that KDA's gates may pass the floor. The code for those takes registers from the
// consumers, whose chain a short sequence waits for.
template <Rule kRule, bool kFastGates>
struct Registers {
  static constexpr int kConsumer = kRule != Rule::kda ? 168 : kFastGates ? 152 : 160;
  static constexpr int kProducer = kFastGates ? 64 : 56;
  static constexpr int kPrepare = 4 * kRegistersAtLaunch - 2 * kConsumer - kProducer;
};

}  // namespace merganser::delta::kda::sm90
