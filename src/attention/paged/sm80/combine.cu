#include <algorithm>
#include <cstdint>

#include "attention/common/softmax_combine.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/scheduler.cuh"
#include "device/dependent_launch.cuh"

// Split-KV's combine kernel. Its blocks find their work from the lengths, which they can do before
// the attention kernel has ended.
namespace merganser::attention::paged {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kSplitsAtOnce = 4;  // of one thread

__device__ int vectors_of(const Problem& problem, const KvSplit& work) {
  return work.rows * (problem.value_size / kVectorWidth);
}

// The blocks along the grid's z divide these vectors of a tile.
__device__ void combine_vectors(const Problem& problem, const Plan& plan, const KvSplit& work,
                                Range vectors) {
  const int row_vectors = problem.value_size / kVectorWidth;
  const int end = vectors.end;
  const auto slice = static_cast<int>(blockIdx.z);
  const auto slices = static_cast<int>(gridDim.z);
  // So many lanes divide a vector's splits among them.
  const int lanes = min(1 << (32 - __clz(ceil_div(work.splits, kSplitsAtOnce) - 1)), kWarpSize);
  const int own = static_cast<int>(threadIdx.x) % lanes;
  const int step = kCombineThreads / lanes;

  // The first block starts early, so it makes a dry run of one round. That brings these
  // instructions into L2 for all, which takes longer than running them.
  std::uint32_t warms_up = blockIdx.x < 2 && blockIdx.y == 0 ? 1 : 0;
#pragma unroll 1
  for (int first = vectors.begin + slice * step; first < end;
       first += warms_up != 0 ? 0 : slices * step, warms_up = 0) {
    device::pin(warms_up);
    if (warms_up == 0) device::wait_for_previous_kernel();
    const int vector = first + static_cast<int>(threadIdx.x) / lanes;
    const bool exists = vector < end && warms_up == 0;
    const int row = vector / row_vectors;
    const int channel = vector % row_vectors * kVectorWidth;
    SoftmaxCombine combine(problem.unit);
    for (int split = own; split < work.splits; split += lanes * kSplitsAtOnce) {
      float maxima[kSplitsAtOnce];
      device::Vector<float> values[kSplitsAtOnce]{};
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const bool real = exists && split + i * lanes < work.splits;
        const std::int64_t partial = plan.partial(work, split + i * lanes, row);
        maxima[i] = real ? __ldcg(plan.partial_maxima + partial) : 0;
        device::load_aligned_if<device::Reuse::none>(
            real, values[i], plan.partial_out + partial * problem.value_size + channel);
      }
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const float sum = take_carried_sum(values[i]);
        combine.add({maxima[i], sum}, values[i]);
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      combine.add_from_lane_above(distance);

    const bool writes = exists && own == 0;
    const auto [token, query_head] = work.token_head(problem, row);
    const int batch = work.request.batch;
    if (writes) combine.add_sink(problem, work.request, query_head);
    if (problem.out.dtype == DType::bfloat16) {
      combine.store<device::bf16>(problem.out, problem.lse, batch, token, query_head, channel,
                                  writes);
    } else {
      combine.store<device::fp16>(problem.out, problem.lse, batch, token, query_head, channel,
                                  writes);
    }
  }
}

// The workers that shared a tile's keys now share its rows, so each reads about as much as it
// wrote. Only a worker's first tile and its last can be split, and each of the two has blocks of
// its own.
__device__ void combine_shares(const Problem& problem, const Plan& plan) {
  const bool last = blockIdx.x % 2 == 1;
  // The scheduler takes more instructions than the rest, so one warp runs it for all.
  alignas(KvSplit) __shared__ char storage[sizeof(KvSplit)];
  auto& work = *reinterpret_cast<KvSplit*>(storage);
  bool is_split = false;
  if (device::warp_index() == 0) {
    TileScheduler scheduler =
        make_scheduler(problem, plan, static_cast<int>(blockIdx.x / 2),
                       last ? From::last_unit : From::first_unit, static_cast<int>(blockIdx.y));
    KvSplit found;
    is_split = scheduler.next(problem, plan, found) && !found.whole() && (found.split == 0) == last;
    if (is_split && threadIdx.x == 0) work = found;
  }
  if (__syncthreads_or(static_cast<int>(is_split)) == 0) return;
  const int vectors = vectors_of(problem, work);
  const int share = ceil_div(vectors, work.splits);
  combine_vectors(problem, plan, work,
                  {work.split * share, min((work.split + 1) * share, vectors)});
}

// Each key head of each request has blocks of its own.
__device__ void combine_fixed_splits(const Problem& problem, const Plan& plan) {
  const Request request = problem.request(static_cast<int>(blockIdx.x / problem.key_heads));
  KvSplit all_rows{.request = request,
                   .key_head = static_cast<int>(blockIdx.x % problem.key_heads),
                   .rows = request.queries * problem.group,
                   .splits = plan.workload(problem, request).splits};
  if (all_rows.whole()) return;
  all_rows.first_partial = plan.first_fixed_partial(all_rows);
  combine_vectors(problem, plan, all_rows, {0, vectors_of(problem, all_rows)});
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_splits_kernel(const __grid_constant__ Problem problem,
                          const __grid_constant__ Plan plan) {
  if (plan.fixed_splits != 0) {
    combine_fixed_splits(problem, plan);
  } else if (plan.short_keys == 0 || !all_are_short(problem, plan)) {
    combine_shares(problem, plan);
  }
  if (blockIdx.x == 0) device::wait_for_previous_kernel();
}

device::LaunchShape combine_shape(const Problem& problem, const Plan& plan) {
  constexpr int kRounds = 2;
  constexpr int kMostSlices = 8;  // for each runs the scheduler
  const int vectors =
      std::min(plan.tiling.rows, plan.head_stride) * problem.value_size / kVectorWidth;
  const dim3 for_shares(2 * plan.tiling.workers, plan.tiling.members,
                        std::min(ceil_div(vectors, 2 * kRounds * kCombineThreads), kMostSlices));
  const dim3 for_fixed_splits(std::max(problem.requests, 1) * problem.key_heads, 1,
                              ceil_div(vectors, kCombineThreads));
  return {.blocks = plan.fixed_splits == 0 ? for_shares : for_fixed_splits,
          .threads = kCombineThreads};
}

}  // namespace

void combine_splits(const Problem& problem, const Plan& plan, const Context& context) {
  if (!plan.may_split()) return;
  device::launch_dependent(combine_splits_kernel, combine_shape(problem, plan), context, problem,
                           plan);
}

}  // namespace merganser::attention::paged
