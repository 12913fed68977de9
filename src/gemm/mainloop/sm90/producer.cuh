#pragma once

#include <algorithm>

#include "core/tensor_map.h"
#include "device/dependent_launch.cuh"
#include "device/sm80/cp_async.cuh"
#include "device/sm90/tma.cuh"
#include "gemm/common/refusals.h"
#include "gemm/epilogue/strip.cuh"
#include "gemm/mainloop/sm90/block.cuh"

namespace merganser::matmul::sm90 {

// How one operand's part of a stage divides into TMA boxes. With multicast, each of two blocks
// loads every other box, for both.
struct TmaBoxes {
  struct Shape {
    int rows;       // of the operand
    int tile_rows;  // of its part of a stage
    bool multicast;
    bool halves;  // whether a tile takes half of its rows from each half of the operand
  };

  int count;
  int rows;
  int tile_k;
  int gap;  // rows skipped before the second half of them
  int multicast;
  int transposed;

  TmaBoxes(const Product& p, const Matrix& operand, Shape shape)
      : tile_k(kTileKBytes / size_of(operand.dtype)),
        gap(shape.halves ? (shape.rows - shape.tile_rows) / 2 : 0),
        multicast(shape.multicast),
        transposed(major_of(operand, shape.rows, p.k) == Major::mn) {
    rows =
        transposed ? kWarpgroupRows : shape.tile_rows / (shape.multicast || shape.halves ? 2 : 1);
    count = ceil_div(shape.tile_rows, rows);
    // Rows that are not loaded give results that are not written.
    if (!transposed && count == 1) rows = std::min(rows, ceil_div(shape.rows, 8) * 8);
  }

  [[nodiscard]] CUtensorMap map(const Product& p, const Matrix& operand, int operand_rows) const {
    if (p.k == 0) return {};
    return gpu::make_tensor_map(as_stored(operand, transposed ? Major::mn : Major::k),
                                {p.batches[0], p.batches[1], transposed ? p.k : operand_rows,
                                 transposed ? operand_rows : p.k},
                                {1, 1, transposed ? tile_k : rows, transposed ? rows : tile_k},
                                gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
  }
};

// One thread's TMA loads along K, of an operand's rows from `row` on.
class OperandLoader {
 public:
  __device__ OperandLoader(const CUtensorMap& map, const TmaBoxes& boxes, const WorkTile& work,
                           int row, ClusterCoord coord)
      : map_(&map),
        boxes_(boxes),
        batch_{work.batch[0], work.batch[1]},
        row_(row),
        k_(work.first_k_tile * boxes.tile_k),
        first_box_(boxes.multicast ? coord.multicast_rank : 0),
        ranks_(0b11 << 2 * coord.split) {}

  [[nodiscard]] __device__ int stage_bytes() const {
    return boxes_.count * boxes_.rows * kTileKBytes;
  }

  __device__ void load_next(char (*to)[kTileKBytes], std::uint32_t barrier) {
#pragma unroll 1
    for (int box = first_box_; box < boxes_.count; box += 1 + boxes_.multicast) {
      const int first = row_ + box * boxes_.rows + (2 * box >= boxes_.count ? boxes_.gap : 0);
      const device::tma::Coordinates corner{
          {batch_[0], batch_[1], boxes_.transposed ? k_ : first, boxes_.transposed ? first : k_}};
      if (boxes_.multicast) {
        device::tma::load_multicast(to + box * boxes_.rows, *map_, corner, barrier, ranks_);
      } else {
        device::tma::load(to + box * boxes_.rows, *map_, corner, barrier);
      }
    }
    k_ += boxes_.tile_k;
  }

 private:
  const CUtensorMap* map_;
  TmaBoxes boxes_;
  int batch_[2];
  int row_;
  int k_;
  int first_box_;
  std::uint16_t ranks_;
};

template <typename Tile>
inline constexpr bool kHasScales = !std::is_empty_v<typename Tile::StageScales>;

struct BlockScales {
  Matrix a;
  Matrix b;
  int second_block;  // how far a tile's second block of columns is from its first
  int n;

  explicit BlockScales(const Product& p)
      : a(p.a_block_scale),
        b(p.b_block_scale),
        second_block(p.pairs_halves ? p.n / 2 : kScaleBlock),
        n(p.n) {}
};

// A thread's loads of a tile's block scales along K, as one of kThreads that share the tile's rows.
template <int kThreads, int kOwnRows>
class ScaleLoader {
 public:
  // `rows` are the thread's rows of a. A negative one has scales of zero.
  __device__ ScaleLoader(const BlockScales& scales, const WorkTile& work, int thread,
                         const int (&rows)[kOwnRows])
      : scales_(scales), thread_(thread) {
    const auto first = [&](const Matrix& matrix, int row) {
      return matrix.at<float>(work.batch[0], work.batch[1], row, work.first_k_tile);
    };
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      a_[i] = first(scales.a, max(rows[i], 0));
      exists_[i] = rows[i] >= 0;
    }
    b_ = first(scales.b,
               min(work.column + thread % 2 * scales.second_block, scales.n - 1) / kScaleBlock);
  }

  template <typename StageScales>
  __device__ void load_next(StageScales& to) {
    const auto copy = [](float& scale, const float*& from, const Matrix& matrix, bool exists) {
      device::cp_async::copy<sizeof(float)>(device::shared_address(&scale), from,
                                            exists ? sizeof(float) : 0);
      from += matrix.stride[kColumnAxis];
    };
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      copy(to.a[i * kThreads + thread_], a_[i], scales_.a, exists_[i]);
    if (thread_ < 2) copy(to.b[thread_], b_, scales_.b, true);
  }

 private:
  const BlockScales& scales_;
  int thread_;
  const float* a_[kOwnRows];
  bool exists_[kOwnRows];
  const float* b_;
};

// The dense product's Producer: a thread for each operand, and a warp for block scales.
class TmaProducer {
 public:
  TmaProducer(const Product& p, const Tiling& tiling)
      : boxes_{{p, p.a, {p.m, tiling.rows, tiling.cluster_columns > 1, false}},
               {p, p.b, {p.n, tiling.columns, tiling.cluster_rows > 1, p.pairs_halves}}},
        scales_(p),
        maps_{boxes_[0].map(p, p.a, p.m), boxes_[1].map(p, p.b, p.n)} {}

  template <typename Block>
  [[nodiscard]] __device__ int arrivals(const Block& /*block*/) const {
    return kOperands + (kHasScales<typename Block::Tile> && scales_.a ? kWarpSize : 0);
  }

  template <typename Block>
  __device__ __forceinline__ void run(const Block& block, int warp) const {
    constexpr bool kMayScale = kHasScales<typename Block::Tile>;
    device::allow_dependent_launch();
    if (warp < kOperands && device::elect_one()) device::tma::prefetch_map(maps_[warp]);
    if constexpr (kMayScale) {
      if (warp == kOperands && !scales_.a) fill_with_ones(block.shared.scales);
    }
    typename Block::Cursor cursor(block);
    WorkTile first = cursor.work();
    // Or the compiler would leave the divisions until after the wait.
    device::pin(first.row, first.column, first.first_k_tile, first.k_tiles);
    block.wait_for_set_up();
    device::wait_for_previous_kernel();
    if constexpr (kMayScale) {
      if (warp == kOperands && scales_.a) return load_scales(block, cursor, first);
    }
    if (warp < kOperands && device::elect_one()) load_operand(block, cursor, first, warp);
  }

 private:
  static constexpr int kOperands = 2;

  template <typename Block>
  __device__ __forceinline__ void load_operand(const Block& block, Block::Cursor& cursor,
                                               const WorkTile& first, int which) const {
    block.produce(cursor, first, [&](const WorkTile& work) {
      OperandLoader loader(maps_[which], boxes_[which], work, which == 0 ? work.row : work.column,
                           block.coord);
      return [&block, which, loader](const Block::State& state, int, bool loads) mutable {
        auto& [a, b] = block.shared.stages[state.index()];
        const std::uint32_t barrier = state.producer_commit(loads ? loader.stage_bytes() : 0);
        if (loads) loader.load_next(which == 0 ? &a[0] : &b[0], barrier);
      };
    });
  }

  template <typename Block>
  __device__ __forceinline__ void load_scales(const Block& block, Block::Cursor& cursor,
                                              const WorkTile& first) const {
    constexpr int kOwnRows = Block::Tile::kRows / kWarpSize;
    block.produce(cursor, first, [&](const WorkTile& work) {
      int rows[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        rows[i] = min(work.row + i * kWarpSize + device::lane_index(), work.row_end - 1);
      ScaleLoader<kWarpSize, kOwnRows> loader(scales_, work, device::lane_index(), rows);
      return [&block, loader](const Block::State& state, int, bool loads) mutable {
        if (loads) loader.load_next(block.shared.scales[state.index()]);
        state->full.arrive_after_cp_async();
      };
    });
    device::cp_async::wait_all();
  }

  // Without block scales, these stay.
  template <typename Scales>
  __device__ static void fill_with_ones(Scales& scales) {
    constexpr auto kBytes = sizeof(scales);
#pragma unroll 1
    for (unsigned i = device::lane_index(); i < kBytes / sizeof(float); i += kWarpSize)
      reinterpret_cast<float*>(&scales)[i] = 1;
  }

  TmaBoxes boxes_[kOperands];
  BlockScales scales_;
  CUtensorMap maps_[kOperands];
};

}  // namespace merganser::matmul::sm90
