#include "attention/dense_backward/sm90/plan.h"
#include "device/launch.cuh"
#include "device/warp.cuh"

namespace merganser::attention::dense_backward::sm90 {
namespace {

constexpr int kSortThreads = 256;
constexpr int kSpare = -1;

// About how many blocks of the other side a row block meets.
__device__ int length_of(const Masks& masks, const TileQueue& queue, int index) {
  const Rows side = queue.side;
  const RowBlock row_block = masks.row_block(side, queue.height, index);
  if (row_block.own.empty()) return kSpare;
  const auto [batch, band] = masks.sequence(row_block.sequence);
  const Range seen =
      side == Rows::keys ? band.queries_of(row_block.own) : band.keys_of(row_block.own);
  const int length = ceil_div(seen.size(), kMaskBlock);
  if (!masks.blocks) return length;
  int listed = 0;
  for (int head = 0; head < masks.blocks.heads; ++head)
    listed = max(listed, masks.blocks.list(side, batch, head, row_block.first / kMaskBlock).size());
  return min(length, listed);
}

// One block for each side. The order within a class varies from run to run, but no result does.
__global__ void __launch_bounds__(kSortThreads, 1)
    attention_sort_row_blocks_kernel(const __grid_constant__ Masks masks, TileQueue keys,
                                     TileQueue queries, int multiprocessors) {
  __shared__ int sizes[TileQueue::kClasses];
  __shared__ int longest;
  __shared__ float total;
  const TileQueue queue = blockIdx.x == 0 ? keys : queries;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = device::lane_index();
  if (thread < TileQueue::kClasses) sizes[thread] = 0;
  if (thread == 0) queue.counts->taken = 0, longest = 0, total = 0;
  __syncthreads();

  // Under a causal mask the first keys and the last queries are the longest.
  const auto for_each_row_block = [&](auto&& visit) {
    for (int i = thread; i - lane < queue.row_blocks; i += kSortThreads) {
      const int index = queue.side == Rows::keys ? i : queue.row_blocks - 1 - i;
      visit(index, i < queue.row_blocks ? length_of(masks, queue, index) : kSpare);
    }
  };
  for_each_row_block([&](int, int length) {
    const int most = __reduce_max_sync(device::kAllLanes, length);
    const int sum = __reduce_add_sync(device::kAllLanes, max(length, 0));
    if (lane != 0) return;
    atomicMax(&longest, most);
    atomicAdd(&total, static_cast<float>(sum));
  });
  __syncthreads();

  // Wide classes keep the work tiles of a head together, for L2, but end raggedly. So the lengths
  // in a class span the ratio that leaves each block a longest work tile's worth of shorter ones.
  constexpr float kFewestOctaves = 0.9F;
  const auto octaves = [](int length) { return __log2f(static_cast<float>(length + 1)); };
  const float share =
      total * static_cast<float>(queue.slices) / static_cast<float>(multiprocessors);
  const float width = fmaxf((__log2f(share) - octaves(longest)) / 2, kFewestOctaves);
  const auto rank_of = [&](int length) {
    const auto rank = static_cast<int>((octaves(longest) - octaves(length)) / width);
    return min(max(rank, 0), TileQueue::kClasses - 1);
  };
  for_each_row_block([&](int index, int length) {
    const int rank = length == kSpare ? kSpare : rank_of(length);
    const unsigned peers = __match_any_sync(device::kAllLanes, rank);
    if (rank == kSpare) return;
    const int before = __popc(peers & ((1U << lane) - 1));
    const int start = before == 0 ? atomicAdd(&sizes[rank], __popc(peers)) : 0;
    const int position = __shfl_sync(peers, start, __ffs(static_cast<int>(peers)) - 1) + before;
    queue.lists[std::int64_t{rank} * queue.row_blocks + position] = index;
  });
  __syncthreads();

  if (thread >= TileQueue::kClasses) return;
  int end = 0;
  for (int rank = 0; rank <= thread; ++rank) end += sizes[rank];
  queue.counts->ends[thread] = end;
}

}  // namespace

void sort_row_blocks(const Masks& masks, const Plan& plan, const Context& context) {
  device::launch(attention_sort_row_blocks_kernel, {plan.fused ? 1U : 2U, kSortThreads}, context,
                 masks, plan.key_queue, plan.query_queue,
                 device_info(context.device).multiprocessors);
}

}  // namespace merganser::attention::dense_backward::sm90
