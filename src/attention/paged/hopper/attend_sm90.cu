#include <algorithm>
#include <numeric>
#include <type_traits>

#include "attention/paged/hopper/consumer.cuh"
#include "attention/paged/hopper/producer.cuh"
#include "attention/paged/schedule.cuh"
#include "device/dependent_launch.cuh"

namespace merganser::attention::paged {
namespace hopper {
namespace {

// By one warp.
template <typename B>
__device__ void set_up(typename B::Shared& shared) {
  const int lane = device::lane_index();
  if (lane < kTasks) shared.tasks[lane].planned.init_for_threads(1);
  if (lane < kGroups) {
    shared.query_signals[lane].filled.init(kGroupRows / kWarpSize);
    shared.query_signals[lane].emptied.init(kGroupWarps);
  }
  if (lane < B::kSlots) {
    shared.signals[lane].filled.init(kGroupWarps);
    shared.signals[lane].emptied.init(kGroups * kGroupWarps);
  }
}

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads, 1)
    paged_hopper_kernel(const __grid_constant__ Parameters parameters) {
  using B = Block<kSize>;
  constexpr int kAtLaunch = (64 << 10) / kThreads / 8 * 8;
  constexpr int kProducer = 72;
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / kGroups;
  auto& shared = device::shared_storage<typename B::Shared>();
  const int warp = device::warp_index();
  device::allow_dependent_launch();

  if (warp == 0) {
    const Walk walk = start_walk(parameters.problem, parameters.plan, static_cast<int>(blockIdx.y),
                                 From::first_unit, static_cast<int>(blockIdx.x));
    if (device::lane_index() == 0) shared.walk = walk;
  }
  if (warp == 1) set_up<B>(shared);
  if (warp == 2) fetch_stand_in();
  __syncthreads();
  if (warp >= kGroupWarps) {
    wgmma::set_register_limit<kConsumer, kAtLaunch>();
    Consumer<T, kSize>(parameters, shared, warp - kGroupWarps).run();
  } else {
    wgmma::set_register_limit<kProducer, kAtLaunch>();
    Producer<T, kSize>(parameters, shared, warp).run();
  }
}

template <typename T, int kSize>
void launch(const Problem& problem, const Context& context) {
  using B = Block<kSize>;
  const int blocks = device_info(context.device).multiprocessors;
  const int members = std::gcd(problem.key_heads, kMostMembers);
  const Plan plan = make_plan(problem,
                              {.rows = kRows,
                               .members = members,
                               .keys = B::kKeys,
                               .workers = std::max(blocks / members, 1),
                               .piece_cost = 1,
                               .split_cost = 2},
                              context);
  const bool float8 = problem.k_cache.dtype == DType::float8_e4m3fn;
  device::launch(paged_hopper_kernel<T, kSize>,
                 {.blocks = dim3(members, plan.tiling.workers),
                  .threads = kThreads,
                  .shared_bytes = sizeof(typename B::Shared)},
                 context, {problem, plan, float8 ? B::kFloat8Slots : B::kSlots, float8});
  merge_pieces(problem, plan, context);
}

}  // namespace
}  // namespace hopper

void attend_sm90(const Problem& problem, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    const int size = std::max(problem.key_size, problem.value_size);
    if (size <= 64) return hopper::launch<T, 64>(problem, context);
    if (size <= 128) return hopper::launch<T, 128>(problem, context);
    hopper::launch<T, kMaxHeadSize>(problem, context);
  });
}

}  // namespace merganser::attention::paged
