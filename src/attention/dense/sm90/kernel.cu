#include "attention/dense/sm90/consumer.cuh"
#include "attention/dense/sm90/producer.cuh"
#include "core/tensor_map.h"
#include "device/launch.cuh"
#include "device/sm90/cluster.cuh"

namespace merganser::attention::dense::sm90 {
namespace {

// The first that suits is taken; TMA fills smaller heads with zeros.
constexpr auto kShapes = std::to_array<Shape>({
    {.head_size = 64, .value_size = 64, .warpgroups = 3, .keys = 128, .least_keys = 2048},
    {.head_size = 64, .value_size = 64, .warpgroups = 2, .keys = 128, .q_in_registers = true},
    {.head_size = 64, .value_size = 64, .warpgroups = 2, .keys = 128, .general = true},
    {.head_size = 128, .value_size = 128, .warpgroups = 3, .keys = 80, .least_keys = 6144},
    {.head_size = 128, .value_size = 128, .warpgroups = 2, .keys = 128, .q_in_registers = true},
    {.head_size = 128, .value_size = 128, .warpgroups = 2, .keys = 128, .general = true},
    {.head_size = 192, .value_size = 128, .warpgroups = 2, .keys = 128, .general = true},
    {.head_size = 256, .value_size = 256, .warpgroups = 2, .keys = 64},
    {.head_size = 256, .value_size = 256, .warpgroups = 2, .keys = 64, .general = true},
});

// By one warp.
template <typename C>
__device__ void init_barriers(typename C::SharedStorage& shared, int blocks) {
  shared.work_queue.init();
  const int lane = device::lane_index();
  if (lane == 0) shared.wants_work.init_for_threads(1);
  const auto init = [&]<int kStages>(device::Pipeline<kStages>& pipeline, int consumers) {
    if (lane < kStages) pipeline[lane].init(1, consumers);
  };
  init(shared.q_pipeline, kWarpgroupThreads);
  init(shared.k_pipeline, C::kConsumerWarps * blocks);
  init(shared.v_pipeline, C::kConsumerWarps * blocks);
}

template <typename T, std::size_t kIndex>
__global__ void __launch_bounds__(Config<kShapes[kIndex]>::kThreads, 1)
    attention_sm90_kernel(const __grid_constant__ Parameters parameters) {
  constexpr Shape kShape = kShapes[kIndex];
  using C = Config<kShape>;
  constexpr int kAtLaunch = (64 << 10) / C::kThreads / 8 * 8;
  constexpr int kProducer = kShape.warpgroups == 2 ? 40 : 32;
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / kShape.warpgroups;
  auto& shared = device::shared_storage<typename C::SharedStorage>();
  const int warp = device::warp_index();
  const int rank = static_cast<int>(blockIdx.x) & parameters.paired;
  const auto sync_pair = [&] {
    if (!parameters.paired) return;
    device::cluster::arrive();
    device::cluster::wait();
  };

  if (warp == 0) init_barriers<C>(shared, 1 + parameters.paired);
  if (warp == 1 && device::elect_one()) {
    for (const CUtensorMap* map : {&parameters.q, &parameters.k, &parameters.v})
      tma::prefetch_map(*map);
  }
  __syncthreads();
  sync_pair();
  if (warp >= kWarpgroupWarps) {
    device::set_max_registers<kConsumer, kAtLaunch>();
    Consumer<T, kShape>(parameters, shared, warp - kWarpgroupWarps).run();
    sync_pair();  // No block may leave while the other can still reach into it.
  } else {
    device::set_max_registers<kProducer, kAtLaunch>();
    if (warp == 0 && device::elect_one()) SchedulerWarp<kShape>(parameters, shared, rank).run();
    if (warp == 1 && device::elect_one()) KvProducer<kShape>(parameters, shared, rank).run();
  }
}

// With heads before rows, as the kernel gives its corners.
CUtensorMap map_of(View<4> view, std::array<std::int64_t, 4> shape, int box_rows) {
  std::swap(view.stride[1], view.stride[2]);
  return gpu::make_tensor_map(view, shape, {1, 1, box_rows, kBoxColumns},
                              gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
}

CUtensorMap key_map(const ForwardProblem& p, View<4> view, int width, int box_rows) {
  const Masks& masks = p.masks;
  // Every box then lies outside, so any memory will do.
  if (masks.keys == 0) return map_of(p.q, {1, 1, 1, 8}, box_rows);
  if (!masks.is_packed())
    return map_of(view, {masks.batches, p.kv_heads, masks.keys, width}, box_rows);
  view.stride[0] = view.stride[1];
  return map_of(view, {masks.keys, p.kv_heads, std::min(masks.keys, box_rows), width}, box_rows);
}

template <typename T, std::size_t kIndex>
void launch(const ForwardProblem& p, const Context& context) {
  constexpr Shape kShape = kShapes[kIndex];
  using C = Config<kShape>;
  const Masks& masks = p.masks;
  const int multiprocessors = device_info(context.device).multiprocessors;
  const bool paired = p.group() % 2 == 0 && masks.blocks.heads == 1;
  const int cluster_blocks = paired ? 2 : 1;
  const TileScheduler scheduler(p, kShape.queries(), cluster_blocks);
  const int clusters = std::min(scheduler.size(), multiprocessors / cluster_blocks);
  int* const tile_counter =
      clusters < scheduler.size() ? static_cast<int*>(context.workspace) : nullptr;
  if (tile_counter != nullptr) device::clear_counter(tile_counter, context);
  const Parameters parameters{
      .q = map_of(p.q, {masks.batches, p.heads, masks.queries, p.head_size}, kWarpgroupRows),
      .k = key_map(p, p.k, p.head_size, kShape.keys),
      .v = key_map(p, p.v, p.value_size, kShape.keys),
      .problem = p,
      .scheduler = scheduler,
      .unit = p.scoring.unit(),
      .paired = paired,
      .clusters = clusters,
      .tile_counter = tile_counter};
  device::launch(attention_sm90_kernel<T, kIndex>,
                 {.blocks = static_cast<unsigned>(clusters * cluster_blocks),
                  .threads = C::kThreads,
                  .shared_bytes = sizeof(typename C::SharedStorage),
                  .cluster_blocks = cluster_blocks},
                 context, parameters);
}

bool suits(const Shape& shape, const ForwardProblem& p) {
  if (p.head_size > shape.head_size || p.value_size > shape.value_size) return false;
  if (shape.general) return true;
  const Masks& masks = p.masks;
  if (has_extras(p.scoring, masks) || masks.blocks) return false;
  // By the mean lengths. Packed sequences count the rows before and after them too.
  const int sequences = std::max(masks.packed_sequences - 2, 1);
  const int queries = masks.queries / sequences;
  const std::int64_t reach = std::int64_t{1} + masks.window.left + masks.window.right;
  const auto padded = [&](int height) { return std::int64_t{ceil_div(queries, height)} * height; };
  return std::min<std::int64_t>(masks.keys / sequences, reach) >= shape.least_keys &&
         padded(shape.queries()) * 15 <= padded(2 * kWarpgroupRows) * 16;
}

template <std::size_t kIndex = 0>
void launch_first_that_suits(const ForwardProblem& p, const Context& context) {
  if (suits(kShapes[kIndex], p)) {
    if (p.q.dtype == DType::float16) return launch<device::fp16, kIndex>(p, context);
    launch<device::bf16, kIndex>(p, context);
  } else if constexpr (kIndex + 1 < kShapes.size()) {
    launch_first_that_suits<kIndex + 1>(p, context);
  }
}

}  // namespace

void run(const ForwardProblem& problem, const Context& context) {
  if (problem.masks.batches == 0 || problem.masks.queries == 0) return;
  launch_first_that_suits(problem, context);
  sm80::finish_output(problem, context);
}

}  // namespace merganser::attention::dense::sm90
