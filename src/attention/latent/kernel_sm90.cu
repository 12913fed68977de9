#include <algorithm>

#include "attention/latent/loader.cuh"
#include "attention/latent/planner.cuh"
#include "attention/latent/scorer.cuh"
#include "attention/latent/summer.cuh"
#include "core/tensor_map.h"
#include "device/cluster.cuh"
#include "device/dependent_launch.cuh"

namespace merganser::attention::latent {
namespace {

// The loaders come first.
constexpr int kFirstScorerWarp = kGroupWarps;
constexpr int kFirstSummerWarp = kFirstScorerWarp + kGroupWarps;
constexpr int kPlannerWarp = kFirstSummerWarp;
constexpr int kThreads = (kFirstSummerWarp + kSummerWarps) * kWarpSize;

constexpr int kRegistersAtLaunch = 128;
constexpr int kLoaderRegisters = 24;
constexpr int kScorerRegisters = 168;
constexpr int kSummerRegisters = 160;

// By one warp.
__device__ void set_up(const Parameters& p, Shared& shared) {
  const int lane = device::lane_index();
  if (lane < kStages) {
    shared.signals[lane].filled.init_for_threads(kGroupWarps);
    shared.signals[lane].weighed.init(kGroupWarps);
    shared.signals[lane].emptied.init_for_threads(kSummerWarps *
                                                  (kWarpSize + p.cluster_blocks - 1));
  }
  if (lane < kPieceSlots) shared.pieces[lane].planned.init_for_threads(1);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    latent_hopper_kernel(const __grid_constant__ Parameters p) {
  namespace cluster = device::cluster;
  using device::wgmma::set_register_limit;
  auto& shared = device::shared_storage<Shared>();
  const int warp = device::warp_index();

  const bool paired = p.cluster_blocks > 1;

  if (warp == 0) {
    if (device::elect_one()) device::tma::prefetch_map(p.cache);
    set_up(p, shared);
  }
  if (warp == kPlannerWarp) start_planning(p, shared);
  device::allow_dependent_launch();
  __syncthreads();
  if (paired) cluster::arrive();

  if (warp >= kFirstSummerWarp) {
    if (paired) cluster::wait();
    set_register_limit<kSummerRegisters, kRegistersAtLaunch>();
    Summer<T> summer(p, shared, warp - kFirstSummerWarp);
    for_each_piece(
        shared, [&](const paged::Piece& piece) { summer.sum(piece); },
        [&](unsigned index) {
          if (device::warp_index() == kPlannerWarp) plan_ahead(p, shared, index);
        });
    // No block may leave while the other can still reach into it.
    if (paired) {
      cluster::arrive();
      cluster::wait();
    }
  } else if (warp >= kFirstScorerWarp) {
    if (paired) cluster::wait();
    set_register_limit<kScorerRegisters, kRegistersAtLaunch>();
    Scorer<T> scorer(p, shared, warp - kFirstScorerWarp);
    for_each_piece(shared, [&](const paged::Piece& piece) { scorer.score(piece); });
  } else {
    if (paired) cluster::wait();
    set_register_limit<kLoaderRegisters, kRegistersAtLaunch>();
    Loader loader(p, shared, warp);
    for_each_piece(shared, [&](const paged::Piece& piece) { loader.load(piece); });
  }
}

// A box is kBoxKeys whole rows, and lands as a SwizzledMatrix for each panel.
CUtensorMap map_cache(const paged::Problem& problem) {
  // An empty pool is never read, but its map needs an address.
  View<4> view = problem.pages > 0 ? problem.k_cache : problem.q;
  view.stride[0] = problem.pages > 0 ? view.stride[0] : 0;
  view.stride[2] = problem.pages > 0 ? view.stride[1] : 0;
  view.stride[1] = kPanelColumns;
  return gpu::make_tensor_map(view,
                              {std::max(problem.pages, 1), kKeyPanels,
                               std::max(problem.page_size, kBoxKeys), kPanelColumns},
                              {1, kKeyPanels, kBoxKeys, kPanelColumns},
                              gpu::Swizzle::rows_of_128_bytes);
}

int mean_rows(const paged::Problem& problem) {
  return problem.tokens * problem.heads / (problem.packed ? std::max(problem.requests, 1) : 1);
}

// Two blocks share the keys if a typical request has rows for both.
int cluster_blocks(const paged::Problem& problem) {
  return (problem.batch_invariant ? problem.heads : mean_rows(problem)) > kBlockRows ? 2 : 1;
}

}  // namespace

void attend_sm90(const paged::Problem& problem, const Context& context) {
  const int blocks = cluster_blocks(problem);
  const paged::Plan plan =
      paged::make_plan(problem,
                       {.rows = blocks * kBlockRows,
                        .keys = kStepKeys,
                        .workers = device_info(context.device).multiprocessors / blocks,
                        .piece_cost = blocks == 1 ? 2 : 3,
                        .split_cost = 16},
                       context);
  const Parameters parameters{.problem = problem,
                              .plan = plan,
                              .cluster_blocks = blocks,
                              .reads_once = mean_rows(problem) <= plan.tiling.rows,
                              .slack = kSlack / problem.unit.base2,
                              .cache = map_cache(problem)};
  device::dispatch_16_bit(problem.q.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(latent_hopper_kernel<T>,
                   {.blocks = plan.tiling.workers * blocks,
                    .threads = kThreads,
                    .shared_bytes = sizeof(Shared),
                    .cluster_blocks = blocks},
                   context, parameters);
  });
  paged::merge_pieces_sm90(problem, plan, context);
}

}  // namespace merganser::attention::latent
