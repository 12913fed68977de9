#include <algorithm>

#include "attention/common/softmax_combine.cuh"
#include "attention/paged/sm80/kernel.cuh"
#include "attention/paged/sm90/short_plan.h"
#include "device/cluster_limit.h"
#include "device/dependent_launch.cuh"
#include "device/sm90/cluster.cuh"

// Split-KV within a cluster, for calls so short that latency is most of their time. A cluster has
// one tile, and its blocks divide the keys and then combine their results in shared memory. So
// there is no scheduler to run, no workspace and no second kernel.
//
// Where the host cannot tell that a call is short, the blocks look at the lengths. If one is long
// they take even shares, as those of sm80/kernel.cuh do.
namespace merganser::attention::paged::sm90 {
namespace {

// The grid is [splits, key heads, requests or more].
template <typename C>
__device__ __forceinline__ KvSplit own_split(const Problem& problem, const Divisor& by_splits) {
  const Request request = problem.request(static_cast<int>(blockIdx.z));
  const Range keys = problem.visible(request, 0, request.queries - 1);
  const unsigned first = static_cast<unsigned>(keys.begin) / C::kKeys;
  const unsigned count = ceil_div<unsigned>(keys.end, C::kKeys) - first;
  const auto edge = [&](unsigned split) {
    return static_cast<int>(first + by_splits.quotient(split * count));
  };
  const Range blocks{edge(blockIdx.x), edge(blockIdx.x + 1)};
  return {.request = request,
          .key_head = static_cast<int>(blockIdx.y),
          .rows = request.queries * problem.group,
          .keys = keys & Range{blocks.begin * C::kKeys, blocks.end * C::kKeys},
          .blocks = blocks};
}

// A sector for each thread of the cluster, while the length is read.
__device__ void prefetch_own_pages(const Problem& problem) {
  device::prefetch_to_l2(problem.cu_seqlens_q.data, problem.packed);
  prefetch_table_entry(problem, min(blockIdx.z, problem.requests - 1),
                       (blockIdx.x * blockDim.x + threadIdx.x) * kSectorEntries);
}

// The cluster's warps take the tile's vectors in turn. A lane adds up one row group of all splits,
// so that each load of a warp goes to one block: remote memory is slow to serve scattered lanes.
template <typename C>
__device__ __forceinline__ void combine_cluster(const Problem& problem, const KvSplit& work,
                                                const typename C::Result* results) {
  constexpr int kSplitsAtOnce = 4;
  constexpr unsigned kRowVectors = C::kValueSize / kVectorWidth;
  constexpr unsigned kWarpVectors = kWarpSize / C::kRowGroups;
  static_assert(kRowVectors % kWarpVectors == 0);
  const auto splits = static_cast<int>(gridDim.x);
  const unsigned row_group = device::lane_index() / kWarpVectors;
#pragma unroll 1
  for (unsigned first = (device::warp_index() * splits + blockIdx.x) * kWarpVectors;
       first < work.rows * kRowVectors; first += C::kWarps * splits * kWarpVectors) {
    const auto row = static_cast<int>(first / kRowVectors);
    const auto channel =
        static_cast<int>(first % kRowVectors + threadIdx.x % kWarpVectors) * kVectorWidth;
    const auto& result = results[row + row_group * kShortTileRows];
    SoftmaxCombine combine(problem.unit);
#pragma unroll 1
    for (int split = 0; split < splits; split += kSplitsAtOnce) {
      float4 stats[kSplitsAtOnce];
      float4 values[kSplitsAtOnce][2];
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const auto read = [&](const void* local) {
          if (split + i >= splits) return float4{};
          return device::cluster::read(device::shared_address(local), split + i);
        };
        stats[i] = read(&result.stats);
        values[i][0] = read(&result.values[channel]);
        values[i][1] = read(&result.values[channel + kVectorWidth / 2]);
      }
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i)
        combine.add({stats[i].x, stats[i].y}, &values[i][0].x);
    }
#pragma unroll 1
    for (int distance = kWarpSize / 2; distance >= int{kWarpVectors}; distance /= 2)
      combine.add_from_lane_above(distance);

    const bool writes = row_group == 0 && channel < problem.value_size;
    const auto [token, head] = work.token_head(problem, row);
    combine.add_sink(problem, work.request, head);
    combine.store<typename C::T>(problem.out, problem.lse, work.request.batch, token, head, channel,
                                 writes);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    paged_short_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan,
                       const __grid_constant__ Divisor by_splits) {
  auto& storage = device::shared_storage<typename C::SharedStorage>();
  sm80::WorkBuffer& buffer = storage.work_buffer;
  device::wait_for_previous_kernel();
  device::allow_dependent_launch();
  prefetch_own_pages(problem);
  const bool is_short = plan.short_keys == 0 || all_are_short(problem, plan);
  if (is_short) [[likely]] {
    if (blockIdx.z >= problem.requests) return;
    const KvSplit work = own_split<C>(problem, by_splits);
    if (threadIdx.x == 0) {
      buffer.work_tiles[0] = work;
      buffer.found[0] = work.rows > 0;
    }
  } else {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const auto worker = static_cast<int>(plan.by_members.quotient(block));
    if (worker >= plan.tiling.workers) return;
    buffer.start(problem, plan, worker, static_cast<int>(plan.by_members.remainder(block)));
  }
  __syncthreads();

#pragma unroll 1
  for (int index = 0; buffer.found[index]; index ^= 1) {
    const KvSplit& work = buffer.work_tiles[index];
    sm80::attend_to_split<C>(problem, work, storage, [&] {
      if (!is_short) [[unlikely]]
        buffer.find(problem, plan, index ^ 1);
    });
    if (is_short) [[likely]] {
      device::cluster::arrive_publishing();
      device::cluster::wait();
      combine_cluster<C>(problem, work, storage.results);
      // No block may leave while another can still read from it.
      device::cluster::arrive();
      return device::cluster::wait();
    }
    __syncthreads();
    sm80::epilogue<C>(problem, plan, work, storage.results);
    __syncthreads();
  }
}

template <typename C>
void launch(const Problem& call, const Context& context) {
  constexpr auto kKernel = paged_short_kernel<C>;
  const Problem problem = sm80::prepared<C>(call);
  const int multiprocessors = device_info(context.device).multiprocessors;
  const int splits = std::min({short_splits(problem, multiprocessors),
                               std::max(ceil_div(most_tile_keys(problem), C::kKeys), 1),
                               device::max_cluster_blocks(context)});
  device::LaunchShape shape{.blocks = dim3(splits, problem.key_heads, problem.requests),
                            .threads = C::kThreads,
                            .shared_bytes = sizeof(typename C::SharedStorage),
                            .cluster_blocks = splits};
  if (is_short(problem)) {
    const Plan unused = sm80::plan_for<C>(problem, kShortTileRows, 1, context);
    return device::launch_dependent(kKernel, shape, context, problem, unused, Divisor(splits));
  }

  const int blocks = std::min(splits * device::resident_clusters(kKernel, shape, context),
                              C::kBlocksPerSm * multiprocessors);
  Plan plan = sm80::plan_for<C>(problem, kShortTileRows, blocks, context);
  plan.short_keys = most_short_keys(problem);
  shape.blocks.z = std::max(problem.requests, ceil_div(plan.tiling.workers * plan.tiling.members,
                                                       splits * problem.key_heads));
  device::launch_dependent(kKernel, shape, context, problem, plan, Divisor(splits));
  combine_splits(problem, plan, context);
}

}  // namespace

void run_short(const Problem& problem, const Context& context) {
  sm80::dispatch_config<true>(problem, [&]<typename C>(C) { launch<C>(problem, context); });
}

}  // namespace merganser::attention::paged::sm90
