#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "attention/common/softmax_combine.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/scheduler.cuh"
#include "attention/paged/sm80/mainloop.cuh"
#include "device/launch.cuh"

// Paged and latent attention on mma.sync. Each thread block is one member of a worker.
namespace merganser::attention::paged::sm80 {

// Combines the row groups' results and the sinks, and writes eight channels for each thread.
template <typename C>
__device__ void epilogue(const Problem& problem, const Plan& plan, const KvSplit& work,
                         const typename C::Result* results) {
  constexpr int kRowVectors = C::kValueSize / kVectorWidth;
  const int channel = static_cast<int>(threadIdx.x) % kRowVectors * kVectorWidth;
  if (channel >= problem.value_size) return;
  const int sources = row_groups_split_keys(work) ? C::kRowGroups : 1;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x) / kRowVectors; row < work.rows;
       row += C::kThreads / kRowVectors) {
    const KvSplit::TokenHead at = work.token_head(problem, row);
    SoftmaxCombine combine(problem.unit);
#pragma unroll 1
    for (int i = 0; i < sources; ++i) {
      const auto& source = results[row + i * kFragmentSize];
      const auto values = *reinterpret_cast<const device::Vector<float>*>(&source.values[channel]);
      combine.add(source.stats, values);
    }
    if (work.whole()) {
      combine.add_sink(problem, work.request, at.head);
      combine.store<typename C::T>(problem.out, problem.lse, work.request.batch, at.token, at.head,
                                   channel);
    } else {
      const std::int64_t partial = plan.partial(work, work.split, row);
      const auto values = combine.values<float>();
      const auto carrying = device::Vector<float>::from(
          [&](int i) { return carrying_sum(values[i], combine.stats().sum, i); });
      device::store_aligned_if(true, carrying,
                               plan.partial_out + partial * problem.value_size + channel);
      if (channel == 0) plan.partial_maxima[partial] = combine.stats().maximum;
    }
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    paged_attention_kernel(const __grid_constant__ Problem problem,
                           const __grid_constant__ Plan plan) {
  auto& storage = device::shared_storage<typename C::SharedStorage>();

  WorkBuffer& work_buffer = storage.work_buffer;
  work_buffer.start(problem, plan, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x));
  __syncthreads();

  for (int index = 0; work_buffer.found[index]; index ^= 1) {
    const KvSplit& work = work_buffer.work_tiles[index];
    attend_to_split<C>(problem, work, storage, [&] { work_buffer.find(problem, plan, index ^ 1); });
    __syncthreads();
    epilogue<C>(problem, plan, work, storage.results);
    __syncthreads();
  }
}

template <typename C>
Plan plan_for(const Problem& problem, int tile_rows, int blocks, const Context& context) {
  const int members = std::gcd(problem.key_heads, kMostMembers);
  return make_plan(problem,
                   {.rows = tile_rows,
                    .members = members,
                    .keys = C::kKeys,
                    .workers = std::max(blocks / members, 1),
                    .setup_cost = 1,
                    .split_cost = 4},
                   context);
}

template <typename C>
void launch(const Problem& call, const Context& context) {
  const Problem problem = prepared<C>(call);
  constexpr auto kKernel = paged_attention_kernel<C>;
  device::LaunchShape shape{.threads = C::kThreads,
                            .shared_bytes = sizeof(typename C::SharedStorage)};
  const int blocks = std::min(device::resident_clusters(kKernel, shape, context),
                              C::kBlocksPerSm * device_info(context.device).multiprocessors);
  const Plan plan = plan_for<C>(problem, C::kRows, blocks, context);
  shape.blocks = dim3(plan.tiling.members, plan.tiling.workers);
  device::launch(kKernel, shape, context, problem, plan);
  combine_splits(problem, plan, context);
}

}  // namespace merganser::attention::paged::sm80
