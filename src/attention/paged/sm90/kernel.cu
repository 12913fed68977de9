#include <algorithm>
#include <numeric>
#include <type_traits>

#include "attention/paged/scheduler.cuh"
#include "attention/paged/sm90/consumer.cuh"
#include "attention/paged/sm90/producer.cuh"
#include "attention/paged/sm90/short_plan.h"
#include "device/dependent_launch.cuh"

namespace merganser::attention::paged::sm90 {
namespace {

// By one warp.
template <typename C>
__device__ void init_barriers(typename C::SharedStorage& shared) {
  const int lane = device::lane_index();
  shared.work_queue.init();
  if (lane < kWarpgroups) shared.q_pipeline[lane].init(kWarpgroupRows, kWarpgroupThreads);
  if (lane < C::kStages)
    shared.kv_pipeline[lane].init(kWarpgroupThreads, kWarpgroups * kWarpgroupThreads);
}

// By the consumers of all blocks, while the lengths are read: a sector each, from the start of
// every request's row. The producers then find their pages in L2.
__device__ void prefetch_page_table(const Parameters& p) {
  constexpr unsigned kConsumers = kWarpgroups * kWarpgroupThreads;
  const unsigned index =
      (blockIdx.y * gridDim.x + blockIdx.x) * kConsumers + threadIdx.x % kConsumers;
  prefetch_table_entry(p.problem, p.by_requests.remainder(index),
                       p.by_requests.quotient(index) * kSectorEntries);
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    paged_sm90_kernel(const __grid_constant__ Parameters parameters) {
  using C = Config<kSize>;
  constexpr int kAtLaunch = (64 << 10) / kThreads / 8 * 8;
  constexpr int kProducer = 72;
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / kWarpgroups;
  auto& shared = device::shared_storage<typename C::SharedStorage>();
  const int warp = device::warp_index();
  device::wait_for_previous_kernel();
  device::allow_dependent_launch();

  if (warp == 0) {
    const TileScheduler scheduler =
        make_scheduler(parameters.problem, parameters.plan, static_cast<int>(blockIdx.y),
                       From::first_unit, static_cast<int>(blockIdx.x));
    if (device::lane_index() == 0) shared.scheduler = scheduler;
  }
  if (warp == 1) init_barriers<C>(shared);
  if (warp >= kWarpgroupWarps) prefetch_page_table(parameters);
  __syncthreads();
  if (warp >= kWarpgroupWarps) {
    device::set_max_registers<kConsumer, kAtLaunch>();
    Consumer<T, kSize>(parameters, shared, warp - kWarpgroupWarps).run();
  } else {
    device::set_max_registers<kProducer, kAtLaunch>();
    Producer<T, kSize>(parameters, shared, warp).run();
  }
}

template <typename T, int kSize>
void launch(const Problem& problem, const Context& context) {
  using C = Config<kSize>;
  const int blocks = device_info(context.device).multiprocessors;
  const int members = std::gcd(problem.key_heads, kMostMembers);
  const Plan plan = make_plan(problem,
                              {.rows = kRows,
                               .members = members,
                               .keys = C::kKeys,
                               .workers = std::max(blocks / members, 1),
                               .setup_cost = 1,
                               .split_cost = 2},
                              context);
  const bool float8 = problem.k_cache.dtype == DType::float8_e4m3fn;
  device::launch_dependent(paged_sm90_kernel<T, kSize>,
                           {.blocks = dim3(members, plan.tiling.workers),
                            .threads = kThreads,
                            .shared_bytes = sizeof(typename C::SharedStorage)},
                           context,
                           {with_missing_key(problem), plan, float8 ? C::kFloat8Stages : C::kStages,
                            float8, Divisor(problem.requests)});
  combine_splits(problem, plan, context);
}

}  // namespace

void run(const Problem& problem, const Context& context) {
  if (may_be_short(problem)) return run_short(problem, context);
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    const int size = std::max(problem.key_size, problem.value_size);
    if (size <= 64) return launch<T, 64>(problem, context);
    if (size <= 128) return launch<T, 128>(problem, context);
    launch<T, kMaxHeadSize>(problem, context);
  });
}

}  // namespace merganser::attention::paged::sm90
