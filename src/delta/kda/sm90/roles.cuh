#pragma once

#include "delta/kda/sm90/consumer.cuh"
#include "delta/kda/sm90/prepare.cuh"
#include "delta/kda/sm90/producer.cuh"
#include "device/warpgroup.cuh"

// The body of the sm90 kernels, persistent and warp-specialised. Chunks flow through a pipeline,
// from the producer warpgroup through one of four prepare warps to the two consumer warpgroups.
// Only the last role is serial. docs/kda-kernel.md explains the design.
namespace merganser::delta::kda::sm90 {

template <typename T, Rule kRule, Pass kPass, bool kCheckpoints = false,
          bool kFastGates = kRule == Rule::kda>
__device__ __forceinline__ void run_roles(const Parameters& parameters) {
  using Own = Registers<kRule, kFastGates>;
  auto& shared = shared_storage<Shared<kRule>>();
  const TileScheduler scheduler(parameters.problem, parameters.schedule, kPass);
  // With blocks to spare, two share each work tile. Both prepare every chunk, but each keeps only
  // half of the state, which leaves its other roles more of the multiprocessor.
  const bool paired = 2 * scheduler.size() <= gridDim.x;
  if (threadIdx.x < kStages<kRule>) {
    auto& stage = shared.stages[threadIdx.x];
    stage.full.init(kProducersPerStage<kRule>);
    stage.prepared.init(1);
    stage.empty.init(paired ? kConsumerWarps / 2 : kConsumerWarps);
  }
  if (threadIdx.x < kProducerWarps) shared.gates_full[threadIdx.x].init(1);
  if (threadIdx.x == 0) shared.first_index = paired ? blockIdx.x / 2 : blockIdx.x;
  __syncthreads();

  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    device::set_max_registers<Own::kConsumer, kRegistersAtLaunch>();
    if (!paired || warp / kWarpgroupWarps == blockIdx.x % 2)
      consumer_role<T, kPass, kCheckpoints, kFastGates>(parameters, shared, warp);
  } else if (warp < kConsumerWarps + kPrepareWarps) {
    device::set_max_registers<Own::kPrepare, kRegistersAtLaunch>();
    prepare_role<T, kPass, kFastGates>(parameters, shared, warp - kConsumerWarps);
  } else {
    device::set_max_registers<Own::kProducer, kRegistersAtLaunch>();
    producer_role<kPass, kFastGates>(parameters, shared, warp - kConsumerWarps - kPrepareWarps);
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

}  // namespace merganser::delta::kda::sm90
