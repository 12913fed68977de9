#pragma once

#include "gemm/grouped/sm90/loaders.cuh"
#include "gemm/quantized/sm90/stage.cuh"

namespace merganser::matmul::quantized::sm90 {

// The Producer for a quantised weight, under either scheduler: a thread for TMA, and for rows that
// are named by indices a gathering warp for each panel of x.
class QuantizedProducer {
  using Gathered = grouped::sm90::Gathered;

 public:
  QuantizedProducer(const QuantizedProduct& product, const Product& p)
      : tile_k_(tile_k_of(bits_of(product.weight.format))),
        x_bytes_(tile_k_ * size_of(p.a.dtype)),
        second_half_(p.pairs_halves ? p.n / 2 : kHalfColumns),
        box_rows_(std::min(kBoxRows, ceil_div(p.m, 8) * 8)),
        has_zeros_(product.weight.zeros),
        transposed_(product.transposed),
        by_group_size_(product.weight.group_size),
        gather_(grouped::sm90::gather_for(product.grouped)),
        maps_{} {
    const PackedWeight& w = product.weight;
    // A group that is no power of two may start anywhere in a box.
    const int box_rows = transposed_ ? tile_k_ : kHalfColumns;
    const int box_columns = transposed_ ? kHalfColumns : tile_k_;
    const bool nested = w.group_size % box_columns == 0 || box_columns % w.group_size == 0;
    const int groups = nested ? ceil_div(box_columns, w.group_size) : box_columns / kRowCodes;
    weight_bytes_ = sizeof(WeightStage::codes) +
                    2 * groups * box_rows * (size_of(w.scales.dtype) + (w.zeros ? 1 : 0));
    const int experts = p.batches[grouped::kGroupAxis];
    if (product.grouped.groups.count == 0) return;
    if (gather_.operand == Gathered::neither) {
      maps_[kX] = gpu::make_tensor_map(as_stored(p.a, Major::k), {1, 1, p.m, p.k},
                                       {1, 1, box_rows_, kTileKBytes / size_of(p.a.dtype)},
                                       gpu::Swizzle::rows_of_128_bytes, gpu::Fetch::bytes_256);
    }
    maps_[kCodes] = transposed_ ? map_for_columns(w, experts) : map_for_rows(w, experts);
    const auto by_groups = [&](const Matrix& matrix) {
      return gpu::make_tensor_map(matrix, {1, experts, ceil_div(w.columns, w.group_size), w.rows},
                                  {1, 1, groups, box_rows}, gpu::Swizzle::none);
    };
    maps_[kScales] = by_groups(w.scales);
    if (w.zeros) maps_[kZeros] = by_groups(w.zeros);
  }

  template <typename Block>
  [[nodiscard]] __device__ int arrivals(const Block& /*block*/) const {
    return 1 + (gathers<Block>() ? panels() * kWarpSize : 0);
  }

  template <typename Block>
  __device__ __forceinline__ void run(const Block& block, int warp) const {
    const int lane = device::lane_index();
    if (warp == 0 && lane >= (gathers<Block>() ? kCodes : kX) && lane < kZeros + has_zeros_)
      device::tma::prefetch_map(maps_[lane]);
    if (warp == 1 && !has_zeros_) fill_zeros(block.shared.stages);
    block.wait_for_set_up();
    if (warp == 0) {
      if (device::elect_one()) load(block);
    } else if (gathers<Block>() && warp <= panels()) {
      gather(block, warp - 1);
    }
  }

 private:
  enum Map : std::uint8_t { kX, kCodes, kScales, kZeros };
  static constexpr int kBoxRows = 32;

  // See row_address.
  static CUtensorMap map_for_rows(const PackedWeight& w, int experts) {
    Matrix by_fours = w.codes;
    by_fours.stride[0] = w.codes.stride[grouped::kGroupAxis];
    by_fours.stride[1] = w.codes.stride[kRowAxis];
    by_fours.stride[2] = 4 * w.codes.stride[kRowAxis];
    return gpu::make_tensor_map(by_fours, {experts, 4, w.rows / 4, w.row_bytes()},
                                {1, 4, kHalfColumns / 4, kStageCodeBytes},
                                gpu::Swizzle::rows_of_64_bytes, gpu::Fetch::bytes_256);
  }

  static CUtensorMap map_for_columns(const PackedWeight& w, int experts) {
    const int bits = bits_of(w.format);
    return gpu::make_tensor_map(
        w.codes, {1, experts, w.rows, w.row_bytes()},
        {1, 1, tile_k_of(bits), kHalfColumns * bits / 8},
        bits == 4 ? gpu::Swizzle::rows_of_64_bytes : gpu::Swizzle::rows_of_128_bytes,
        gpu::Fetch::bytes_256);
  }

  [[nodiscard]] __device__ int panels() const { return x_bytes_ / kTileKBytes; }
  template <typename Block>
  [[nodiscard]] __device__ bool gathers() const {
    return Block::Scheduler::kRagged && gather_.operand != Gathered::neither;
  }

  template <typename Stage, int kStages>
  __device__ static void fill_zeros(Stage (&stages)[kStages]) {
    constexpr std::uint32_t kFour = kDefaultZero * 0x01010101;
#pragma unroll 1
    for (Stage& stage : stages) {
      for (unsigned i = device::lane_index(); i < sizeof(WeightStage::zeros) / sizeof(uint4);
           i += kWarpSize)
        reinterpret_cast<uint4*>(stage.weights.zeros)[i] = {kFour, kFour, kFour, kFour};
    }
  }

  // One half of a stage's weights, from this row and column of the matrix.
  __device__ __forceinline__ void load_weights(WeightStage& to, int half, int expert, int row,
                                               int column, std::uint32_t barrier) const {
    namespace tma = device::tma;
    const int byte = tile_k_ == tile_k_of(4) ? column / 2 : column;
    tma::load(to.codes[half], maps_[kCodes],
              transposed_ ? tma::Coordinates{{0, expert, row, byte}}
                          : tma::Coordinates{{expert, 0, row / 4, byte}},
              barrier);
    const tma::Coordinates group{
        {0, expert, static_cast<int>(by_group_size_.quotient(column)), row}};
    tma::load(to.scales[half], maps_[kScales], group, barrier);
    if (has_zeros_) tma::load(to.zeros[half], maps_[kZeros], group, barrier);
  }

  // A token's result depends on no other, so the rows past a group's last may be loaded too.
  template <typename Block>
  __device__ __forceinline__ void load(const Block& block) const {
    namespace tma = device::tma;
    typename Block::Cursor cursor(block);
    block.produce(cursor, cursor.work(), [&](const auto& work) {
      const Place tile = cursor.output();
      const int rows = gathers<Block>() ? 0 : min(tile.rows, Block::Tile::kRows);
      const int bytes = weight_bytes_ + ceil_div(rows, kBoxRows) * box_rows_ * x_bytes_;
      return [=, this, &block, &work](const Block::State& state, int k_tile, bool /*loads*/) {
        auto& stage = block.shared.stages[state.index()];
        const std::uint32_t barrier = state.producer_commit(bytes);
        const int k = (work.first_k_tile + k_tile) * tile_k_;
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const int n = tile.column + half * second_half_;
          load_weights(stage.weights, half, tile.batch[grouped::kGroupAxis], transposed_ ? k : n,
                       transposed_ ? n : k, barrier);
        }
#pragma unroll 1
        for (int row = 0; row < rows; row += kBoxRows) {
#pragma unroll 1
          for (int panel = 0; panel < panels(); ++panel) {
            tma::load(stage.x[panel][row], maps_[kX],
                      {{0, 0, tile.row + row, k + panel * kTileKBytes / 2}}, barrier);
          }
        }
        block.shared.scheduler.pace(k_tile, work.k_tiles);
      };
    });
  }

  template <typename Block>
  __device__ __forceinline__ void gather(const Block& block, int panel) const {
    constexpr int kBoxes = Block::Tile::kRows / kWarpSize;
    typename Block::Cursor cursor(block);
    block.produce(cursor, cursor.work(), [&](const auto& /*work*/) {
      const Place tile = cursor.output();
      int sources[kBoxes];
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int row = box * kWarpSize + device::lane_index();
        sources[box] = gather_.checked(gather_.request(tile.row + row, row < tile.rows));
      }
      return [=, this, &block](const Block::State& state, int k_tile, bool /*loads*/) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          if (box * kWarpSize >= tile.rows) break;
          gather_.copy<1>(block.shared.stages[state.index()].x[panel] + box * kWarpSize, 0,
                          sources[box], k_tile * x_bytes_ + panel * kTileKBytes);
        }
        state->full.arrive_after_cp_async();
      };
    });
    device::cp_async::wait_all();
  }

  int tile_k_;
  int x_bytes_;       // of a row in a stage
  int second_half_;   // how far its columns are from the first half's
  int box_rows_;      // of x
  int weight_bytes_;  // of a stage
  bool has_zeros_;
  bool transposed_;
  Divisor by_group_size_;
  grouped::sm90::Gather gather_;
  CUtensorMap maps_[4];
};

}  // namespace merganser::matmul::quantized::sm90
