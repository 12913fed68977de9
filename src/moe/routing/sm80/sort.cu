#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "moe/routing/sort_config.h"

namespace merganser::routing {
namespace {

using namespace device;

constexpr int kMaxThreads = kMaxSortWarps * kWarpSize;
constexpr int kBinBits = 13;
static_assert(kMaxSortedExperts < 1 << kBinBits);

struct SortPass {
  SortShape shape;
  View<1> keys;
  int limit;
  int shift = 0;
  int mask = -1;
  int* counts;  // [blocks, bins]

  __device__ int named(int position) const { return named_row(limit, keys, position); }
  // Padding and bad keys go last.
  __device__ int key(int named) const {
    return static_cast<int>(min(static_cast<unsigned>(named), static_cast<unsigned>(limit)));
  }
  __device__ int bin(int key) const { return key >> shift & mask; }
};

struct SortStorage {
  int warp_sums[kMaxSortWarps];
  int counters[];  // [warps, bins]
};

// The positions that this warp takes.
struct WarpRange {
  int begin, end;

  __device__ explicit WarpRange(const SortShape& shape)
      : begin((static_cast<int>(blockIdx.x) * shape.warps + warp_index()) * shape.slots_per_warp),
        end(min(begin + shape.slots_per_warp, shape.slots)) {}
};

// Where a pass leaves its result: the maps of sort_by_expert, or the input of another pass.
struct ExpertMaps {
  ExpertSortProblem p;
  Divisor by_k;

  __device__ void count(int expert, int size) const {
    if (expert < p.experts) *p.group_sizes.at<int>(expert) = size;
  }
  __device__ void store(int expert, int /*key*/, int slot, int row) const {
    const bool kept = expert >= 0;
    *p.token_of_row.at<int>(row) = kept ? static_cast<int>(by_k.quotient(slot)) : -1;
    *p.row_of_slot.at<int>(slot) = kept ? row : row_of_unsorted(expert);
  }
};

struct SortedPairs {
  const int* earlier_slots;  // null in the first pass
  int* keys;
  int* slots;

  __device__ void count(int /*bin*/, int /*size*/) const {}
  __device__ void store(int /*named*/, int key, int from, int to) const {
    keys[to] = key;
    slots[to] = earlier_slots != nullptr ? earlier_slots[from] : from;
  }
};

__device__ void clear(int* counters, int count) {
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

__device__ void histogram(const SortPass& pass, WarpRange range, int* counters) {
  constexpr int kLoadsInFlight = 4;
#pragma unroll 1
  for (int first = range.begin + lane_index(); first < range.end;
       first += kLoadsInFlight * kWarpSize) {
    int keys[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      keys[i] = pass.key(pass.named(min(first + i * kWarpSize, range.end - 1)));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize < range.end) atomicAdd(&counters[pass.bin(keys[i])], 1);
    }
  }
  __syncthreads();
}

// The sum of `value` over the block's earlier threads, plus `total`, to which it adds them all.
__device__ int block_exclusive_scan(int value, int& total) {
  int* warp_sums = shared_storage<SortStorage>().warp_sums;
  const int lane = lane_index();
  const int warp = warp_index();
  const int inclusive = inclusive_scan(value);
  if (lane == kWarpSize - 1) warp_sums[warp] = inclusive;
  __syncthreads();
  const int warp_count = lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0;
  const int before = total + __reduce_add_sync(kAllLanes, lane < warp ? warp_count : 0);
  total += __reduce_add_sync(kAllLanes, warp_count);
  __syncthreads();
  return before + inclusive - value;
}

struct BinCount {
  int in_all = 0;
  int in_earlier_blocks = 0;
};

__device__ BinCount count_in_all_blocks(const SortPass& pass, int bin) {
  constexpr int kLoadsInFlight = 16;
  BinCount sum;
#pragma unroll 1
  for (int first = 0; first < pass.shape.blocks; first += kLoadsInFlight) {
    int counts[kLoadsInFlight]{};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < pass.shape.blocks)
        counts[i] = pass.counts[(first + i) * pass.shape.bins + bin];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      sum.in_all += counts[i];
      if (first + i < blockIdx.x) sum.in_earlier_blocks += counts[i];
    }
  }
  return sum;
}

// Turns each warp's count of a bin into the output offset of its first key there.
template <typename Result>
__device__ void counts_to_offsets(const SortPass& pass, const Result& result, int* counters) {
  const SortShape& shape = pass.shape;
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < shape.bins; first += static_cast<int>(blockDim.x)) {
    const int bin = first + static_cast<int>(threadIdx.x);
    const bool exists = bin < shape.bins;
    int warp_count[kMaxSortWarps];
    int size = 0;
#pragma unroll
    for (int warp = 0; warp < kMaxSortWarps; ++warp) {
      warp_count[warp] = exists && warp < shape.warps ? counters[warp * shape.bins + bin] : 0;
      size += warp_count[warp];
    }
    const BinCount count =
        exists && shape.blocks > 1 ? count_in_all_blocks(pass, bin) : BinCount{size, 0};
    int offset = count.in_earlier_blocks + block_exclusive_scan(count.in_all, total);
    if (exists && blockIdx.x == 0) result.count(bin, count.in_all);
#pragma unroll
    for (int warp = 0; warp < kMaxSortWarps; ++warp) {
      if (exists && warp < shape.warps) counters[warp * shape.bins + bin] = offset;
      offset += warp_count[warp];
    }
  }
  __syncthreads();
}

// Those of `lanes` with this lane's bin. By ballots, since match.any takes a step for each distinct
// one.
__device__ unsigned match_any(int bin, unsigned lanes) {
#pragma unroll
  for (int bit = 0; bit < kBinBits; ++bit) {
    const bool set = (bin >> bit & 1) != 0;
    const unsigned votes = __ballot_sync(kAllLanes, set);
    lanes &= set ? votes : ~votes;
  }
  return lanes;
}

template <typename Result>
__device__ void scatter(const SortPass& pass, WarpRange range, const Result& result, int* offsets) {
  const int lane = lane_index();
#pragma unroll 1
  for (int first = range.begin; first < range.end; first += kWarpSize) {
    const int position = first + lane;
    const bool exists = position < range.end;
    const int named = pass.named(min(position, range.end - 1));
    const int key = pass.key(named);
    const int bin = pass.bin(key);
    const unsigned peers = match_any(bin, __ballot_sync(kAllLanes, exists));
    const int offset = offsets[bin] + __popc(peers & ((1U << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) offsets[bin] = offset + 1;  // by the last of them
    __syncwarp();
    if (exists) result.store(named, key, position, offset);
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    slot_count_kernel(const __grid_constant__ SortPass pass) {
  int* counters = &shared_storage<int>();
  const int bins = pass.shape.bins;
  clear(counters, bins);
  histogram(pass, WarpRange(pass.shape), counters);
  for (unsigned bin = threadIdx.x; bin < bins; bin += blockDim.x)
    pass.counts[blockIdx.x * bins + bin] = counters[bin];
}

template <typename Result>
__global__ void __launch_bounds__(kMaxThreads, 1)
    slot_sort_kernel(const __grid_constant__ SortPass pass, const __grid_constant__ Result result) {
  int* counters = shared_storage<SortStorage>().counters;
  int* own = counters + warp_index() * pass.shape.bins;
  const WarpRange range(pass.shape);
  clear(counters, pass.shape.warps * pass.shape.bins);
  histogram(pass, range, own);
  counts_to_offsets(pass, result, counters);
  scatter(pass, range, result, own);
}

// starts[row] is the number of sorted keys below `row`.
__global__ void group_starts_kernel(const int* keys, int slots, int* starts, int rows) {
  const int row = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (row > rows) return;
  int low = 0;
  for (int high = slots; low < high;) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[row] = low;
}

template <typename Result>
void sort(const SortPass& pass, const Result& result, const Context& context) {
  LaunchShape shape{.blocks = dim3(pass.shape.blocks),
                    .threads = dim3(pass.shape.warps * kWarpSize),
                    .shared_bytes = sizeof(int) * pass.shape.bins};
  if (pass.shape.blocks > 1) launch(slot_count_kernel, shape, context, pass);
  shape.shared_bytes = sizeof(SortStorage) + shape.shared_bytes * pass.shape.warps;
  launch(slot_sort_kernel<Result>, shape, context, pass, result);
}

}  // namespace

void run_on_gpu(const ExpertSortProblem& p, const Context& context) {
  const SortPass pass{.shape = SortShape(p.tokens * p.k, p.experts + 1),
                      .keys = p.expert_ids,
                      .limit = p.experts,
                      .counts = static_cast<int*>(context.workspace)};
  sort(pass, ExpertMaps{p, Divisor(p.k)}, context);
}

Segments sort_into_segments(const ScatterProblem& p, const Context& context) {
  const RadixSortConfig config(p);
  const int slots = config.shape.slots;
  const RadixSortWorkspace workspace(p, context.workspace);
  SortPass pass{.shape = config.shape,
                .keys = p.row_of_slot,
                .limit = p.rows,
                .mask = config.shape.bins - 1,
                .counts = workspace.block_histograms};
  SortedPairs sorted{};
  for (int i = 0; i < config.passes; ++i) {
    int* next = workspace.pairs[i % 2];
    sorted = {.earlier_slots = sorted.slots, .keys = next, .slots = next + slots};
    sort(pass, sorted, context);
    pass.keys = View<1>(Tensor(sorted.keys, DType::int32, context.device, {slots}));
    pass.shift += config.digit_bits;
  }
  constexpr int kThreads = 256;
  launch(group_starts_kernel, {.blocks = dim3(ceil_div(p.rows + 1, kThreads)), .threads = kThreads},
         context, sorted.keys, slots, workspace.starts, p.rows);
  return {.starts = workspace.starts, .slots = sorted.slots};
}

}  // namespace merganser::routing
