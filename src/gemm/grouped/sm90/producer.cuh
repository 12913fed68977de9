#pragma once

#include "gemm/grouped/sm90/loaders.cuh"

namespace merganser::matmul::grouped::sm90 {

// The grouped product's Producer: a thread for TMA, and the gathering warps.
class RaggedProducer {
 public:
  // `p` has a batch for each group.
  RaggedProducer(const GroupedProduct& grouped, const Product& p, const Tiling& tiling,
                 int box_rows)
      : gather_(gather_for(grouped)),
        weights_(p, p.b, {p.n, tiling.columns, tiling.multicast_blocks() > 1, p.pairs_halves}),
        scales_(p),
        maps_{} {
    if (p.k == 0 || grouped.groups.count == 0) return;
    for (const Gathered operand : {Gathered::a, Gathered::b}) {
      if (operand == gather_.operand) continue;
      const auto [stored, columns] = grouped_rows(grouped, operand);
      maps_[operand == Gathered::b ? 1 : 0] =
          operand == Gathered::b && !grouped.ragged_k
              ? weights_.map(p, p.b, p.n)
              : window_map(stored, grouped.groups.rows, columns, box_rows);
    }
  }

  template <typename Block>
  [[nodiscard]] __device__ int arrivals(const Block& /*block*/) const {
    return 1 + (gathers<typename Block::Tile>() ? kGatherWarps * kWarpSize : 0);
  }

  template <typename Block>
  __device__ __forceinline__ void run(const Block& block, int warp) const {
    using Tile = Block::Tile;
    if (warp == 0 && device::lane_index() < 2)
      device::tma::prefetch_map(maps_[device::lane_index()]);
    block.wait_for_set_up();
    constexpr bool kTakesRaggedK = Tile::kBoxRows == kRaggedTileK && !kHasScales<Tile>;
    const bool ragged_k = kTakesRaggedK && block.scheduler.ragged_k;
    if (warp == 0) {
      if (device::elect_one()) ragged_k ? load_ragged_k(block) : load_ragged_m(block);
    } else if (gathers<Tile>()) {
      ragged_k ? gather_ragged_k(block, warp - 1) : gather_ragged_m(block, warp - 1);
      device::cp_async::wait_all();
    }
  }

 private:
  template <typename Tile>
  static constexpr int kRowBoxes = ceil_div(Tile::kRows, kWarpgroupRows);
  template <typename Tile>
  static constexpr int kColumnBoxes = Tile::kColumns / kWarpgroupRows;

  template <typename Tile>
  [[nodiscard]] __device__ bool gathers() const {
    return kHasScales<Tile> || gather_.operand != Gathered::neither;
  }

  template <typename Block, typename Start>
  __device__ __forceinline__ static void produce(const Block& block, Start&& start) {
    typename Block::Cursor cursor(block);
    block.produce(cursor, cursor.work(), start);
  }

  // The TMA thread's fill function, given load(stage, k_tile, barrier). It paces the scheduler.
  template <typename Block, typename Load>
  __device__ __forceinline__ static auto by_tma(const Block& block, const WorkTile& work, int bytes,
                                                Load load) {
    return [=, &block, &work](const Block::State& state, int k_tile, bool loads) mutable {
      const std::uint32_t barrier = state.producer_commit(loads ? bytes : 0);
      if (loads) load(block.shared.stages[state.index()], k_tile, barrier);
      block.shared.scheduler.pace(k_tile, work.k_tiles);
    };
  }

  // A gathering thread's, given copy(stage's index, k_tile).
  template <typename Copy>
  __device__ __forceinline__ static auto by_cp_async(Copy copy) {
    return [=](const auto& state, int k_tile, bool loads) mutable {
      if (loads) copy(state.index(), k_tile);
      state->full.arrive_after_cp_async();
    };
  }

  template <typename Block>
  __device__ __forceinline__ void load_ragged_m(const Block& block) const {
    constexpr int kBoxRows = Block::Tile::kBoxRows;
    produce(block, [&](const WorkTile& work) {
      const int a_boxes = gather_.operand == Gathered::neither ? ceil_div(work.rows, kBoxRows) : 0;
      const WindowLoader<kBoxRows> a(maps_[0], a_boxes, work.multicast == Multicast::a,
                                     block.coord.multicast_rank);
      TmaBoxes boxes = weights_;
      boxes.multicast = work.multicast == Multicast::b;
      OperandLoader b(maps_[1], boxes, {.batch = {0, work.group}}, work.column, block.coord);
      return by_tma(block, work, a.stage_bytes() + b.stage_bytes(),
                    [=, &work](auto& stage, int k_tile, std::uint32_t barrier) mutable {
                      b.load_next(stage.b, barrier);
                      a.load_ragged_m(stage.a, work, k_tile * boxes.tile_k, barrier);
                    });
    });
  }

  template <typename Block>
  __device__ __forceinline__ void load_ragged_k(const Block& block) const {
    using Tile = Block::Tile;
    using Loader = WindowLoader<Tile::kBoxRows>;
    produce(block, [&](const WorkTile& work) {
      const Loader a(maps_[0], gather_.operand == Gathered::a ? 0 : kRowBoxes<Tile>,
                     work.multicast == Multicast::a, block.coord.multicast_rank);
      const Loader b(maps_[1], gather_.operand == Gathered::b ? 0 : kColumnBoxes<Tile>,
                     work.multicast == Multicast::b, block.coord.multicast_rank);
      return by_tma(block, work, a.stage_bytes() + b.stage_bytes(),
                    [=, &work](auto& stage, int k_tile, std::uint32_t barrier) {
                      a.load_ragged_k(stage.a, work, k_tile, work.row, barrier);
                      b.load_ragged_k(stage.b, work, k_tile, work.column, barrier);
                    });
    });
  }

  template <typename Block>
  __device__ __forceinline__ void gather_ragged_m(const Block& block, int warp) const {
    using Tile = Block::Tile;
    const int line = warp * kWarpSize + device::lane_index();
    produce(block, [&](const WorkTile& work) {
      int rows[kRowBoxes<Tile>];
#pragma unroll
      for (int box = 0; box < kRowBoxes<Tile>; ++box) {
        const int row = box * kWarpgroupRows + line;
        rows[box] = gather_.checked(gather_.request(work.row + row, row < work.rows));
      }
      ScaleLoader<kWarpgroupRows, kRowBoxes<Tile>> scales(
          scales_, {.batch = {0, work.group}, .column = work.column}, line, rows);
      return by_cp_async([=, this, &block, &work](int stage, int k_tile) mutable {
        if constexpr (kHasScales<Tile>) scales.load_next(block.shared.scales[stage]);
        if (gather_.operand == Gathered::neither) return;
#pragma unroll
        for (int box = 0; box < kRowBoxes<Tile>; ++box) {
          if (box * kWarpgroupRows + warp * kWarpSize >= work.rows) break;
          gather_.copy<1>(block.shared.stages[stage].a + box * kWarpgroupRows, warp, rows[box],
                          k_tile * kTileKBytes);
        }
      });
    });
  }

  // Each K tile has other rows.
  template <typename Block>
  __device__ __forceinline__ void gather_ragged_k(const Block& block, int warp) const {
    using Tile = Block::Tile;
    const int line = warp * kWarpSize + device::lane_index();
    produce(block, [&](const WorkTile& work) {
      const auto request = [=, this, &work](int k_tile) {
        const int place = k_tile * kRaggedTileK + line - work.lead;
        return gather_.request(work.first + place, place >= 0 && k_tile < work.k_tiles);
      };
      return by_cp_async(
          [=, this, &block, &work, next = request(0)](int stage, int k_tile) mutable {
            const int row = gather_.checked(next);
            next = request(k_tile + 1);
            auto& [a, b] = block.shared.stages[stage];
            if (gather_.operand == Gathered::a) {
              gather_.copy<kRowBoxes<Tile>>(a, warp, row, 2 * work.row);
            } else {
              gather_.copy<kColumnBoxes<Tile>>(b, warp, row, 2 * work.column);
            }
          });
    });
  }

  Gather gather_;
  TmaBoxes weights_;  // b, with ragged M
  BlockScales scales_;
  CUtensorMap maps_[2];
};

}  // namespace merganser::matmul::grouped::sm90
