#include <utility>

#include "attention/dense/hopper/backward/consumer.cuh"
#include "attention/dense/hopper/backward/loaders.cuh"
#include "core/tensor_map.h"
#include "device/launch.cuh"

namespace merganser::attention::dense::hopper::backward {
namespace {

template <typename B>
__global__ void __launch_bounds__(kThreads, 1)
    attention_hopper_backward_kernel(const __grid_constant__ Parameters parameters) {
  constexpr int kAtLaunch = (64 << 10) / kThreads / 8 * 8;
  constexpr int kLoader = 24;  // They work in uniform registers.
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kLoader) / 2;
  if (threadIdx.x == 0) device::shared_storage<typename B::Shared>().init();
  __syncthreads();
  const int warp = device::warp_index();
  if (warp >= kGroupWarps) {
    wgmma::set_register_limit<kConsumer, kAtLaunch>();
    Consumer<B>(parameters, warp - kGroupWarps).run();
  } else {
    wgmma::set_register_limit<kLoader, kAtLaunch>();
    if (warp == 0) Loader<B>(parameters, 0).stream_heads();
    if (warp == 1) Loader<B>(parameters, 1).stream_values();
    if (warp == 2) Loader<B>(parameters, 2).load_owned();
  }
}

// The head or the value operand of one side.
CUtensorMap map_of(const BackwardProblem& p, Rows side, bool is_head, int box_rows) {
  if (p.masks.length(side) == 0) return {};
  const bool of_keys = side == Rows::keys;
  const View<4>& head = of_keys ? p.k : p.q;
  const View<4>& value = of_keys ? p.v : p.grad_out;
  return gpu::make_tensor_map(
      is_head ? head : value,
      {p.masks.batches, p.masks.length(side), of_keys ? p.kv_heads : p.heads,
       is_head ? p.head_size : p.value_size},
      {1, box_rows, 1, kBlockColumns}, gpu::Swizzle::rows_of_128_bytes);
}

template <typename B>
void launch(const BackwardProblem& p, const Plan& plan, const Context& context) {
  const Queue& queue = B::kSide == Rows::keys ? plan.key_queue : plan.query_queue;
  if (queue.most_jobs() == 0) return;
  const Parameters parameters{.owned_head = map_of(p, B::kSide, true, B::kOwnedRows),
                              .owned_value = map_of(p, B::kSide, false, B::kOwnedRows),
                              .streamed_head = map_of(p, other(B::kSide), true, B::kStep),
                              .streamed_value = map_of(p, other(B::kSide), false, B::kStep),
                              .masks = p.masks,
                              .scoring = p.scoring,
                              .unit = p.scoring.unit(),
                              .terms = plan.terms,
                              .queue = queue,
                              .grad_q = plan.grad_q,
                              .grad_k = plan.grad_k,
                              .grad_v = plan.grad_v,
                              .group = p.group(),
                              .has_grad_lse = static_cast<bool>(p.grad_lse)};
  const unsigned blocks = std::min(queue.most_jobs(), device_info(context.device).multiprocessors);
  device::launch(attention_hopper_backward_kernel<B>,
                 {blocks, kThreads, sizeof(typename B::Shared)}, context, parameters);
}

template <typename T, int kShape>
void run_shape(const BackwardProblem& p, const Plan& plan, const Context& context) {
  if constexpr (kShapes[kShape].can_fuse()) {
    if (plan.fused) return launch<Block<T, kShape, Pass::fused>>(p, plan, context);
  }
  launch<Block<T, kShape, Pass::keys>>(p, plan, context);
  launch<Block<T, kShape, Pass::queries>>(p, plan, context);
}

}  // namespace

void run_passes(const BackwardProblem& problem, const Plan& plan, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    [&]<int... kShape>(std::integer_sequence<int, kShape...>) {
      ((plan.shape == kShape ? run_shape<T, kShape>(problem, plan, context) : void()), ...);
    }(std::make_integer_sequence<int, std::size(kShapes)>{});
  });
}

}  // namespace merganser::attention::dense::hopper::backward
