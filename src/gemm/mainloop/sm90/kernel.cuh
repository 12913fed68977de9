#pragma once

#include <utility>

#include "device/launch.cuh"
#include "device/warpgroup.cuh"
#include "gemm/mainloop/sm90/config.h"
#include "gemm/mainloop/sm90/consumer.cuh"
#include "gemm/mainloop/sm90/producer.cuh"
#include "gemm/mainloop/sm90/split_k.cuh"

// The persistent, warp-specialised kernel, made of a scheduler, a main loop and an epilogue. See
// docs/gemm-kernel.md.
namespace merganser::matmul::sm90 {

namespace cluster = device::cluster;

template <typename Scheduler, typename Mainloop, typename Epilogue>
struct Parameters {
  Tiling tiling;
  Divisor cluster_blocks;
  unsigned clusters;
  int columns;  // of the product, or of each half
  bool pairs_halves;
  Scheduler scheduler;
  TmaBoxes boxes[2];  // of a and b
  Mainloop mainloop;
  CUtensorMap maps[2];
  Epilogue epilogue;
};

template <typename Config, typename Scheduler, typename Mainloop, typename Epilogue>
class Roles {
 public:
  static constexpr int kOperandWarps = 2;

  __device__ explicit Roles(const Parameters<Scheduler, Mainloop, Epilogue>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<typename Config::Shared>()),
        first_index_(p_.cluster_blocks.quotient(blockIdx.x)),
        coord_(p_.tiling, p_.cluster_blocks.remainder(blockIdx.x)) {}

  // Pinned, or the compiler would leave the work until after wait_for_set_up.
  [[nodiscard]] __device__ WorkTile first_work() const {
    WorkTile work = p_.scheduler.work(first_index_, coord_);
    asm volatile(""
                 : "+r"(work.row), "+r"(work.column), "+r"(work.first_k_tile), "+r"(work.k_tiles));
    return work;
  }

  // By one warp.
  __device__ void set_up() const {
    const int stage = device::lane_index();
    if (stage >= Config::kStages) return;
    auto& [full, empty] = shared_.pipeline[stage];
    full.init_for_threads(kOperandWarps + (p_.mainloop.has_scales() ? kWarpSize : 0));
    empty.init_for_threads(Config::kConsumerWarps * p_.tiling.multicast_blocks());
    if constexpr (kMayScale) {
      if (!p_.mainloop.has_scales()) Mainloop::set_up(shared_.scales[stage]);
    }
  }

  // By every warp, from within its role: a kernel's code starts out in no cache, and the roles then
  // wait for theirs side by side.
  __device__ void wait_for_set_up() const {
    device::sync_roles();
    if (p_.tiling.multicast_blocks() == 1) return;
    cluster::arrive();
    cluster::wait();
  }

  // By one thread for each operand.
  __device__ __forceinline__ void produce_operand(int which, const WorkTile& first) const {
    for_each_free_stage(
        first,
        [&](const WorkTile& work) {
          return OperandLoader(p_.maps[which], p_.boxes[which], work,
                               which == 0 ? work.row : work.column, coord_);
        },
        [&](OperandLoader& loader, int stage, bool loads) {
          auto& [a, b] = shared_.stages[stage];
          const std::uint32_t barrier =
              shared_.pipeline[stage].full.arrive_expect_tx(loads ? loader.stage_bytes() : 0);
          if (loads) loader.load_next(which == 0 ? &a[0] : &b[0], barrier);
        });
  }

  // By one warp.
  __device__ __forceinline__ void produce_scales(const WorkTile& first) const {
    if constexpr (kMayScale) {
      for_each_free_stage(
          first,
          [&](const WorkTile& work) { return p_.mainloop.template scale_loader<Config>(work); },
          [&](auto& loader, int stage, bool loads) {
            if (loads) loader.load_next(shared_.scales[stage]);
            shared_.pipeline[stage].full.arrive_after_cp_async();
          });
      device::cp_async::wait_all();
    }
  }

  __device__ __forceinline__ void consume(int warp) const {
    PipelineConsumer<Config> pipeline(shared_.pipeline, p_.tiling, coord_);
    typename Config::Io io(shared_.staging[warp]);
    if constexpr (requires { p_.epilogue.prefetch_maps(); }) {
      if (warp == 0 && device::elect_one()) p_.epilogue.prefetch_maps();
    }
    const SplitKReducer<Config> split(shared_.stages, warp, p_.tiling, coord_);
    const bool is_split = p_.tiling.splits > 1;
#pragma unroll 1
    for (unsigned index = first_index_; index < p_.scheduler.cluster_tiles();
         index += p_.clusters) {
      if (prefetches(p_.epilogue)) [[unlikely]]
        prefetch(area_of(index, warp, split));
      const int k_tiles = p_.scheduler.k_tiles(index, coord_);
      Accumulator acc;
      p_.mainloop.start(acc.strips, shared_, pipeline, warp / kWarpgroupWarps, k_tiles);

      // The last wgmmas are still in flight, so this costs nothing here.
      device::pin(index);
      const Place area = area_of(index, warp, split);
      const bool writes = area.rows > 0 && area.columns > 0;
      acc.cover(area, gap());
      const auto loaded = load_ahead(acc, writes);

      p_.mainloop.finish(acc.strips, pipeline);
      if (is_split || k_tiles == 0) [[unlikely]] {
        if (k_tiles == 0) clear(acc.strips);
        if (is_split) split.reduce(acc.strips, area, halves());
      }
      if (!writes) continue;
      if constexpr (TakesWarpAccumulator<Epilogue>) {
        p_.epilogue(acc, io, loaded);
      } else {
        finish_by_patches(acc, area, io);
      }
    }
    // No block may leave while another can still reach into it.
    if (p_.tiling.cluster_blocks() > 1) {
      if (!is_split) cluster::arrive();
      cluster::wait();
    }
    io.finish();
  }

 private:
  static constexpr bool kMayScale = !std::is_empty_v<typename Mainloop::StageScales>;
  using Accumulator = WarpAccumulator<Config::kStrips>;

  [[nodiscard]] __device__ bool halves() const {
    return Config::kColumns % (2 * Strip::kColumns) == 0 && p_.pairs_halves;
  }
  [[nodiscard]] __device__ int gap() const { return halves() ? p_.columns : 0; }

  // Calls fill(loader, stage, loads) for each K tile, with the loader that start(work) gave. A tile
  // with K = 0 takes one stage with nothing in it, which spares the main loops a case.
  template <typename Start, typename Fill>
  __device__ __forceinline__ void for_each_free_stage(WorkTile work, Start&& start,
                                                      Fill&& fill) const {
    typename Config::Pipeline::State state(shared_.pipeline);
#pragma unroll 1
    for (unsigned index = first_index_; index < p_.scheduler.cluster_tiles();) {
      auto loader = start(work);
      int k_tiles = work.k_tiles;
#pragma unroll 1
      do {
        state.producer_acquire();
        fill(loader, state.index(), k_tiles > 0);
        state.advance();
      } while (--k_tiles > 0);
      index += p_.clusters;
      work = p_.scheduler.work(index, coord_);
    }
  }

  // What a consumer warp finishes of a tile; with halves, in the first.
  [[nodiscard]] __device__ Place area_of(unsigned index, int warp,
                                         const SplitKReducer<Config>& split) const {
    const WorkTile work = p_.scheduler.work(index, coord_);
    const int row = work.row + warp * Strip::kRows;
    Place area{.batch = {work.batch[0], work.batch[1]},
               .row = row,
               .column = work.column,
               .rows = min(work.row_end - row, Strip::kRows),
               .columns = min(p_.columns - work.column,
                              halves() ? Config::kColumns / 2 : Config::kColumns)};
    if (p_.tiling.splits > 1) split.narrow(area, halves());
    return area;
  }

  __device__ void prefetch(Place area) const {
    if (area.rows <= 0 || area.columns <= 0) return;
#pragma unroll 1
    for (int half = 0; half < (halves() ? 2 : 1); ++half, area.column += p_.columns)
      prefetch_for(p_.epilogue, area);
  }

  __device__ auto load_ahead(const Accumulator& acc, bool wanted) const {
    if constexpr (TakesWarpAccumulator<Epilogue>) {
      return wanted ? p_.epilogue.load_ahead(acc) : decltype(p_.epilogue.load_ahead(acc)){};
    } else {
      return nullptr;
    }
  }

  __device__ __forceinline__ void finish_by_patches(const Accumulator& acc, const Place& area,
                                                    Config::Io& io) const {
    const int stride = halves() ? 1 : 2;
#pragma unroll 1
    for (int first = 0; first * Strip::kColumns < area.columns; first += stride) {
      Place rest = area;
      rest.column += first * Strip::kColumns;
      rest.columns = min(area.columns - first * Strip::kColumns, stride * Strip::kColumns);
      Patch patch{.strips = {pick(acc.strips, first),
                             pick(acc.strips, first + (halves() ? Config::kStrips / 2 : 1))}};
      patch.cover(rest, gap());
      p_.epilogue(patch, io);
    }
  }

  const Parameters<Scheduler, Mainloop, Epilogue>& p_;
  Config::Shared& shared_;
  unsigned first_index_;
  ClusterCoord coord_;
};

template <typename Config, typename Scheduler, typename Mainloop, typename Epilogue>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_sm90_kernel(const __grid_constant__ Parameters<Scheduler, Mainloop, Epilogue> parameters) {
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  __trap();  // A user's file may be compiled for other cards too.
#else
  // The producers give most of their registers to the consumers, unless all have the most already.
  constexpr bool kMovesRegisters = Config::kConsumerWarpgroups > 1;
  constexpr int kAtLaunch = (64 << 10) / Config::kThreads / 8 * 8;
  constexpr int kProducerRegisters = Config::kConsumerWarpgroups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters =
      kAtLaunch + (kAtLaunch - kProducerRegisters) / Config::kConsumerWarpgroups;
  const Roles<Config, Scheduler, Mainloop, Epilogue> roles(parameters);
  const int warp = device::warp_index();
  // In this order ptxas puts the producers' code first, which starts the first loads a microsecond
  // sooner.
  if (warp >= kWarpgroupWarps) {
    if (warp == kWarpgroupWarps) roles.set_up();
    roles.wait_for_set_up();
    if constexpr (kMovesRegisters) device::set_max_registers<kConsumerRegisters, kAtLaunch>();
    roles.consume(warp - kWarpgroupWarps);
  } else {
    if constexpr (kMovesRegisters) device::set_max_registers<kProducerRegisters, kAtLaunch>();
    const bool loads_operand = warp < roles.kOperandWarps;
    if (loads_operand && device::elect_one()) device::tma::prefetch_map(parameters.maps[warp]);
    const WorkTile first = roles.first_work();
    roles.wait_for_set_up();
    if (warp == roles.kOperandWarps && parameters.mainloop.has_scales())
      roles.produce_scales(first);
    if (loads_operand && device::elect_one()) roles.produce_operand(warp, first);
  }
#endif
}

template <typename Config, typename Mainloop, typename Epilogue>
void launch_tiled(const Product& p, const Tiling& tiling, const Epilogue& epilogue,
                  const Context& context) {
  const TileScheduler scheduler(p, tiling, ceil_div(p.k, kTileKBytes / size_of(p.a.dtype)));
  const unsigned resident = device_info(context.device).multiprocessors / tiling.cluster_blocks();
  const unsigned clusters =
      tiling.splits > 1 ? scheduler.cluster_tiles() : std::min(scheduler.cluster_tiles(), resident);
  const TmaBoxes a(p, p.a,
                   {.rows = p.m,
                    .tile_rows = Config::kRows,
                    .multicast = tiling.cluster_columns > 1,
                    .halves = false});
  const TmaBoxes b(p, p.b,
                   {.rows = p.n,
                    .tile_rows = Config::kColumns,
                    .multicast = tiling.cluster_rows > 1,
                    .halves = p.pairs_halves});
  const Parameters<TileScheduler, Mainloop, Epilogue> parameters{
      .tiling = tiling,
      .cluster_blocks = Divisor(tiling.cluster_blocks()),
      .clusters = clusters,
      .columns = p.pairs_halves ? p.n / 2 : p.n,
      .pairs_halves = p.pairs_halves,
      .scheduler = scheduler,
      .boxes = {a, b},
      .mainloop = Mainloop(p),
      .maps = {a.map(p, p.a, p.m), b.map(p, p.b, p.n)},
      .epilogue = epilogue,
  };
  device::launch(gemm_sm90_kernel<Config, TileScheduler, Mainloop, Epilogue>,
                 {.blocks = clusters * tiling.cluster_blocks(),
                  .threads = Config::kThreads,
                  .shared_bytes = sizeof(typename Config::Shared),
                  .cluster_blocks = tiling.cluster_blocks()},
                 context, parameters);
}

// Builds a kernel for each of kTiles, and runs the one that suits the product. That must pass
// tma_refusal and tiling_refusal.
template <const auto& kTiles, typename Mainloop = Mainloop16Bit, typename Epilogue>
void launch(const Product& product, const Epilogue& epilogue, const Context& context) {
  if (product.empty()) return;
  const Tiling tiling = choose_tiling(product, kTiles, context);
  const auto launch_if_chosen = [&]<typename Config>(Config /*config*/) {
    if (tiling.rows == Config::kRows && tiling.columns == Config::kColumns)
      launch_tiled<Config, Mainloop>(product, tiling, epilogue, context);
  };
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (launch_if_chosen(TileConfig<kTiles[kIndices].rows, kTiles[kIndices].columns,
                                 typename Mainloop::StageScales>{}),
     ...);
  }(std::make_index_sequence<kTiles.size()>{});
}

}  // namespace merganser::matmul::sm90
