#pragma once

#include "delta/kda/hopper/gate_role.cuh"
#include "delta/kda/hopper/prepare_role.cuh"
#include "delta/kda/hopper/state_role.cuh"

// The Hopper kernel: persistent and warp-specialised. Chunks flow through a ring of stages, from
// the gate warpgroup through one of four prepare warps to the two state warpgroups. Only the last
// role is serial. docs/kda-kernel.md explains the design.
namespace merganser::delta::hopper {

inline constexpr int kRegistersAtLaunch = 128;
template <Rule kRule>
inline constexpr int kStateRegisters = kRule == Rule::kda ? 152 : 168;
template <Rule kRule>
inline constexpr int kGateRegisters = kRule == Rule::kda ? 64 : 56;
template <Rule kRule>
inline constexpr int kPrepareRegisters =
    4 * kRegistersAtLaunch - 2 * kStateRegisters<kRule> - kGateRegisters<kRule>;

// The body of a kernel.
template <typename T, Rule kRule, Pass kPass, bool kCheckpoints = false>
__device__ __forceinline__ void run_roles(const Parameters& parameters) {
  auto& shared = shared_storage<Shared<kRule>>();
  const ItemQueue queue(parameters.problem, parameters.schedule, kPass);
  // With blocks to spare, two share each item. Both prepare every chunk, but each keeps only half
  // of the state, which leaves its other roles more of the multiprocessor.
  const bool paired = 2 * queue.size() <= gridDim.x;
  if (threadIdx.x < kStages<kRule>) {
    auto& stage = shared.stages[threadIdx.x];
    stage.loaded.init(kFillingWarps<kRule>);
    stage.prepared.init(1);
    stage.consumed.init(paired ? kStateWarps / 2 : kStateWarps);
  }
  if (threadIdx.x < kGateWarps) shared.gates_landed[threadIdx.x].init(1);
  if (threadIdx.x == 0) shared.first_index = paired ? blockIdx.x / 2 : blockIdx.x;
  __syncthreads();

  const int warp = warp_index();
  if (warp < kStateWarps) {
    wgmma::set_register_limit<kStateRegisters<kRule>, kRegistersAtLaunch>();
    if (!paired || warp / 4 == blockIdx.x % 2)
      state_role<T, kPass, kCheckpoints>(parameters, shared, warp);
  } else if (warp < kStateWarps + kPrepareWarps) {
    wgmma::set_register_limit<kPrepareRegisters<kRule>, kRegistersAtLaunch>();
    prepare_role<T, kPass>(parameters, shared, warp - kStateWarps);
  } else {
    wgmma::set_register_limit<kGateRegisters<kRule>, kRegistersAtLaunch>();
    gate_role<kPass>(parameters, shared, warp - kStateWarps - kPrepareWarps);
  }
}

// Calls visit.template operator()<T, kRule>().
void dispatch_kernel(const KdaProblem& problem, auto&& visit) {
  dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    if (problem.rule == Rule::kda) return visit.template operator()<T, Rule::kda>();
    visit.template operator()<T, Rule::gated_delta>();
  });
}

inline Parameters make_parameters(const KdaProblem& problem, const Schedule& schedule) {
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
    if (problem.rule == Rule::kda)
      parameters.g = map(problem.g, problem.heads, kGateChannelsPerWarp, gpu::Swizzle::none);
  }
  return parameters;
}

}  // namespace merganser::delta::hopper
