#pragma once

#include "routing/select/team.cuh"

// Radix selection: a histogram tells which bin the k-th key is in, and the next looks only there.
namespace merganser::selection {

// Exactly `count` keys lie from `low` to `low + span`.
struct KeyRange {
  Key low, span;
  int count;
};

struct Histograms {
  struct alignas(16) Boundary {
    int bin, count, above;
  };

  // A bin for each thread. The rounds alternate, as other blocks may still be reading the last.
  int bins[2][kMaxTeamThreads];
  int of_warps[kMaxTeamWarps];
  Boundary boundary;

  // A barrier must come between this and `find_cutoff`.
  __device__ void clear() { bins[0][threadIdx.x] = 0; }
};

// The bin of the `wanted`-th largest key. Thread 0 takes the highest.
template <Tier kTier>
__device__ Histograms::Boundary find_boundary(const Team<kTier>& team, Histograms& shared,
                                              const int* bins, int wanted) {
  const int bin = blockDim.x - 1 - threadIdx.x;
  int count = 0;
#pragma unroll
  for (int block = 0; block < kMaxTeamBlocks; ++block) {
    if (block < team.blocks) count += team.read(bins[bin], block);
  }
  int through = running_sum(count);
  if (lane_index() == kWarpSize - 1) shared.of_warps[team.warp] = through;
  __syncthreads();
  through += lanes_sum(lane_index() < team.warp ? shared.of_warps[lane_index()] : 0);
  const int above = through - count;
  if (above < wanted && wanted <= through) shared.boundary = {bin, count, above};
  __syncthreads();
  return shared.boundary;
}

// A key that exactly `wanted` of the source's reach. Keys are distinct, so there always is one.
template <Tier kTier, typename Source>
__device__ Key find_cutoff(const Team<kTier>& team, Histograms& shared, const Source& source,
                           KeyRange range, int wanted) {
  const int digit_bits = exponent_of(blockDim.x);
#pragma unroll 1
  for (int turn = 0; range.count != wanted; turn ^= 1) {
    const int shift = max(64 - __clzll(range.span) - digit_bits, 0);
    int* bins = shared.bins[turn];
    source.for_each([&](Key key, bool present) {
      const Key offset = key - range.low;
      if (present && offset <= range.span) atomicAdd(bins + static_cast<int>(offset >> shift), 1);
    });
    team.sync();
    shared.bins[turn ^ 1][threadIdx.x] = 0;
    const auto [bin, count, above] = find_boundary(team, shared, bins, wanted);
    const Key skipped = static_cast<Key>(bin) << shift;
    range = {.low = range.low + skipped,
             .span = min(range.span - skipped, (Key{1} << shift) - 1),
             .count = count};
    wanted -= above;
  }
  return range.low;
}

}  // namespace merganser::selection
