#include <utility>

#include "device/launch.cuh"
#include "device/sm90/cluster.cuh"
#include "device/sm90/wgmma.cuh"
#include "device/warpgroup.cuh"
#include "gemm/grouped/sm90/config.h"
#include "gemm/grouped/sm90/consumer.cuh"
#include "gemm/grouped/sm90/producer.cuh"
#include "gemm/grouped/sm90/scheduler.cuh"
#include "gemm/grouped/tail_rows.cuh"

// The roles of a block. `Tile` is a DenseTile or a SwapAbTile, which has the shared memory and the
// consumer. See docs/grouped-kernel.md.
namespace merganser::matmul::grouped {
namespace sm90 {

template <typename Tile>
struct Parameters {
  Tiling tiling;
  SchedulerParameters scheduling;
  Gather gather;
  TmaBoxes weights;  // b, with ragged M
  CUtensorMap maps[2];
  Tile::Options options;
  BlockScales scales;
  TailRows tail_rows;
};

template <typename Tile>
class Roles {
  using Queue = WorkTileQueue<Tile::kStages>;
  using Loader = WindowLoader<Tile::kBoxRows>;
  static constexpr int kLeadKTiles = 4;  // which cover scheduling the next tile
  static constexpr int kRowBoxes = ceil_div(Tile::kRows, kWarpgroupRows);
  static constexpr int kColumnBoxes = Tile::kColumns / kWarpgroupRows;

 public:
  __device__ explicit Roles(const Parameters<Tile>& parameters)
      : p_(parameters),
        shared_(device::shared_storage<typename Tile::Shared>()),
        coord_(p_.tiling, blockIdx.x & (p_.tiling.multicast_blocks() - 1)) {}

  [[nodiscard]] __device__ bool gathers() const {
    return Tile::kScaled || p_.gather.operand != Gathered::neither;
  }

  // By one warp.
  __device__ void set_up() const {
    shared_.queue.init();
    const int stage = device::lane_index();
    if (stage == 0) shared_.next_wanted.init_for_threads(1);
    if (stage >= Tile::kStages) return;
    shared_.pipeline[stage].full.init_for_threads(1 + (gathers() ? kGatherWarps * kWarpSize : 0));
    shared_.pipeline[stage].empty.init_for_threads(Tile::kConsumerWarps *
                                                   p_.tiling.multicast_blocks());
  }

  // By every warp.
  __device__ void wait_for_set_up() const {
    device::sync_roles();
    if (!paired()) return;
    device::cluster::arrive();
    device::cluster::wait();
  }

  // By one warp, which also waits for the set-up.
  __device__ __forceinline__ void schedule() const {
    TileScheduler scheduler(p_.scheduling, static_cast<int>(blockIdx.x >> (paired() ? 1 : 0)));
    wait_for_set_up();
    if (coord_.multicast_rank != 0) return;
    typename Queue::Cursor queue(shared_.queue);
    const int rank = device::lane_index();
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      const WorkTile work = scheduler.work(rank % 2);
      if (rank == 0) queue.push(work);
      if (rank == 1 && paired()) queue.push_remote(rank, work);
      if (work.group == WorkTile::kNoMore) return;
      shared_.next_wanted.wait(phase);
      scheduler.claim_next();
    }
  }

  // By one thread.
  __device__ __forceinline__ void produce() const {
    if constexpr (Tile::kTakesRaggedK) {
      if (p_.scheduling.ragged_k) return load_ragged_k();
    }
    load_ragged_m();
  }

  // By each of the gathering warps.
  __device__ __forceinline__ void gather(int warp) const {
    if constexpr (Tile::kTakesRaggedK) {
      if (p_.scheduling.ragged_k) return gather_ragged_k(warp);
    }
    gather_ragged_m(warp);
  }

  __device__ __forceinline__ void consume(int warp) const {
    PipelineConsumer<Tile> pipeline(shared_.pipeline, p_.tiling, coord_);
    typename Tile::Consumer consumer(p_.options, shared_, warp);
    typename Queue::Cursor queue(shared_.queue);
    WorkTile work = queue.pop();
#pragma unroll 1
    for (; device::uniform(work.group) != WorkTile::kNoMore; work = queue.pop()) {
      const int k_tiles = device::uniform(work.k_tiles);
      if (device::uniform(consumer.takes_part(work))) {
        consumer.run(work, k_tiles, pipeline);
        continue;
      }
#pragma unroll 1
      for (int k_tile = 0; k_tile < max(k_tiles, 1); ++k_tile) {
        pipeline.wait();
        __syncwarp();
        pipeline.release();
      }
    }
    p_.tail_rows.fill(work.row, blockIdx.x * Tile::kConsumerWarps + warp,
                      gridDim.x * Tile::kConsumerWarps);
    // No block may leave while the other can still reach into it.
    if (paired()) {
      device::cluster::arrive();
      device::cluster::wait();
    }
    consumer.finish();
  }

 private:
  [[nodiscard]] __device__ bool paired() const { return p_.tiling.multicast_blocks() > 1; }

  __device__ __forceinline__ void load_ragged_m() const {
    for_each_work_tile([&](const WorkTile& work, Tile::Pipeline::State& state) {
      const bool by_tma = p_.gather.operand == Gathered::neither;
      const Loader a(p_.maps[0], by_tma ? ceil_div(work.rows, Tile::kBoxRows) : 0,
                     work.multicast == Multicast::a, coord_.multicast_rank);
      TmaBoxes boxes = p_.weights;
      boxes.multicast = work.multicast == Multicast::b;
      OperandLoader b(p_.maps[1], boxes, {.batch = {0, work.group}}, work.column, coord_);
      load_k_tiles(work, state, a.stage_bytes() + b.stage_bytes(),
                   [&](Tile::Stage& stage, int k_tile, std::uint32_t barrier) {
                     b.load_next(stage.b, barrier);
                     a.load_ragged_m(stage.a, work, k_tile * boxes.tile_k, barrier);
                   });
    });
  }

  __device__ __forceinline__ void load_ragged_k() const {
    for_each_work_tile([&](const WorkTile& work, Tile::Pipeline::State& state) {
      const Loader a(p_.maps[0], p_.gather.operand == Gathered::a ? 0 : kRowBoxes,
                     work.multicast == Multicast::a, coord_.multicast_rank);
      const Loader b(p_.maps[1], p_.gather.operand == Gathered::b ? 0 : kColumnBoxes,
                     work.multicast == Multicast::b, coord_.multicast_rank);
      load_k_tiles(work, state, a.stage_bytes() + b.stage_bytes(),
                   [&](Tile::Stage& stage, int k_tile, std::uint32_t barrier) {
                     a.load_ragged_k(stage.a, work, k_tile, work.row, barrier);
                     b.load_ragged_k(stage.b, work, k_tile, work.column, barrier);
                   });
    });
  }

  __device__ __forceinline__ void gather_ragged_m(int warp) const {
    const int line = warp * kWarpSize + device::lane_index();
    for_each_work_tile([&](const WorkTile& work, Tile::Pipeline::State& state) {
      int rows[kRowBoxes];
#pragma unroll
      for (int box = 0; box < kRowBoxes; ++box) {
        const int row = box * kWarpgroupRows + line;
        rows[box] = p_.gather.checked(p_.gather.request(work.row + row, row < work.rows));
      }
      gather_k_tiles(work, state, [&](int stage, int k_tile) {
        if constexpr (Tile::kScaled)
          p_.scales.copy(shared_.scales[stage], line, rows, work, k_tile);
        if (p_.gather.operand == Gathered::neither) return;
#pragma unroll
        for (int box = 0; box < kRowBoxes; ++box) {
          if (box * kWarpgroupRows + warp * kWarpSize >= work.rows) break;
          p_.gather.template copy<1>(shared_.stages[stage].a + box * kWarpgroupRows, warp,
                                     rows[box], k_tile * kTileKBytes);
        }
      });
    });
  }

  // Each K tile has other rows.
  __device__ __forceinline__ void gather_ragged_k(int warp) const {
    const int line = warp * kWarpSize + device::lane_index();
    for_each_work_tile([&](const WorkTile& work, Tile::Pipeline::State& state) {
      const auto request = [&](int k_tile) {
        const int place = k_tile * kRaggedTileK + line - work.lead;
        return p_.gather.request(work.first + place, place >= 0 && k_tile < work.k_tiles);
      };
      std::int64_t next = request(0);
      gather_k_tiles(work, state, [&](int stage, int k_tile) {
        const int row = p_.gather.checked(next);
        next = request(k_tile + 1);
        auto& [a, b] = shared_.stages[stage];
        if (p_.gather.operand == Gathered::a) {
          p_.gather.template copy<kRowBoxes>(a, warp, row, 2 * work.row);
        } else {
          p_.gather.template copy<kColumnBoxes>(b, warp, row, 2 * work.column);
        }
      });
    });
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_work_tile(Visit&& visit) const {
    typename Tile::Pipeline::State state(shared_.pipeline);
    typename Queue::Cursor queue(shared_.queue);
#pragma unroll 1
    for (WorkTile work = queue.pop(); work.group != WorkTile::kNoMore; work = queue.pop())
      visit(work, state);
  }

  // A tile with K = 0 takes one stage with nothing in it, which spares the main loops a case.
  template <typename Fill>
  __device__ __forceinline__ static void for_each_free_stage(const WorkTile& work,
                                                             Tile::Pipeline::State& state,
                                                             Fill&& fill) {
    int k_tile = 0;
#pragma unroll 1
    do {
      state.producer_acquire();
      fill(k_tile, work.k_tiles > 0);
      state.advance();
    } while (++k_tile < work.k_tiles);
  }

  template <typename Load>
  __device__ __forceinline__ void load_k_tiles(const WorkTile& work, Tile::Pipeline::State& state,
                                               int bytes, Load&& load) const {
    const int asks_at = coord_.multicast_rank == 0 ? max(work.k_tiles - kLeadKTiles, 0) : -1;
    for_each_free_stage(work, state, [&](int k_tile, bool loads) {
      const std::uint32_t barrier = state.producer_commit(loads ? bytes : 0);
      if (loads) load(shared_.stages[state.index()], k_tile, barrier);
      if (k_tile == asks_at) shared_.next_wanted.arrive();
    });
  }

  template <typename Copy>
  __device__ __forceinline__ static void gather_k_tiles(const WorkTile& work,
                                                        Tile::Pipeline::State& state, Copy&& copy) {
    for_each_free_stage(work, state, [&](int k_tile, bool loads) {
      if (loads) copy(state.index(), k_tile);
      state->full.arrive_after_cp_async();
    });
  }

  const Parameters<Tile>& p_;
  Tile::Shared& shared_;
  ClusterCoord coord_;
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    grouped_sm90_kernel(const __grid_constant__ Parameters<Tile> parameters) {
  constexpr int kProducerWarp = 0;
  constexpr int kSchedulerWarp = 1;
  constexpr int kFirstGatherWarp = 2;
  // With one consumer warpgroup, every thread has the most registers already.
  constexpr bool kMovesRegisters = Tile::kConsumerWarpgroups > 1;
  constexpr int kAtLaunch = 168;
  const Roles<Tile> roles(parameters);
  const int warp = device::warp_index();
  if (warp >= kWarpgroupWarps) {
    if (warp == kWarpgroupWarps) roles.set_up();
    roles.wait_for_set_up();
    if constexpr (kMovesRegisters) device::set_max_registers<232, kAtLaunch>();
    roles.consume(warp - kWarpgroupWarps);
    return;
  }
  if constexpr (kMovesRegisters) device::set_max_registers<40, kAtLaunch>();
  if (warp == kSchedulerWarp) return roles.schedule();
  if (warp == kProducerWarp && device::lane_index() < 2)
    device::tma::prefetch_map(parameters.maps[device::lane_index()]);
  roles.wait_for_set_up();
  if (warp == kProducerWarp) {
    if (device::elect_one()) roles.produce();
  } else if (roles.gathers()) {
    roles.gather(warp - kFirstGatherWarp);
    device::cp_async::wait_all();
  }
}

namespace {

// An operand with a ragged axis, as it lies in memory.
struct GroupedRows {
  Matrix stored;
  int columns;
};

GroupedRows grouped_rows(const GroupedProduct& grouped, Gathered operand) {
  const Product& p = grouped.product;
  if (!grouped.ragged_k) return {as_stored(p.a, Major::k), p.k};
  return operand == Gathered::a ? GroupedRows{as_stored(p.a, Major::mn), p.m}
                                : GroupedRows{as_stored(p.b, Major::mn), p.n};
}

Gather gather_for(const GroupedProduct& grouped) {
  if (!grouped.row_indices)
    return {.operand = Gathered::neither, .source_rows = grouped.groups.rows};
  const Gathered operand = grouped.gathers_b ? Gathered::b : Gathered::a;
  const auto [stored, columns] = grouped_rows(grouped, operand);
  return {.operand = operand,
          .indices = grouped.row_indices,
          .source_rows = grouped.source_rows,
          .data = static_cast<const char*>(stored.data),
          .row_pitch = static_cast<unsigned>(stored.stride[kRowAxis] * size_of(stored.dtype)),
          .row_bytes = columns * size_of(stored.dtype)};
}

template <typename Tile>
void launch(const GroupedProduct& grouped, const Fusion& fusion, const Tiling& tiling,
            const Context& context) {
  Product p = grouped.product;
  p.batches[kGroupAxis] = std::max(grouped.groups.count, 1);

  const Gather gather = gather_for(grouped);
  const TmaBoxes weights(p, p.b,
                         {.rows = p.n,
                          .tile_rows = Tile::kColumns,
                          .multicast = tiling.multicast_blocks() > 1,
                          .halves = p.pairs_halves});
  const auto map = [&](Gathered operand) -> CUtensorMap {
    if (p.k == 0 || grouped.groups.count == 0 || operand == gather.operand) return {};
    if (operand == Gathered::b && !grouped.ragged_k) return weights.map(p, p.b, p.n);
    const auto [stored, columns] = grouped_rows(grouped, operand);
    return window_map(stored, grouped.groups.rows, columns, Tile::kBoxRows);
  };

  const int resident = device_info(context.device).multiprocessors / tiling.multicast_blocks();
  const std::int64_t units = most_units(grouped, tiling);
  const bool claims = units > resident;
  if (claims) {
    gpu::check(cudaMemsetAsync(context.workspace, 0, sizeof(int),
                               static_cast<cudaStream_t>(context.stream)),
               "clearing a counter");
  }
  const int clusters = static_cast<int>(std::clamp<std::int64_t>(units, 1, resident));
  const Parameters<Tile> parameters{
      .tiling = tiling,
      .scheduling = {.groups = grouped.groups,
                     .tiler = make_tiler(grouped, tiling),
                     .ragged_k = grouped.ragged_k,
                     .m = p.m,
                     .k_tiles = ceil_div(p.k, weights.tile_k),
                     .clusters = clusters,
                     .claimed = claims ? static_cast<int*>(context.workspace) : nullptr},
      .gather = gather,
      .weights = weights,
      .maps = {map(Gathered::a), map(Gathered::b)},
      .options = {p, fusion},
      .scales = {.a = p.a_block_scale,
                 .b = p.b_block_scale,
                 .second_block = p.pairs_halves ? p.n / 2 : kScaleBlock,
                 .n = p.n},
      .tail_rows = {grouped, fusion},
  };
  device::launch(grouped_sm90_kernel<Tile>,
                 {.blocks = static_cast<unsigned>(clusters * tiling.multicast_blocks()),
                  .threads = Tile::kThreads,
                  .shared_bytes = sizeof(typename Tile::Shared),
                  .cluster_blocks = tiling.multicast_blocks()},
                 context, parameters);
}

template <const auto& kShapes, typename Mainloop>
void launch_dense_tile(const GroupedProduct& grouped, const Fusion& fusion, const Tiling& tiling,
                       const Context& context) {
  const auto launch_if_chosen = [&]<typename Tile>(Tile /*tile*/) {
    if (tiling.rows == Tile::kRows && tiling.columns == Tile::kColumns)
      launch<Tile>(grouped, fusion, tiling, context);
  };
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (launch_if_chosen(DenseTile<kShapes[kIndices].rows, kShapes[kIndices].columns, Mainloop>{}),
     ...);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace
}  // namespace sm90

template <>
void multiply<Tier::sm90>(const GroupedProduct& grouped, const Fusion& fusion,
                          const Context& context) {
  using namespace sm90;
  const bool has_no_output = grouped.ragged_k && grouped.groups.count == 0;
  if (grouped.product.empty() || has_no_output) return;
  const Tiling tiling = choose_tiling(grouped, fusion, device_info(context.device).multiprocessors);
  if (tiling.rows == kSwapAbRows) {
    launch<SwapAbTile>(grouped, fusion, tiling, context);
  } else if (grouped.product.a.dtype == DType::float8_e4m3fn) {
    launch_dense_tile<kFloat8Tiles, MainloopFloat8>(grouped, fusion, tiling, context);
  } else {
    launch_dense_tile<kTiles, Mainloop16Bit>(grouped, fusion, tiling, context);
  }
}

}  // namespace merganser::matmul::grouped
