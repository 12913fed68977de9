#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "attention/common/softmax_combine.cuh"
#include "attention/paged/gather.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/scheduler.cuh"
#include "attention/paged/sm80/row_group.cuh"
#include "device/dependent_launch.cuh"

// Paged and latent attention on mma.sync. Each thread block is one member of a worker.
namespace merganser::attention::paged::sm80 {

// Copies a split's blocks to shared memory, with zeros for every key outside the split.
template <typename C>
class KvLoader {
 public:
  __device__ KvLoader(const Problem& problem, const KvSplit& work)
      : problem_(problem),
        kv_(problem, work, first_key() + lookup_row<kWarpKeys, C::kRowBytes>()) {}

  __device__ void start_next_block(std::uint32_t stage) {
    const KeyRows rows = kv_.next(C::kElementBytes);
    copy(stage, rows.key, C::kLatent ? C::kKeySize : problem_.key_size);
    if constexpr (!C::kLatent) copy(stage + C::kValueOffset, rows.value, problem_.value_size);
  }

 private:
  static constexpr int kWarpKeys = C::kKeys / C::kWarps;

  __device__ static int first_key() {
    return static_cast<int>(threadIdx.x / kWarpSize) * kWarpKeys;
  }

  __device__ static void copy(std::uint32_t matrix, std::uint64_t own_row, int size) {
    gather_rows<kWarpKeys, C::kRowBytes, SmemLayout{C::kPitch}>(matrix + first_key() * C::kPitch,
                                                                own_row, size * C::kElementBytes);
  }

  const Problem& problem_;
  PagedKvIterator<C::kKeys, C::kLatent> kv_;
};

// Combines the row groups' results and the sinks, and writes eight channels for each thread.
template <typename C>
__device__ void epilogue(const Problem& problem, const Plan& plan, const KvSplit& work,
                         const typename C::Results& results) {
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
      const int source = row + i * kFragmentSize;
      const auto values =
          *reinterpret_cast<const device::Vector<float>*>(&results.values[source][channel]);
      combine.add(results.totals[source], values);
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
  const std::uint32_t stages = device::shared_address(storage.stages);
  device::allow_dependent_launch();

  WorkBuffer& work_buffer = storage.work_buffer;
  if (device::warp_index() == 0) {
    const TileScheduler scheduler = make_scheduler(problem, plan, static_cast<int>(blockIdx.y),
                                                   From::first_unit, static_cast<int>(blockIdx.x));
    if (threadIdx.x == 0) work_buffer.scheduler = scheduler;
    work_buffer.find(problem, plan, 0);
  }
  __syncthreads();

  for (int index = 0; work_buffer.found[index]; index ^= 1) {
    const KvSplit& work = work_buffer.work_tiles[index];
    const Range blocks = work.blocks;
    KvLoader<C> loader(problem, work);
    RowGroupWarp<C> warp(problem, work, storage);
    const auto refill = [&](int stage, int block) {
      if (block < blocks.end) loader.start_next_block(stages + stage * C::kStageBytes);
      device::cp_async::commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < C::kStages; ++stage) refill(stage, blocks.begin + stage);
    work_buffer.find(problem, plan, index ^ 1);

    // A stage is refilled as soon as it has been used, so that nearly all are always in flight.
#pragma unroll 1
    for (int block = blocks.begin, stage = 0; block < blocks.end; ++block) {
      device::cp_async::wait<C::kStages - 1>();
      __syncthreads();
      warp.attend_to_block(stages + stage * C::kStageBytes, block * C::kKeys);
      __syncthreads();
      refill(stage, block + C::kStages);
      stage = stage + 1 == C::kStages ? 0 : stage + 1;
    }
    warp.store_results();
    __syncthreads();
    epilogue<C>(problem, plan, work, storage.results);
    __syncthreads();
  }
}

template <typename C>
void launch(Problem problem, const Context& context) {
  constexpr float kScale = Operands<typename C::T, C::kFloat8>::kScale;
  problem.set_scale(problem.scale * kScale);
  problem.v_scale *= kScale;
  constexpr auto kKernel = paged_attention_kernel<C>;
  device::LaunchShape shape{.threads = C::kThreads,
                            .shared_bytes = sizeof(typename C::SharedStorage)};
  const int blocks = std::min(device::resident_clusters(kKernel, shape, context),
                              C::kBlocksPerSm * device_info(context.device).multiprocessors);
  const int members = std::gcd(problem.key_heads, kMostMembers);
  const Plan plan = make_plan(problem,
                              {.rows = C::kRows,
                               .members = members,
                               .keys = C::kKeys,
                               .workers = std::max(blocks / members, 1),
                               .setup_cost = 1,
                               .split_cost = 4},
                              context);
  shape.blocks = dim3(members, plan.tiling.workers);
  device::launch(kKernel, shape, context, with_missing_key(problem), plan);
  combine_splits(problem, plan, context);
}

}  // namespace merganser::attention::paged::sm80
