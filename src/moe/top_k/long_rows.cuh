#pragma once

#include "device/global_memory.cuh"
#include "device/launch.cuh"
#include "moe/top_k/candidates.cuh"
#include "moe/top_k/output_row.cuh"
#include "moe/top_k/radix_select.cuh"

// Sample, filter, radix select. A sample of the row gives a threshold that a few more than k
// elements should pass. One pass lists those in shared memory, and radix selection runs on the
// lists. If too few or too many pass, it runs on the whole row instead.
namespace merganser::topk {

// A warp's steps along the row, interleaved with those of its group's other warps.
struct FilterPass {
  View<1> row;
  int columns, first, stride;
  int ahead;  // the columns by which prefetches lead loads

  // Keeps memory busy during the search for the threshold, and later beyond what registers can
  // hold.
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
  __device__ void list(Candidates& candidates, const Threshold& threshold) const {
#pragma unroll 1
    for (int start = first; start < columns; start += stride) {
      LaneSlice<kStepLoads> slice(start, columns);
      slice.load<kAligned>(row);
      prefetch(start + ahead);
      candidates.add_passing(slice, threshold);
    }
  }
};

// The largest of a few elements, at a place in the thread's own chunk that follows no period.
// Every block of a group takes the same samples.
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
      largest = max(largest, format.key(to_ordered(device::bits_to_float(bits[i], dtype)), at[i]));
    return largest;
  }
};

// A key that `rank` of the threads' keys reach, or a few more, found a bit at a time.
__device__ inline Key bisect(Key own, int rank, KeyFormat format) {
  Key found = 0;
  int at_or_above = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (Key bit = Key{1} << (63 - format.dropped_bits); bit != 0 && at_or_above > rank + rank / 16;
       bit >>= 1) {
    const int count = __syncthreads_count(own >= (found | bit));
    if (count >= rank) found |= bit, at_or_above = count;
  }
  return found;
}

// Writes the keys from the k-th up, warp after warp.
template <Tier kTier, typename Source>
__device__ void write_selected(const RowGroup<kTier>& group, KeyCount* warp_counts,
                               const Source& source, Key kth_key, const OutputRow& out) {
  int own = 0;
  source.for_each([&](Key key, bool present) { own += int{present && key >= kth_key}; });
  int next = group.scan(warp_counts, {.count = warp_sum(own)}).before;
  group.done_reading();
  source.for_each([&](Key key, bool present) {
    const bool is_selected = present && key >= kth_key;
    const unsigned ballot = __ballot_sync(kAllLanes, is_selected);
    if (is_selected) out.store(next + ballot_prefix(ballot), key);
    next += __popc(ballot);
  });
  group.leave();
}

struct LongRowStorage {
  Histograms histograms;
  KeyCount listed[kMaxBlockWarps], selected[kMaxBlockWarps];

  // The warps' lists follow.
  __device__ Key* lists() { return reinterpret_cast<Key*>(this + 1); }
};

template <Tier kTier, bool kAligned>
__global__ void __launch_bounds__(kMaxBlockThreads, 2)
    top_k_long_kernel(const __grid_constant__ TopKProblem p,
                      const __grid_constant__ LongRowConfig config) {
  auto& shared = device::shared_storage<LongRowStorage>();
  const RowGroup<kTier> group(config);
  const KeyFormat format = config.format;
  const int columns = p.x.shape.columns;
  const View<1> row = p.x.row(group.row);
  shared.histograms.clear();

  const auto select = [&](const auto& source, OrderedBits lowest, OrderedBits highest, int count) {
    const Key low = Key{lowest >> format.dropped_bits} << 32;
    const KeyRange range{.low = low, .span = format.key(highest, 0) - low, .count = count};
    const Key kth_key = radix_select(group, shared.histograms, source, range, p.k);
    write_selected(group, shared.selected, source, kth_key, OutputRow(p, group.row, format));
  };

  if (config.capacity > 0) [[likely]] {
    const int stride = group.threads() * kStepColumns;
    const FilterPass filter{row, columns, group.first_thread() * kStepColumns, stride,
                            config.steps_ahead * stride};
    const Sample sample(row, columns, config.samples_neighbours);
    __syncthreads();  // No sample should queue behind another warp's prefetches.
    filter.start();
    const Threshold threshold(bisect(sample.key(row.dtype, format), config.sample_rank, format),
                              format);
    Candidates candidates{shared.lists() + group.warp * config.capacity, config.capacity};
    filter.list<kAligned>(candidates, threshold);
    const KeyCountScan listed = group.scan(shared.listed, candidates.close(format));
    if (listed.overflowed == 0 && listed.count >= p.k) [[likely]]
      return select(candidates, threshold.ordered, listed.highest, listed.count);
  }
  __syncthreads();
  select(WholeRow{row, format, group.first_thread(), group.threads(), columns}, 0, kOrderedNan,
         columns);
}

template <Tier kTier>
void launch_long_rows(const TopKProblem& p, const LongRowConfig& config, const Context& context) {
  const std::size_t listed = config.threads / kWarpSize * config.capacity;
  device::launch(p.x.aligned ? top_k_long_kernel<kTier, true> : top_k_long_kernel<kTier, false>,
                 {.blocks = static_cast<unsigned>(p.x.shape.rows * config.blocks),
                  .threads = static_cast<unsigned>(config.threads),
                  .shared_bytes = sizeof(LongRowStorage) + listed * sizeof(Key),
                  .cluster_blocks = config.blocks},
                 context, p, config);
}

}  // namespace merganser::topk
