// The gated delta rule's gradients on Hopper, from the records of the two walks. A persistent block
// takes one span of one key head at a time, and loads the next head's records while it sums.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/backward/spans/gates.cuh"
#include "delta/kda/backward/spans/share.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace spans {
namespace {

constexpr int kThreads = (kSummingWarps + 4) * kWarpSize;
constexpr int kRegistersAtLaunch = 168;
constexpr int kSummingRegisters = 224;
constexpr int kOtherRegisters = 3 * kRegistersAtLaunch - 2 * kSummingRegisters;

template <typename T>
__device__ void summing_role(const KdaBackwardProblem& p, Shared& shared, int warp) {
  Carried carried;
  bool needs_keys = true;
  for (Lap lap, keys_lap;; lap = lap.next()) {
    shared.values_landed.wait(lap);
    Task task = shared.task;
    task.tokens.length = uniform(task.tokens.length);
    task.has_last_head = uniform(task.has_last_head) != 0;
    if (task.tokens.length == 0) return;

    Share<T> share(p, shared, task, warp);
    share.take_values();
    if (needs_keys) {
      shared.keys_landed.wait(keys_lap);
      keys_lap = keys_lap.next();
      share.take_keys();
    }
    needs_keys = task.has_last_head;
    fence_async_proxy();
    sync_group(1, kSummingWarps * kWarpSize);

    share.sum_over_values();
    shared.values_spent.signal();
    shared.values_spent.wait(lap);

    share.sum_over_tokens(carried, lap);
    if (task.has_last_head) shared.keys_spent.signal();
    shared.sums_posted.signal();
    shared.sums_posted.wait(lap);

    share.finish(carried);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    delta_span_gradients_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = shared_storage<Shared>();
  if (threadIdx.x == 0) {
    shared.values_landed.init(3);
    shared.keys_landed.init(1);
    shared.values_spent.init(kSummingWarps);
    shared.keys_spent.init(kSummingWarps);
    shared.sums_posted.init(kSummingWarps);
    shared.sums_read.init(1);
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < kSummingWarps) {
    wgmma::set_register_limit<kSummingRegisters, kRegistersAtLaunch>();
    return summing_role<T>(parameters.problem, shared, warp);
  }
  wgmma::set_register_limit<kOtherRegisters, kRegistersAtLaunch>();
  switch (warp - kSummingWarps) {
    case 0: return loader_role<Pass::replay>(parameters, shared);
    case 1: return loader_role<Pass::reverse>(parameters, shared);
    case 2: return gate_role(parameters.problem, shared);
    default: return gate_gradient_role(parameters.problem, parameters.workspace.gate_sums, shared);
  }
}

}  // namespace
}  // namespace spans

GateSums launch_span_gradients(const KdaBackwardProblem& p, const BackwardWorkspace& workspace,
                               const Context& context) {
  using namespace spans;
  if (p.tokens == 0) return {};
  const auto map = [&](const View<4>& view, int heads) {
    return gpu::make_tensor_map(view, {p.batches, p.tokens, heads, kHeadSize},
                                {1, kSpan, 1, kBoxChannels}, gpu::Swizzle::rows_of_128_bytes);
  };
  const Parameters parameters{.q = map(p.q, p.key_heads),
                              .k = map(p.k, p.key_heads),
                              .v = map(p.v, p.heads),
                              .grad_out = map(p.grad_out, p.heads),
                              .problem = p,
                              .workspace = workspace};
  const std::int64_t blocks = std::min<std::int64_t>(chunk_slots<kSpan>(p) * p.key_heads,
                                                     device_info(context.device).multiprocessors);
  dispatch_16_bit(p.q.dtype, [&]<typename T>(std::type_identity<T>) {
    launch(delta_span_gradients_kernel<T>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared)}, context,
           parameters);
  });
  return {workspace.gate_sums, chunk_slots<kSpan>(p), kWarpSize};
}

}  // namespace merganser::delta
