// The Hopper kernel: persistent and warp-specialised. Chunks flow through a ring of stages, from
// the gate warpgroup through one of four prepare warps to the two state warpgroups. Only the last
// role is serial. docs/kda-kernel.md explains the design.
#include <algorithm>

#include "core/gpu.h"
#include "delta/kda/hopper/gate_role.cuh"
#include "delta/kda/hopper/prepare_role.cuh"
#include "delta/kda/hopper/state_role.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

using namespace hopper;

constexpr int kRegistersAtLaunch = 128;
constexpr int kStateRegisters = 160;
constexpr int kPrepareRegisters = 128;
constexpr int kGateRegisters = 64;

template <typename T, Pass kPass>
__global__ void __launch_bounds__(kThreads, 1)
    kda_hopper_kernel(const __grid_constant__ Parameters parameters) {
  auto& shared = shared_storage<Shared>();
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  // With blocks to spare, two share each item. Both prepare every chunk, but each keeps only half
  // of the state, which leaves its other roles more of the multiprocessor.
  const bool paired = 2 * queue.size() <= gridDim.x;
  if (threadIdx.x < kStages) {
    Stage& stage = shared.stages[threadIdx.x];
    stage.loaded.init(kGateWarps);
    stage.prepared.init(1);
    stage.consumed.init(paired ? kStateWarps / 2 : kStateWarps);
  }
  if (threadIdx.x < kGateWarps) shared.gates_landed[threadIdx.x].init(1);
  if (threadIdx.x == 0) shared.first_index = paired ? blockIdx.x / 2 : blockIdx.x;
  __syncthreads();

  const int warp = warp_index();
  if (warp < kStateWarps) {
    wgmma::set_register_limit<kStateRegisters, kRegistersAtLaunch>();
    if (!paired || warp / 4 == blockIdx.x % 2) state_role<T, kPass>(parameters, shared, warp);
  } else if (warp < kStateWarps + kPrepareWarps) {
    wgmma::set_register_limit<kPrepareRegisters, kRegistersAtLaunch>();
    prepare_role<T, kPass>(parameters, shared, warp - kStateWarps);
  } else {
    wgmma::set_register_limit<kGateRegisters, kRegistersAtLaunch>();
    dispatch_float(parameters.problem.g.dtype, [&]<typename G>(std::type_identity<G>) {
      dispatch_gate(parameters.problem.gate, [&](auto gate) {
        gate_role<G, gate(), kPass>(parameters, shared, warp - kStateWarps - kPrepareWarps);
      });
    });
  }
}

void launch_pass(const KdaProblem& problem, const Schedule& schedule, Pass pass, int blocks,
                 const Context& context) {
  Parameters parameters{.problem = problem,
                        .schedule = schedule,
                        .out_row_bytes = static_cast<unsigned>(problem.out.stride[1] * 2)};
  if (problem.tokens > 0) {
    const auto map = [&](const View<4>& view, int heads, int channels, gpu::Swizzle swizzle) {
      return gpu::make_tensor_map(view, {problem.batches, problem.tokens, heads, kHeadSize},
                                  {1, kChunk, 1, channels}, swizzle);
    };
    parameters.q = map(problem.q, problem.key_heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.k = map(problem.k, problem.key_heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.v = map(problem.v, problem.heads, kBoxChannels, gpu::Swizzle::rows_of_128_bytes);
    parameters.g = map(problem.g, problem.heads, kGateChannelsPerWarp, gpu::Swizzle::none);
  }
  blocks = std::min(2 * blocks, device_info(context.device).multiprocessors);
  dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    launch(pass == Pass::output ? kda_hopper_kernel<T, Pass::output>
                                : kda_hopper_kernel<T, Pass::summary>,
           {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = sizeof(Shared)}, context,
           parameters);
  });
}

}  // namespace

void kda_sm90(const KdaProblem& problem, const Context& context) {
  const CostModel cost{.blocks = device_info(context.device).multiprocessors,
                       .summary_chunk = 0.8F,
                       .run_start = 7,
                       .chain_link = 0.65F};
  run_passes(problem, cost, launch_pass, context);
}

}  // namespace merganser::delta
