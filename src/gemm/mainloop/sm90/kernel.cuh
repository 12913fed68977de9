#pragma once

#include <utility>

#include "device/dependent_launch.cuh"
#include "gemm/mainloop/sm90/consumer.cuh"
#include "gemm/mainloop/sm90/producer.cuh"
#include "gemm/mainloop/sm90/scheduler.cuh"

// The persistent, warp-specialised kernel of dense and grouped products. It has three policies:
//
//   Scheduler  which work tiles a cluster takes. Each role follows them with a Cursor.
//   Producer   how the operands reach the stages.
//   Tile       the stages' layout, and the consumers' main loop and epilogue.
//
// See docs/gemm-kernel.md.
namespace merganser::matmul::sm90 {

template <typename Tile, typename Scheduler, typename Producer>
struct Parameters {
  Tiling tiling;
  Divisor cluster_blocks;
  Scheduler scheduler;
  Producer producer;
  Tile tile;
};

template <typename Tile>
inline constexpr int kThreads = (kWarpgroupWarps + Tile::kConsumerWarps) * kWarpSize;

// Whether a kernel with this Producer may start while the one before it runs.
template <typename Producer>
inline constexpr bool kIsChained = std::is_same_v<Producer, TmaProducer>;

template <typename Block>
__device__ __forceinline__ void consume(const Block& block, const typename Block::Tile& tile,
                                        int warp) {
  constexpr bool kRagged = Block::Scheduler::kRagged;
  PipelineConsumer pipeline(block);
  typename Block::Tile::template Consumer<Block> consumer(tile, block, warp);
  typename Block::Cursor cursor(block);
#pragma unroll 1
  for (; kRagged ? device::uniform(cursor.valid()) : cursor.valid(); cursor.advance()) {
    if (!kRagged || device::uniform(consumer.takes_part(cursor.output()))) {
      consumer.run(cursor, pipeline);
    } else {
      pipeline.skip(cursor.k_tiles());
    }
  }
  cursor.finish(warp);
  // No block may leave while another can still reach into it. Split-K has arrived already.
  if (block.tiling.cluster_blocks() > 1) {
    if (block.tiling.splits == 1) device::cluster::arrive();
    device::cluster::wait();
  }
  consumer.finish();
}

template <typename Tile, typename Scheduler, typename Producer>
__global__ void __launch_bounds__(kThreads<Tile>, 1)
    gemm_sm90_kernel(const __grid_constant__ Parameters<Tile, Scheduler, Producer> p) {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  __trap();  // A user's file may be compiled for other cards too.
#else
  // The producers give most of their registers to the consumers, unless all have the most already.
  constexpr int kConsumerWarpgroups = Tile::kConsumerWarps / kWarpgroupWarps;
  constexpr int kAtLaunch = (64 << 10) / kThreads<Tile> / 8 * 8;
  constexpr int kProducer = kConsumerWarpgroups == 1 ? kAtLaunch : 56 - 8 * kConsumerWarpgroups;
  constexpr int kConsumer = kAtLaunch + (kAtLaunch - kProducer) / kConsumerWarpgroups;
  using Own = Block<Tile, Scheduler>;
  const Own block{.shared = device::shared_storage<typename Own::SharedStorage>(),
                  .tiling = p.tiling,
                  .scheduler = p.scheduler,
                  .cluster = p.cluster_blocks.quotient(blockIdx.x),
                  .coord = {p.tiling, p.cluster_blocks.remainder(blockIdx.x)}};
  const int warp = device::warp_index();
  // In this order ptxas puts the producers' code first, which starts the first loads a microsecond
  // sooner.
  if (warp >= kWarpgroupWarps) {
    if (warp == kWarpgroupWarps) block.set_up(p.producer.arrivals(block));
    block.wait_for_set_up();
    if constexpr (kIsChained<Producer>) device::wait_for_previous_kernel();
    device::set_max_registers<kConsumer, kAtLaunch>();
    consume(block, p.tile, warp - kWarpgroupWarps);
  } else {
    device::set_max_registers<kProducer, kAtLaunch>();
    if constexpr (Scheduler::kHasWarp) {
      if (warp == kWarpgroupWarps - 1) return p.scheduler.run(block);
    }
    p.producer.run(block, warp);
  }
#endif
}

template <typename Tile, typename Scheduler, typename Producer>
void launch_kernel(const Tiling& tiling, const Tile& tile, const Scheduler& scheduler,
                   const Producer& producer, const Context& context) {
  constexpr auto kKernel = gemm_sm90_kernel<Tile, Scheduler, Producer>;
  const device::LaunchShape shape{
      .blocks = scheduler.clusters * tiling.cluster_blocks(),
      .threads = kThreads<Tile>,
      .shared_bytes = sizeof(typename Block<Tile, Scheduler>::SharedStorage),
      .cluster_blocks = tiling.cluster_blocks()};
  const Parameters<Tile, Scheduler, Producer> p{tiling, Divisor(tiling.cluster_blocks()), scheduler,
                                                producer, tile};
  if constexpr (kIsChained<Producer>) {
    device::launch_dependent(kKernel, shape, context, p);
  } else {
    device::launch(kKernel, shape, context, p);
  }
}

// Builds a RowTile for each of kTiles, and calls use(tile) with the tiling's.
template <const auto& kTiles, typename Format, typename Epilogue, typename Use>
void with_tile(const Product& p, const Tiling& tiling, const Epilogue& epilogue, Use&& use) {
  const auto use_if_chosen = [&]<std::size_t kIndex>(std::integral_constant<std::size_t, kIndex>) {
    using Tile = RowTile<kTiles[kIndex].rows, kTiles[kIndex].columns, Format, Epilogue>;
    if (tiling.rows == Tile::kRows && tiling.columns == Tile::kColumns) use(Tile(p, epilogue));
  };
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (use_if_chosen(std::integral_constant<std::size_t, kIndices>{}), ...);
  }(std::make_index_sequence<kTiles.size()>{});
}

// Runs a dense product on the one of kTiles that suits it. It must pass tma_refusal and
// tiling_refusal.
template <const auto& kTiles, typename Format = Format16Bit, typename Epilogue>
void launch(const Product& p, const Epilogue& epilogue, const Context& context) {
  if (p.empty()) return;
  const Tiling tiling = choose_tiling(p, kTiles, context);
  const StaticScheduler scheduler(p, tiling, ceil_div(p.k, kTileKBytes / size_of(p.a.dtype)),
                                  device_info(context.device).multiprocessors);
  const TmaProducer producer(p, tiling);
  with_tile<kTiles, Format>(p, tiling, epilogue, [&](const auto& tile) {
    launch_kernel(tiling, tile, scheduler, producer, context);
  });
}

}  // namespace merganser::matmul::sm90
