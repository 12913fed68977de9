#include <utility>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "routing/rows/sort_plan.h"

namespace merganser::routing {
namespace {

using namespace device;

constexpr int kMaxThreads = kMaxSortWarps * kWarpSize;
constexpr int kBinBits = 13;
static_assert(kMaxSortedExperts < 1 << kBinBits);

struct Pass {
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
struct Run {
  int begin, end;

  __device__ explicit Run(const SortShape& shape)
      : begin((static_cast<int>(blockIdx.x) * shape.warps + warp_index()) * shape.run),
        end(min(begin + shape.run, shape.slots)) {}
};

// Where a pass leaves its result: the maps of sort_by_expert, or the input of another pass.
struct ExpertMaps {
  ExpertSortProblem p;
  Divisor by_k;

  __device__ void count(int expert, int size) const {
    if (expert < p.experts) *p.group_sizes.at<int>(expert) = size;
  }
  __device__ void move(int expert, int /*key*/, int slot, int row) const {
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
  __device__ void move(int /*named*/, int key, int from, int to) const {
    keys[to] = key;
    slots[to] = earlier_slots != nullptr ? earlier_slots[from] : from;
  }
};

__device__ void clear(int* counters, int count) {
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) counters[i] = 0;
  __syncthreads();
}

__device__ void count_run(const Pass& pass, Run run, int* counters) {
  constexpr int kLoadsInFlight = 4;
#pragma unroll 1
  for (int first = run.begin + lane_index(); first < run.end; first += kLoadsInFlight * kWarpSize) {
    int keys[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      keys[i] = pass.key(pass.named(min(first + i * kWarpSize, run.end - 1)));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kWarpSize < run.end) atomicAdd(&counters[pass.bin(keys[i])], 1);
    }
  }
  __syncthreads();
}

// The sum of `value` over the block's earlier threads, plus `total`, to which it adds them all.
__device__ int scan_block(int value, int& total) {
  int* warp_sums = shared_storage<SortStorage>().warp_sums;
  const int lane = lane_index();
  const int warp = warp_index();
  int inclusive = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, inclusive, distance);
    if (lane >= distance) inclusive += earlier;
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = inclusive;
  __syncthreads();
  const int of_warp = lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0;
  const int before = total + __reduce_add_sync(kAllLanes, lane < warp ? of_warp : 0);
  total += __reduce_add_sync(kAllLanes, of_warp);
  __syncthreads();
  return before + inclusive - value;
}

struct Count {
  int in_all = 0;
  int in_earlier_blocks = 0;
};

__device__ Count count_in_all_blocks(const Pass& pass, int bin) {
  constexpr int kLoadsInFlight = 16;
  Count sum;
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

// Turns each warp's count of a bin into the place of its first key there.
template <typename Result>
__device__ void counts_to_places(const Pass& pass, const Result& result, int* counters) {
  const SortShape& shape = pass.shape;
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < shape.bins; first += static_cast<int>(blockDim.x)) {
    const int bin = first + static_cast<int>(threadIdx.x);
    const bool exists = bin < shape.bins;
    int of_warp[kMaxSortWarps];
    int size = 0;
#pragma unroll
    for (int warp = 0; warp < kMaxSortWarps; ++warp) {
      of_warp[warp] = exists && warp < shape.warps ? counters[warp * shape.bins + bin] : 0;
      size += of_warp[warp];
    }
    const Count count =
        exists && shape.blocks > 1 ? count_in_all_blocks(pass, bin) : Count{size, 0};
    int place = count.in_earlier_blocks + scan_block(count.in_all, total);
    if (exists && blockIdx.x == 0) result.count(bin, count.in_all);
#pragma unroll
    for (int warp = 0; warp < kMaxSortWarps; ++warp) {
      if (exists && warp < shape.warps) counters[warp * shape.bins + bin] = place;
      place += of_warp[warp];
    }
  }
  __syncthreads();
}

// Those of `lanes` with this lane's bin. The match instruction takes a step for each distinct one.
__device__ unsigned lanes_with(int bin, unsigned lanes) {
#pragma unroll
  for (int bit = 0; bit < kBinBits; ++bit) {
    const bool set = (bin >> bit & 1) != 0;
    const unsigned votes = __ballot_sync(kAllLanes, set);
    lanes &= set ? votes : ~votes;
  }
  return lanes;
}

template <typename Result>
__device__ void move_run(const Pass& pass, Run run, const Result& result, int* places) {
  const int lane = lane_index();
#pragma unroll 1
  for (int first = run.begin; first < run.end; first += kWarpSize) {
    const int position = first + lane;
    const bool exists = position < run.end;
    const int named = pass.named(min(position, run.end - 1));
    const int key = pass.key(named);
    const int bin = pass.bin(key);
    const unsigned alike = lanes_with(bin, __ballot_sync(kAllLanes, exists));
    const int place = places[bin] + __popc(alike & ((1U << lane) - 1));
    __syncwarp();
    if (alike >> lane == 1) places[bin] = place + 1;  // by the last of them
    __syncwarp();
    if (exists) result.move(named, key, position, place);
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    slot_count_kernel(const __grid_constant__ Pass pass) {
  int* counters = &shared_storage<int>();
  const int bins = pass.shape.bins;
  clear(counters, bins);
  count_run(pass, Run(pass.shape), counters);
  for (unsigned bin = threadIdx.x; bin < bins; bin += blockDim.x)
    pass.counts[blockIdx.x * bins + bin] = counters[bin];
}

template <typename Result>
__global__ void __launch_bounds__(kMaxThreads, 1)
    slot_sort_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Result result) {
  int* counters = shared_storage<SortStorage>().counters;
  int* own = counters + warp_index() * pass.shape.bins;
  const Run run(pass.shape);
  clear(counters, pass.shape.warps * pass.shape.bins);
  count_run(pass, run, own);
  counts_to_places(pass, result, counters);
  move_run(pass, run, result, own);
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
void sort(const Pass& pass, const Result& result, const Context& context) {
  LaunchShape shape{.blocks = dim3(pass.shape.blocks),
                    .threads = dim3(pass.shape.warps * kWarpSize),
                    .shared_bytes = sizeof(int) * pass.shape.bins};
  if (pass.shape.blocks > 1) launch(slot_count_kernel, shape, context, pass);
  shape.shared_bytes = sizeof(SortStorage) + shape.shared_bytes * pass.shape.warps;
  launch(slot_sort_kernel<Result>, shape, context, pass, result);
}

}  // namespace

void run_on_gpu(const ExpertSortProblem& p, const Context& context) {
  const Pass pass{.shape = SortShape(p.tokens * p.k, p.experts + 1),
                  .keys = p.expert_ids,
                  .limit = p.experts,
                  .counts = static_cast<int*>(context.workspace)};
  sort(pass, ExpertMaps{p, Divisor(p.k)}, context);
}

Groups group_on_gpu(const ScatterProblem& p, const Context& context) {
  const GroupingPlan plan(p);
  const int slots = plan.shape.slots;
  int* starts = static_cast<int*>(context.workspace);
  Pass pass{.shape = plan.shape,
            .keys = p.row_of_slot,
            .limit = p.rows,
            .mask = plan.shape.bins - 1,
            .counts = starts + p.rows + 1};
  int* next = pass.counts + plan.shape.shared_counts();
  int* other = next + std::size_t{2} * slots;
  SortedPairs sorted{};
  for (int i = 0; i < plan.passes; ++i, std::swap(next, other)) {
    sorted = {.earlier_slots = sorted.slots, .keys = next, .slots = next + slots};
    sort(pass, sorted, context);
    pass.keys = View<1>(Tensor(sorted.keys, DType::int32, context.device, {slots}));
    pass.shift += plan.digit_bits;
  }
  constexpr int kThreads = 256;
  launch(group_starts_kernel, {.blocks = dim3(ceil_div(p.rows + 1, kThreads)), .threads = kThreads},
         context, sorted.keys, slots, starts, p.rows);
  return {.starts = starts, .slots = sorted.slots};
}

}  // namespace merganser::routing
