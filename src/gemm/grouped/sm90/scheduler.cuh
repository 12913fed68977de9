#pragma once

#include "device/launch.cuh"
#include "device/work_queue.cuh"
#include "gemm/epilogue/strip.cuh"
#include "gemm/grouped/group_scan.cuh"
#include "gemm/grouped/sm90/config.h"
#include "gemm/grouped/tail_rows.cuh"

namespace merganser::matmul::grouped::sm90 {

// The K of a stage with ragged K, whose operands have 16 bits.
inline constexpr int kRaggedTileK = kTileKBytes / 2;

// A block's next tile.
struct WorkTile {
  static constexpr int kNoMore = -1;
  static constexpr int first_k_tile = 0;  // for K is never split

  int group;  // or kNoMore, and then `row` is GroupScan::rows
  int row;
  int rows;  // how many of the tile's lie inside
  int column;
  int k_tiles;
  // With ragged K, the first K tile takes `lead` rows of zeros and then those from `first` on.
  int first;
  int lead;
  Multicast multicast;
};

// The grouped product's Scheduler. It is dynamic: clusters claim the units of work in order from a
// counter. Units differ in length, so under a static schedule they would drift apart until those
// that read the same weights no longer met in L2.
struct GroupedScheduler {
  static constexpr bool kHasWarp = true;
  static constexpr bool kRagged = true;
  static constexpr bool kSplitsK = false;

  template <int kStages>
  struct Shared {
    // The next tile is scheduled once the producer has a stage for this one. Each tile takes a
    // stage, so no role can then be more than a ring of them behind.
    using Queue = device::WorkQueue<WorkTile, kStages + 1>;
    Queue queue;
    device::Mbarrier<> next_wanted;

    __device__ void init() {
      queue.init();
      if (device::lane_index() == 0) next_wanted.init_for_threads(1);
    }

    // By a producer's thread, as it loads each K tile. Only a cluster's first block has a listener.
    __device__ void pace(int k_tile, int k_tiles) {
      constexpr int kLeadKTiles = 4;  // which cover scheduling the next tile
      if (k_tile == max(k_tiles - kLeadKTiles, 0)) next_wanted.arrive();
    }
  };

  unsigned clusters;
  Groups groups;
  GroupTiler tiler;
  bool ragged_k;
  int m;
  int k_tiles;             // with ragged M
  int* claimed = nullptr;  // zero at first; null for a static schedule
  TailRows tail_rows;

  // It clears its counter, in the context's workspace and stream. Where all units take as long,
  // `equal_units` spares that, and the clusters stride over them.
  GroupedScheduler(const GroupedProduct& grouped, const Fusion& fusion, const Tiling& tiling,
                   int k_tiles, const Context& context, bool equal_units = false)
      : clusters(device_info(context.device).multiprocessors / tiling.multicast_blocks()),
        groups(grouped.groups),
        tiler(make_tiler(grouped, tiling)),
        ragged_k(grouped.ragged_k),
        m(grouped.product.m),
        k_tiles(k_tiles),
        tail_rows(grouped, fusion) {
    if (const std::int64_t units = most_units(grouped, tiling); units <= clusters) {
      clusters = std::max<std::int64_t>(units, 1);
    } else if (!equal_units) {
      claimed = static_cast<int*>(context.workspace);
      device::clear_counter(claimed, context);
    }
  }

  // The units of a group, for GroupScan.
  __device__ int operator()(int group_rows) const { return tiler.units(ragged_k ? m : group_rows); }

  // By one warp of each block. That of a cluster's first block schedules for both.
  template <typename Block>
  __device__ __forceinline__ void run(const Block& block) const {
    const GroupScan scan(groups, *this);
    block.wait_for_set_up();
    if (block.coord.multicast_rank != 0) return;
    auto queue = block.shared.scheduler.queue.cursor();
    const int rank = device::lane_index();
    int unit = static_cast<int>(block.cluster);
#pragma unroll 1
    for (device::Phase phase;; phase = phase.next()) {
      const WorkTile work = work_of(scan, unit, rank % 2);
      if (rank == 0) queue.push(work);
      if (rank == 1 && block.tiling.multicast_blocks() > 1) queue.push_remote(rank, work);
      if (work.group == WorkTile::kNoMore) return;
      block.shared.scheduler.next_wanted.wait(phase);
      if (claimed != nullptr) unit = device::uniform(rank == 0 ? atomicAdd(claimed, 1) : 0);
      unit += static_cast<int>(clusters);
    }
  }

  template <typename Block>
  class Cursor {
   public:
    __device__ explicit Cursor(const Block& block)
        : tail_rows_(block.scheduler.tail_rows),
          queue_(block.shared.scheduler.queue),
          work_(queue_.pop()) {}

    [[nodiscard]] __device__ bool valid() const { return work_.group != WorkTile::kNoMore; }
    [[nodiscard]] __device__ int k_tiles() const { return device::uniform(work_.k_tiles); }
    [[nodiscard]] __device__ const WorkTile& work() const { return work_; }
    [[nodiscard]] __device__ Place output() const {
      return {{0, work_.group}, work_.row, work_.column, work_.rows, 0};
    }
    __device__ void advance() { work_ = queue_.pop(); }

    // By each consumer warp, after the last tile.
    __device__ void finish(int warp) const {
      constexpr int kWarps = Block::Tile::kConsumerWarps;
      tail_rows_.fill(work_.row, blockIdx.x * kWarps + warp, gridDim.x * kWarps);
    }

   private:
    const TailRows& tail_rows_;
    Shared<Block::Tile::kStages>::Queue::Cursor queue_;
    WorkTile work_;
  };

 private:
  // Each lane may ask for another block's.
  [[nodiscard]] __device__ WorkTile work_of(const GroupScan<GroupedScheduler>& scan, int unit,
                                            int rank) const {
    if (unit >= scan.units()) return {.group = WorkTile::kNoMore, .row = scan.rows()};
    const GroupEntry entry = scan.find(unit);
    const TilePlace place = tiler.place(ragged_k ? m : entry.rows, entry.unit, rank);
    const int own_k_tiles = ragged_k ? ceil_div(entry.rows, kRaggedTileK) : k_tiles;
    return {.group = entry.group,
            .row = place.row + (ragged_k ? 0 : entry.first_row),
            .rows = place.rows,
            .column = place.column,
            .k_tiles = own_k_tiles,
            .first = entry.first_row,
            .lead = own_k_tiles * kRaggedTileK - entry.rows,
            .multicast = place.multicast};
  }
};

}  // namespace merganser::matmul::grouped::sm90
