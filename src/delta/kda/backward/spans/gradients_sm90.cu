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

class Tasks {
 public:
  __device__ explicit Tasks(const Parameters& parameters)
      : p_(parameters.problem),
        gate_sums_(parameters.workspace.gate_sums),
        group_(p_.heads / p_.key_heads) {}

  [[nodiscard]] __device__ Task first() const { return first_from(blockIdx.x); }

  [[nodiscard]] __device__ bool has_last_head(const Task& task) const {
    return task.head % group_ == group_ - 1;
  }

  [[nodiscard]] __device__ Task after(Task task) const {
    if (has_last_head(task)) return first_from(task.unit + gridDim.x);
    ++task.head;
    return task;
  }

  [[nodiscard]] __device__ float* gate_sums(unsigned unit, int head) const {
    return gate_sums_ + (std::int64_t{unit / p_.key_heads} * p_.heads + head) * 2 * kWarpSize;
  }

 private:
  // The slots that it passes over add nothing to the gates' sums.
  [[nodiscard]] __device__ Task first_from(unsigned unit) const {
    for (; unit < chunk_slots<kSpan>(p_) * p_.key_heads; unit += gridDim.x) {
      auto [tokens, sequence] = contents_of_slot<kSpan>(p_, static_cast<int>(unit / p_.key_heads));
      const int head = static_cast<int>(unit % p_.key_heads) * group_;
      if (uniform(tokens.length) > 0) return {tokens, sequence, unit, head};
      for (unsigned i = threadIdx.x; p_.gate != Gate::log && i < 2 * kWarpSize * group_;
           i += blockDim.x)
        gate_sums(unit, head)[i] = 0;
    }
    return {};
  }

  const KdaProblem& p_;
  float* gate_sums_;
  int group_;
};

// What threads wrote or read is then for TMA and wgmma.
__device__ void sync_block() {
  fence_async_proxy();
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    delta_span_gradients_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = shared_storage<Shared>();
  const KdaBackwardProblem& p = parameters.problem;
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    shared.keys_landed.init(kWarps);
    shared.values_landed.init(kWarps);
  }
  __syncthreads();

  const Tasks tasks(parameters);
  const auto exists = [](const Task& task) { return uniform(task.tokens.length) > 0; };
  Task task = tasks.first();
  if (!exists(task)) return;
  SpanGates next_gates;
  const auto start_values = [&](const Task& of) {
    start_value_loads(parameters, shared, of, warp);
    if (warp == 0) next_gates.load(p, of);
  };
  start_key_loads(parameters, shared, task, warp);
  start_values(task);

  for (Lap keys_lap, values_lap; exists(task); keys_lap = keys_lap.next()) {
    Share<T> share(p, shared, task.tokens, warp);
    shared.keys_landed.wait(keys_lap);
    share.take_keys();
    for (bool last_head = false; !last_head; values_lap = values_lap.next()) {
      last_head = uniform(tasks.has_last_head(task)) != 0;
      const Task next = tasks.after(task);
      const SpanGates gates = next_gates;
      if (warp == 0) gates.share(p, task, shared);
      shared.values_landed.wait(values_lap);
      const float state_product = rearrange(shared.slices[warp], task.tokens.length);
      share.take_values();
      sync_block();

      if (lane_index() == 0) shared.state_products[warp] = state_product;
      share.sum_over_values(task.head);
      sync_block();

      if (exists(next)) start_values(next);
      share.sum_over_tokens(last_head);
      sync_block();

      if (last_head && exists(next)) start_key_loads(parameters, shared, next, warp);
      share.finish(task.head, last_head);
      if (warp == 0) gates.store_gradients(p, task, shared, tasks.gate_sums(task.unit, task.head));
      task = next;
    }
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
           {.blocks = dim3(blocks), .threads = kWarps * kWarpSize, .shared_bytes = sizeof(Shared)},
           context, parameters);
  });
  return {workspace.gate_sums, chunk_slots<kSpan>(p), kWarpSize};
}

}  // namespace merganser::delta
