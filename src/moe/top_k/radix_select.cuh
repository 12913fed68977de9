#pragma once

#include "moe/top_k/row_group.cuh"

// Radix selection: a histogram tells which bin the k-th key is in, and the next looks only there.
namespace merganser::topk {

// Exactly `count` keys lie from `low` to `low + span`.
struct KeyRange {
  Key low, span;
  int count;
};

struct Histograms {
  struct alignas(16) Boundary {
    int bin, count, above;
  };

  // A bin for each thread. Double-buffered, as other blocks may still be reading the last round's.
  int bins[2][kMaxBlockThreads];
  int warp_totals[kMaxBlockWarps];
  Boundary boundary;

  // A barrier must come between this and `radix_select`.
  __device__ void clear() { bins[0][threadIdx.x] = 0; }
};

// The bin of the `wanted`-th largest key. Thread 0 takes the highest.
template <Tier kTier>
__device__ Histograms::Boundary find_boundary(const RowGroup<kTier>& group, Histograms& shared,
                                              const int* bins, int wanted) {
  const int bin = blockDim.x - 1 - threadIdx.x;
  int count = 0;
#pragma unroll
  for (int block = 0; block < kMaxClusterBlocks; ++block) {
    if (block < group.blocks) count += group.read(bins[bin], block);
  }
  int inclusive = device::inclusive_scan(count);
  if (lane_index() == kWarpSize - 1) shared.warp_totals[group.warp] = inclusive;
  __syncthreads();
  inclusive += warp_sum(lane_index() < group.warp ? shared.warp_totals[lane_index()] : 0);
  const int above = inclusive - count;
  if (above < wanted && wanted <= inclusive) shared.boundary = {bin, count, above};
  __syncthreads();
  return shared.boundary;
}

// A key that exactly `wanted` of the source's reach. Keys are distinct, so there always is one.
template <Tier kTier, typename Source>
__device__ Key radix_select(const RowGroup<kTier>& group, Histograms& shared, const Source& source,
                            KeyRange range, int wanted) {
  const int digit_bits = exponent_of(blockDim.x);
#pragma unroll 1
  for (int buffer = 0; range.count != wanted; buffer ^= 1) {
    const int shift = max(64 - __clzll(range.span) - digit_bits, 0);
    int* bins = shared.bins[buffer];
    source.for_each([&](Key key, bool present) {
      const Key offset = key - range.low;
      if (present && offset <= range.span) atomicAdd(bins + static_cast<int>(offset >> shift), 1);
    });
    group.sync();
    shared.bins[buffer ^ 1][threadIdx.x] = 0;
    const auto [bin, count, above] = find_boundary(group, shared, bins, wanted);
    const Key skipped = static_cast<Key>(bin) << shift;
    range = {.low = range.low + skipped,
             .span = min(range.span - skipped, (Key{1} << shift) - 1),
             .count = count};
    wanted -= above;
  }
  return range.low;
}

}  // namespace merganser::topk
