#pragma once

#include "core/gpu.h"
#include "core/variant.h"
#include "device/cluster.cuh"
#include "device/launch.cuh"
#include "rowwise/fragment.cuh"

// The reduction skeleton of the row kernels: where a thread stands in its team, and how the team
// agrees on a row's statistics in one exchange.
//
// A statistic is a struct of floats. Its default value is that of no elements, and `a + b` is that
// of both sets.
namespace merganser::rowwise {

// On Tier::sm90 a team is a cluster of blocks, and on Tier::sm80 a block or part of one.
template <typename Statistic, Tier kTier>
class Team {
 public:
  // By every thread of the block.
  __device__ explicit Team(const Teams& layout) : layout_(layout) {
    if constexpr (kTier == Tier::sm90) {
      if (threadIdx.x < 2) shared().received[threadIdx.x].init(1);
      __syncwarp();
      cluster::arrive();
    }
  }

  // Among all teams of the launch.
  [[nodiscard]] __device__ unsigned index() const {
    if constexpr (kTier == Tier::sm90) return blockIdx.x / layout_.blocks;
    return blockIdx.x * layout_.teams_per_block + threadIdx.y;
  }

  [[nodiscard]] __device__ bool leads() const { return threadIdx.x == 0 && rank() == 0; }

  // A team past the last row has no columns, but still takes part in `sum`.
  [[nodiscard]] __device__ int columns_of(unsigned row, RowShape shape) const {
    return row < shape.rows ? shape.columns : 0;
  }

  // This thread's columns in one pass over a row of `columns`, placed so that its vectors are
  // aligned in `anchor`.
  template <int kVectors, bool kRegular>
  [[nodiscard]] __device__ Share<kRegular> share(const Rows& anchor, RowIndex at, int columns,
                                                 int pass) const {
    const int bytes = size_of(anchor.dtype);
    const auto start =
        reinterpret_cast<std::uintptr_t>(anchor.data) + anchor.offset(at.outer, at.head) * bytes;
    const int shift = kRegular ? 0 : static_cast<int>(start % 16) >> (bytes / 2);
    const int step = layout_.threads * kVectorWidth;
    const int first = (pass * layout_.blocks + rank()) * kVectors * step +
                      static_cast<int>(threadIdx.x) * kVectorWidth;
    return {first - shift, step, columns};
  }

  // Asks L2 for the same share of a later row, so that memory stays busy while teams reduce.
  template <int kVectors, typename... Operands>
  __device__ void prefetch(unsigned row, RowShape shape, auto share,
                           const Operands&... operands) const {
    row += layout_.rows_ahead;
    if (layout_.rows_ahead == 0 || row >= shape.rows) return;
    const RowIndex at = shape.index(row);
    (prefetch_share<kVectors>(operands, at, share), ...);
  }

  // The whole row's statistic, with the same bits in every thread. By every thread of the block.
  __device__ Statistic sum(Statistic value) {
    value = sum_lanes(value, min(layout_.threads, kWarpSize));
    if (layout_.threads <= kWarpSize && kTier != Tier::sm90) return value;

    // Two sets of slots take turns, so that one barrier for each sum is enough.
    const int turn = static_cast<int>(sums_ % 2);
    const int warps = layout_.threads / kWarpSize;
    Statistic* slots = reinterpret_cast<Statistic*>(shared().warps[turn]) + threadIdx.y * warps;
    if (lane_index() == 0) slots[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = sum_slots(slots, warps);
    if constexpr (kTier == Tier::sm90) value = sum_blocks(value, turn);
    ++sums_;
    return value;
  }

 private:
  static constexpr int kFloats = sizeof(Statistic) / sizeof(float);
  static constexpr int kSlots = 16;
  static_assert(kSlots >= kMaxBlockThreads / kWarpSize && kSlots >= kMaxClusterBlocks);

  struct Shared {
    Handover<> received[2];
    float warps[2][kSlots * kFloats];
    float blocks[2][kSlots * kFloats];
  };

  __device__ static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  // Cluster sizes are powers of two.
  [[nodiscard]] __device__ int rank() const {
    return kTier == Tier::sm90 ? static_cast<int>(blockIdx.x) & (layout_.blocks - 1) : 0;
  }

  // Over groups of `lanes`, a power of two. Only one lane's result is kept: the merges round
  // differently from each side.
  __device__ static Statistic sum_lanes(Statistic value, int lanes) {
    const auto each_float = [&](auto shuffle) {
      Statistic other;
#pragma unroll
      for (int i = 0; i < kFloats; ++i)
        reinterpret_cast<float*>(&other)[i] = shuffle(reinterpret_cast<float*>(&value)[i]);
      return other;
    };
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      value = value + each_float([&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); });
    }
    return each_float([&](float x) { return __shfl_sync(kAllLanes, x, 0, lanes); });
  }

  __device__ static Statistic sum_slots(const Statistic* slots, int count) {
    const int lanes = 1 << (32 - __clz(count - 1));
    const int slot = lane_index() & (lanes - 1);
    return sum_lanes(slot < count ? slots[slot] : Statistic{}, lanes);
  }

  // Each block sends its part to all. None can leave early, for each waits for all that is sent to
  // it.
  __device__ Statistic sum_blocks(const Statistic& value, int turn) {
    if (sums_ == 0) cluster::wait();
    Handover<>& received = shared().received[turn];
    float* slots = shared().blocks[turn];
    if (threadIdx.x < kWarpSize) {
      if (lane_index() < layout_.blocks) {
        const std::uint32_t barrier = received.expect_bytes(sizeof(Statistic));
#pragma unroll
        for (int i = 0; i < kFloats; ++i) {
          cluster::send(reinterpret_cast<const float*>(&value)[i], slots + rank() * kFloats + i,
                        barrier, lane_index());
        }
      }
      received.signal();
    }
    received.wait(Lap{sums_ / 2 % 2});
    return sum_slots(reinterpret_cast<const Statistic*>(slots), layout_.blocks);
  }

  const Teams& layout_;
  unsigned sums_ = 0;
};

// By default, for a kernel that gives each team one row.
template <Tier kTier>
TeamLimits team_limits(const Context& context) {
  return {.vectors = 4,
          .resident = false,
          .columns_ahead = 2 << 20,
          .cluster_blocks = kTier == Tier::sm90 ? kMaxClusterBlocks : 1,
          .multiprocessors = device_info(context.device).multiprocessors};
}

// Lone blocks on regular rows keep memory busy by themselves, and prefetching only slows them.
template <Tier kTier, bool kRegular>
inline constexpr bool kWantsPrefetch = kTier == Tier::sm90 || !kRegular;

inline LaunchShape launch_shape(const Teams& teams, std::int64_t count) {
  const std::int64_t blocks = ceil_div<std::int64_t>(count, teams.teams_per_block) * teams.blocks;
  return {.blocks = dim3(blocks),
          .threads = dim3(teams.threads, teams.teams_per_block),
          .cluster_blocks = teams.blocks};
}

// Calls visit.template operator()<Held, kVectors, kRegular>() for the kernel that `teams` needs.
template <int kMaxVectors, Tier kTier, typename Visit>
void dispatch_kernel(const Teams& teams, Visit&& visit) {
  // A row takes a cluster only when one block's registers are full.
  if constexpr (kMaxVectors > 1 && kTier != Tier::sm90) {
    if (teams.vectors < kMaxVectors) return dispatch_kernel<kMaxVectors / 2, kTier>(teams, visit);
  }
  const auto holding = [&]<typename Held>(std::type_identity<Held>) {
    if (teams.regular) return visit.template operator()<Held, kMaxVectors, true>();
    visit.template operator()<Held, kMaxVectors, false>();
  };
  if (teams.held == DType::float32) return holding(std::type_identity<float>{});
  dispatch_16_bit(teams.held, holding);
}

// Gives each team one row: `gather(share)` loads a share and returns its statistic, and
// `emit(share, total)` writes the results for the share that was loaded last.
template <int kVectors, bool kRegular, typename Statistic, Tier kTier, typename Gather,
          typename Emit>
__device__ void reduce_row(Team<Statistic, kTier>& team, int passes, const Rows& anchor,
                           RowIndex at, int columns, Gather gather, Emit emit) {
  // One copy of `gather` serves both trips, and the second starts with what the first loaded last.
  Statistic total;
#pragma unroll 1
  for (int trip = 1 - passes; trip < passes; ++trip) {
    const auto share = team.template share<kVectors, kRegular>(anchor, at, columns, abs(trip));
    const Statistic part = gather(share);
    if (trip <= 0) total = trip == 1 - passes ? part : total + part;
    if (trip == 0) total = team.sum(total);
    if (trip >= 0) emit(share, total);
  }
}

}  // namespace merganser::rowwise
