#pragma once

#include "device/global_memory.cuh"
#include "device/launch.cuh"
#include "routing/select/cutoff.cuh"
#include "routing/select/sources.cuh"
#include "routing/select/winners.cuh"

// A sample of the row sets a bar that a few more than k elements should pass. One sweep lists those
// in shared memory, and the winners are selected from the lists. If too few or too many pass, they
// are selected from the whole row instead.
namespace merganser::selection {

// A warp's steps along the row, which the warps of a team take in turn.
struct Sweep {
  View<1> row;
  int columns, first, stride;
  int ahead;  // the columns by which prefetches lead loads

  // Keeps memory busy during the search for the bar, and later beyond what registers can hold.
  __device__ void prefetch(int start) const {
    constexpr int kSectorWords = 8;
    const int column = start + lane_index() * kStepColumns;
    const char* address =
        static_cast<const char*>(row.data) + std::int64_t{column} * float_bytes(row.dtype);
    device::prefetch_to_l2(address, column < columns);
    device::prefetch_to_l2(address + kSectorWords * sizeof(float),
                           row.dtype == DType::float32 && column + kSectorWords < columns);
  }

  __device__ void start() const {
#pragma unroll 1
    for (int skipped = 0; skipped < ahead; skipped += stride) prefetch(first + skipped);
  }

  template <bool kAligned>
  __device__ void list(Candidates& candidates, const Bar& bar) const {
#pragma unroll 1
    for (int start = first; start < columns; start += stride) {
      Runs<kStepRuns> runs(start, columns);
      runs.load<kAligned>(row);
      prefetch(start + ahead);
      candidates.add_passing(runs, bar);
    }
  }
};

// The largest of a few elements, at a place in the thread's own stretch that follows no period.
// Every block of a team takes the same samples.
struct Sample {
  std::uint32_t at[kSampleWidth];
  std::uint32_t bits[kSampleWidth];

  __device__ Sample(const View<1>& row, unsigned columns, bool neighbours) {
    constexpr std::uint32_t kGoldenRatio = 0x9e3779b9;
    const std::uint64_t position = std::uint64_t{threadIdx.x} << 32 | threadIdx.x * kGoldenRatio;
    const unsigned drawn = __umulhi(position >> exponent_of(blockDim.x), columns);
    const unsigned first = neighbours ? drawn - drawn % kSampleWidth : drawn / 2;
#pragma unroll
    for (int i = 0; i < kSampleWidth; ++i) {
      at[i] = min(first + (neighbours ? i : i % 2 * (columns / 2)), columns - 1);
      bits[i] = device::load_bits(row, at[i]);
    }
  }

  [[nodiscard]] __device__ Key key(DType dtype, KeyFormat format) const {
    Key largest = 0;
#pragma unroll
    for (int i = 0; i < kSampleWidth; ++i)
      largest = max(largest, format.key(level_of(device::bits_to_float(bits[i], dtype)), at[i]));
    return largest;
  }
};

// A key that `rank` of the threads' keys reach, or a few more, found a bit at a time.
__device__ inline Key bisect(Key own, int rank, KeyFormat format) {
  Key found = 0;
  int reaching = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (Key bit = Key{1} << (63 - format.dropped_bits); bit != 0 && reaching > rank + rank / 16;
       bit >>= 1) {
    const int count = __syncthreads_count(own >= (found | bit));
    if (count >= rank) found |= bit, reaching = count;
  }
  return found;
}

// Writes the keys that reach the cutoff, warp after warp.
template <Tier kTier, typename Source>
__device__ void write_winners(const Team<kTier>& team, Report* reports, const Source& source,
                              Key cutoff, const Winners& winners) {
  int own = 0;
  source.for_each([&](Key key, bool present) { own += int{present && key >= cutoff}; });
  int next = team.census(reports, {.count = lanes_sum(own)}).before;
  team.done_reading();
  source.for_each([&](Key key, bool present) {
    const bool wins = present && key >= cutoff;
    const unsigned ballot = __ballot_sync(kAllLanes, wins);
    if (wins) winners.store(next + votes_before(ballot), key);
    next += __popc(ballot);
  });
  team.leave();
}

struct LongRowStorage {
  Histograms histograms;
  Report listed[kMaxTeamWarps], won[kMaxTeamWarps];

  // The warps' lists follow.
  __device__ Key* lists() { return reinterpret_cast<Key*>(this + 1); }
};

template <Tier kTier, bool kAligned>
__global__ void __launch_bounds__(kMaxTeamThreads, 2)
    top_k_long_kernel(const __grid_constant__ TopKProblem p,
                      const __grid_constant__ LongRowPlan plan) {
  auto& shared = device::shared_storage<LongRowStorage>();
  const Team<kTier> team(plan);
  const KeyFormat format = plan.format;
  const int columns = p.x.shape.columns;
  const View<1> row = p.x.row(team.row);
  shared.histograms.clear();

  const auto select = [&](const auto& source, Level lowest, Level highest, int count) {
    const Key low = Key{lowest >> format.dropped_bits} << 32;
    const KeyRange range{.low = low, .span = format.key(highest, 0) - low, .count = count};
    const Key cutoff = find_cutoff(team, shared.histograms, source, range, p.k);
    write_winners(team, shared.won, source, cutoff, Winners(p, team.row, format));
  };

  if (plan.capacity > 0) [[likely]] {
    const int stride = team.threads() * kStepColumns;
    const Sweep sweep{row, columns, team.first_thread() * kStepColumns, stride,
                      plan.steps_ahead * stride};
    const Sample sample(row, columns, plan.samples_neighbours);
    __syncthreads();  // No sample should queue behind another warp's prefetches.
    sweep.start();
    const Bar bar(bisect(sample.key(row.dtype, format), plan.sample_rank, format), format);
    Candidates candidates{shared.lists() + team.warp * plan.capacity, plan.capacity};
    sweep.list<kAligned>(candidates, bar);
    const Census listed = team.census(shared.listed, candidates.close(format));
    if (listed.incomplete == 0 && listed.count >= p.k) [[likely]]
      return select(candidates, bar.level, listed.highest, listed.count);
  }
  __syncthreads();
  select(WholeRow{row, format, team.first_thread(), team.threads(), columns}, 0, kNanLevel,
         columns);
}

template <Tier kTier>
void launch_long_rows(const TopKProblem& p, const LongRowPlan& plan, const Context& context) {
  const std::size_t listed = plan.threads / kWarpSize * plan.capacity;
  device::launch(p.x.aligned ? top_k_long_kernel<kTier, true> : top_k_long_kernel<kTier, false>,
                 {.blocks = static_cast<unsigned>(p.x.shape.rows * plan.blocks),
                  .threads = static_cast<unsigned>(plan.threads),
                  .shared_bytes = sizeof(LongRowStorage) + listed * sizeof(Key),
                  .cluster_blocks = plan.blocks},
                 context, p, plan);
}

}  // namespace merganser::selection
