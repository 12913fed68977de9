#include <algorithm>

#include "attention/mla/sm90/producer.cuh"
#include "attention/mla/sm90/pv_warpgroup.cuh"
#include "attention/mla/sm90/qk_warpgroup.cuh"
#include "attention/paged/scheduler.cuh"
#include "core/tensor_map.h"
#include "device/dependent_launch.cuh"
#include "device/sm90/cluster.cuh"

namespace merganser::attention::mla::sm90 {
namespace {

// The producer warpgroup comes first.
constexpr int kFirstQkWarp = kWarpgroupWarps;
constexpr int kFirstPvWarp = kFirstQkWarp + kWarpgroupWarps;
constexpr int kSchedulerWarp = kFirstPvWarp;
constexpr int kThreads = (kFirstPvWarp + kPvWarps) * kWarpSize;

constexpr int kRegistersAtLaunch = 128;
constexpr int kProducerRegisters = 24;
constexpr int kQkRegisters = 168;
constexpr int kPvRegisters = 160;

// By one warp.
template <Load kLoad>
__device__ void init_barriers(const Parameters& p, SharedStorage& shared) {
  const int lane = device::lane_index();
  if (lane < kStages) {
    shared.barriers[lane].full.init_for_threads(kLoad == Load::tma ? kWarpgroupWarps
                                                                   : kWarpgroupThreads);
    shared.barriers[lane].probs_full.init(kWarpgroupWarps);
    shared.barriers[lane].empty.init_for_threads(kPvWarps * (kWarpSize + p.cluster_blocks - 1));
  }
  shared.work_queue.init();
}

// The tile scheduler takes more registers than the producer has. So one PV warp runs it for all,
// between work tiles, when it holds no accumulator.

// By the whole warp.
__device__ __forceinline__ void init_scheduler(const Parameters& p, SharedStorage& shared) {
  const int worker = static_cast<int>(blockIdx.x) >> (p.cluster_blocks - 1);
  const paged::TileScheduler scheduler = paged::make_scheduler(p.problem, p.plan, worker);
  if (device::lane_index() == 0) shared.scheduler = scheduler;
}

// By the whole warp, before it takes the work tile at the cursor itself.
__device__ __forceinline__ void schedule_ahead(const Parameters& p, SharedStorage& shared,
                                               WorkQueue::Cursor queue, bool is_first) {
  __syncwarp();
  paged::TileScheduler scheduler = shared.scheduler;
  if (!is_first) queue.advance(kTilesAhead);
#pragma unroll 1
  for (int count = is_first ? 1 + kTilesAhead : 1; count > 0; --count, queue.advance()) {
    paged::KvSplit found{};
    scheduler.next(p.problem, p.plan, found);
    __syncwarp();
    if (device::elect_one()) {
      WorkQueue::Cursor(queue).push(found);
      shared.scheduler = scheduler;
    }
  }
}

template <typename T, Load kLoad>
__global__ void __launch_bounds__(kThreads, 1)
    mla_sm90_kernel(const __grid_constant__ Parameters p) {
  namespace cluster = device::cluster;
  using device::set_max_registers;
  auto& shared = device::shared_storage<SharedStorage>();
  const int warp = device::warp_index();

  const bool paired = p.cluster_blocks > 1;

  if (warp == 0) {
    if (kLoad == Load::tma && device::elect_one()) device::tma::prefetch_map(p.cache);
    init_barriers<kLoad>(p, shared);
  }
  device::wait_for_previous_kernel();
  device::allow_dependent_launch();
  if (warp == kSchedulerWarp) init_scheduler(p, shared);
  __syncthreads();
  if (paired) cluster::arrive();

  if (warp >= kFirstPvWarp) {
    if (paired) cluster::wait();
    set_max_registers<kPvRegisters, kRegistersAtLaunch>();
    PvWarpgroup<T> pv(p, shared, warp - kFirstPvWarp);
    for_each_work_tile(
        shared, [&](const paged::KvSplit& work) { pv.run(work); },
        [&](WorkQueue::Cursor queue, bool is_first) {
          if (device::warp_index() == kSchedulerWarp) schedule_ahead(p, shared, queue, is_first);
        });
    // No block may leave while the other can still reach into it.
    if (paired) {
      cluster::arrive();
      cluster::wait();
    }
  } else if (warp >= kFirstQkWarp) {
    if (paired) cluster::wait();
    set_max_registers<kQkRegisters, kRegistersAtLaunch>();
    QkWarpgroup<T, kLoad> qk(p, shared, warp - kFirstQkWarp);
    for_each_work_tile(shared, [&](const paged::KvSplit& work) { qk.run(work); });
  } else {
    if (paired) cluster::wait();
    set_max_registers<kProducerRegisters, kRegistersAtLaunch>();
    Producer<T, kLoad> producer(p, shared, warp);
    for_each_work_tile(shared, [&](const paged::KvSplit& work) { producer.run(work); });
    if constexpr (kLoad == Load::gather) device::cp_async::wait_all();
  }
}

bool fits_tma(const Problem& problem) {
  return problem.k_cache.dtype == problem.q.dtype && problem.key_size == kLatentKeySize &&
         problem.page_size % kBoxKeys == 0 && problem.window >= problem.max_keys &&
         problem.k_scale.on_device == nullptr &&
         (problem.pages == 0 || tma_can_address(problem.k_cache));
}

// A box is kBoxKeys whole rows, and lands as a SwizzledMatrix for each panel.
CUtensorMap map_cache(const Problem& problem) {
  // An empty pool is never read, but its map needs an address.
  View<4> view = problem.pages > 0 ? problem.k_cache : problem.q;
  view.stride[0] = problem.pages > 0 ? view.stride[0] : 0;
  view.stride[2] = problem.pages > 0 ? view.stride[1] : 0;
  view.stride[1] = kPanelColumns;
  return gpu::make_tensor_map(view,
                              {std::max(problem.pages, 1), kKeyPanels,
                               std::max(problem.page_size, kBoxKeys), kPanelColumns},
                              {1, kKeyPanels, kBoxKeys, kPanelColumns},
                              gpu::Swizzle::rows_of_128_bytes);
}

int mean_rows(const Problem& problem) {
  return problem.tokens * problem.heads / (problem.packed ? std::max(problem.requests, 1) : 1);
}

// Two blocks share the keys if a typical request has rows for both.
int cluster_blocks(const Problem& problem) {
  return (problem.batch_invariant ? problem.heads : mean_rows(problem)) > kBlockRows ? 2 : 1;
}

// A block takes all registers. The combine kernel starts on the few multiprocessors that are left,
// and brings its code to L2 meanwhile, which would else take it 5 us after the last block.
int multiprocessors_for(const Context& context) {
  const int all = device_info(context.device).multiprocessors;
  return all - all / 32;
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  const bool by_tma = fits_tma(problem);
  const int blocks = cluster_blocks(problem);
  const paged::Plan plan = paged::make_plan(problem,
                                            {.rows = blocks * kBlockRows,
                                             .keys = kStepKeys,
                                             .workers = multiprocessors_for(context) / blocks,
                                             .setup_cost = blocks == 1 ? 2 : 3,
                                             .split_cost = 16},
                                            context);
  const Parameters parameters{.problem = by_tma ? problem : paged::with_missing_key(problem),
                              .plan = plan,
                              .cluster_blocks = blocks,
                              .reads_once = mean_rows(problem) <= plan.tiling.rows,
                              .slack = kSlack / problem.unit.base2,
                              .cache = by_tma ? map_cache(problem) : CUtensorMap{}};
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch_dependent(
        by_tma ? mla_sm90_kernel<T, Load::tma> : mla_sm90_kernel<T, Load::gather>,
        {.blocks = plan.tiling.workers * blocks,
         .threads = kThreads,
         .shared_bytes = sizeof(SharedStorage),
         .cluster_blocks = blocks},
        context, parameters);
  });
  paged::combine_splits(problem, plan, context);
}

}  // namespace merganser::attention::mla::sm90
