#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged/schedule.h"
#include "device/tile.cuh"

namespace merganser::attention::paged::portable {

using device::kTile;

// One thread walks the schedule, a piece ahead. In shared memory it costs the others no registers.
struct Agenda {
  Walk walk;
  Piece pieces[2];
  bool found[2];

  __device__ void find(const Problem& problem, const Plan& plan, int turn) {
    if (threadIdx.x != 0) return;
    Walk own = walk;
    Piece piece;
    found[turn] = own.next(problem, plan, piece);
    pieces[turn] = piece;
    walk = own;
  }
};

// How a thread block holds a tile. Heads may be smaller than kKeySize, and are padded with zeros.
//
// A *team* of warps has 16 rows. Each of its warps has at most 144 of their channels, which keeps
// the queries and the sums in registers.
template <typename Query, bool kIsFloat8, int kSize>
struct Layout {
  using T = Query;
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr bool kLatent = kSize == kLatentKeySize;
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = kLatent ? kLatentValueSize : kSize;

  static constexpr int kTeamWarps = std::max(kValueSize / 128, 1);
  static constexpr int kTeams = kTeamWarps == 1 ? 4 : 2;
  static constexpr int kWarps = kTeams * kTeamWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRows = kTeams * kTile;
  static constexpr int kKeys = kTeams * kTile;  // of a block
  static constexpr int kKeyTiles = kKeySize / kTeamWarps / kTile;
  static constexpr int kValueTiles = kValueSize / kTeamWarps / kTile;

  static constexpr int kElementBytes = kFloat8 ? 1 : 2;
  static constexpr int kRowBytes = kKeySize * kElementBytes;
  // The padding sends eight consecutive rows to different banks.
  static constexpr int kPitch = kRowBytes + 16;
  static constexpr int kValueOffset = kLatent ? 0 : kKeys * kPitch;
  static constexpr int kStageBytes = kValueOffset + kKeys * kPitch;

  // Where a team's warps add up their shares of the scores.
  static constexpr int kExchangedTiles = kTeamWarps > 1 ? kWarps * kTeams : 0;
  static constexpr int kExchangeBytes = kExchangedTiles * kTile * kTile * sizeof(float);

  // Two thread blocks share an SM where they fit, so that one streams while one starts or ends.
  static constexpr int kBlocksPerSm = kLatent ? 1 : 2;
  static constexpr int kMostBytes = 75 << 10;
  static constexpr int kStages = std::clamp((kMostBytes - kExchangeBytes) / kStageBytes, 2, 4);

  // Each team's attention over its keys, on the way out.
  struct Results {
    float values[kRows][kValueSize + 8];
    RowTotal totals[kRows];
  };

  struct Storage {
    union {
      alignas(16) std::uint8_t stages[kStages][kStageBytes];
      Results results;
    };
    float4 exchange[std::max<int>(kExchangeBytes / sizeof(float4), 1)];
    Agenda agenda;
  };
};

}  // namespace merganser::attention::paged::portable
