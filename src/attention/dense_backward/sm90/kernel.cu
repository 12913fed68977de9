#include <utility>

#include "attention/dense_backward/sm90/consumer.cuh"
#include "attention/dense_backward/sm90/producer.cuh"
#include "core/tensor_map.h"
#include "device/launch.cuh"

namespace merganser::attention::dense_backward::sm90 {
namespace {

template <typename C>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_sm90_kernel(const __grid_constant__ Parameters parameters) {
  constexpr int kAtLaunch = (64 << 10) / kThreads / 8 * 8;
  constexpr int kProducer = 24;  // They work in uniform registers.
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / 2;
  if (threadIdx.x == 0) device::shared_storage<typename C::SharedStorage>().init();
  __syncthreads();
  const int warp = device::warp_index();
  if (warp >= kWarpgroupWarps) {
    device::set_max_registers<kConsumer, kAtLaunch>();
    Consumer<C>(parameters, warp - kWarpgroupWarps).run();
  } else {
    device::set_max_registers<kProducer, kAtLaunch>();
    if (warp == 0) Producer<C>(parameters, 0).stream_qk();
    if (warp == 1) Producer<C>(parameters, 1).stream_vdo();
    if (warp == 2) Producer<C>(parameters, 2).load_owned();
  }
}

// The qk or the vdo operand of one side.
CUtensorMap map_of(const BackwardProblem& p, Rows side, bool is_qk, int box_rows) {
  if (p.masks.length(side) == 0) return {};
  const bool of_keys = side == Rows::keys;
  const View<4>& head = of_keys ? p.k : p.q;
  const View<4>& value = of_keys ? p.v : p.grad_out;
  return gpu::make_tensor_map(is_qk ? head : value,
                              {p.masks.batches, p.masks.length(side),
                               of_keys ? p.kv_heads : p.heads, is_qk ? p.head_size : p.value_size},
                              {1, box_rows, 1, kBlockColumns}, gpu::Swizzle::rows_of_128_bytes);
}

template <typename C>
void launch(const BackwardProblem& p, const Plan& plan, const Context& context) {
  const TileQueue& queue = C::kSide == Rows::keys ? plan.key_queue : plan.query_queue;
  if (queue.max_work_tiles() == 0) return;
  const Parameters parameters{.owned_qk = map_of(p, C::kSide, true, C::kOwnedRows),
                              .owned_vdo = map_of(p, C::kSide, false, C::kOwnedRows),
                              .streamed_qk = map_of(p, other(C::kSide), true, C::kStep),
                              .streamed_vdo = map_of(p, other(C::kSide), false, C::kStep),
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
  const unsigned blocks =
      std::min(queue.max_work_tiles(), device_info(context.device).multiprocessors);
  device::launch(attention_backward_sm90_kernel<C>,
                 {blocks, kThreads, sizeof(typename C::SharedStorage)}, context, parameters);
}

template <typename T, int kShape>
void run_shape(const BackwardProblem& p, const Plan& plan, const Context& context) {
  if constexpr (kShapes[kShape].can_fuse()) {
    if (plan.fused) return launch<Config<T, kShape, Pass::fused>>(p, plan, context);
  }
  launch<Config<T, kShape, Pass::keys>>(p, plan, context);
  launch<Config<T, kShape, Pass::queries>>(p, plan, context);
}

void run_passes(const BackwardProblem& problem, const Plan& plan, const Context& context) {
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    [&]<int... kShape>(std::integer_sequence<int, kShape...>) {
      ((plan.shape == kShape ? run_shape<T, kShape>(problem, plan, context) : void()), ...);
    }(std::make_integer_sequence<int, std::size(kShapes)>{});
  });
}

}  // namespace

void run(const BackwardProblem& problem, const Context& context) {
  const Plan plan = make_plan(problem, context.workspace);
  sort_row_blocks(problem.masks, plan, context);
  sm80::preprocess(problem, plan.terms, plan.cleared, context);
  run_passes(problem, plan, context);
  for (const Output& output : {plan.grad_q, plan.grad_k, plan.grad_v})
    postprocess(problem.masks, output, context);
  sm80::finish_gradients(problem, plan.terms, context);
}

}  // namespace merganser::attention::dense_backward::sm90
