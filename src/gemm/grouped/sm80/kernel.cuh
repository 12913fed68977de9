#pragma once

#include "gemm/epilogue/fused.cuh"
#include "gemm/grouped/group_scan.cuh"
#include "gemm/grouped/sm80/producer.cuh"
#include "gemm/grouped/tail_rows.cuh"
#include "gemm/mainloop/sm80/kernel.cuh"

// The grouped product with cp.async and mma.sync. Persistent blocks stride over the tiles of all
// groups, so that none is launched for a tile that the groups' sizes turn out not to need.
namespace merganser::matmul::grouped::sm80 {

// The kernel's policy for b, when that is stored as it is multiplied.
struct PlainWeights {
  static constexpr bool kMayBeFloat8 = true;

  template <typename Target, int kThreads>
  __device__ static Loader<Target, kThreads> loader(const OperandView& view, int tile_k) {
    return {view, tile_k};
  }
};

// Adds a stage of float8 to a tile. The dense product applies the scales of b, and this those of a,
// which it finds through the Gather.
template <typename Shape>
class ScaledMma {
 public:
  __device__ ScaledMma(const GroupedPlan& plan, WarpTile<Shape>& tile) : plan_(plan), tile_(tile) {
    if (!plan.a_block_scale) return;
#pragma unroll
    for (int i = 0; i < 2 * Shape::kPatches; ++i) {
      const int row = tile.place(i / 2, 0).row + device::fragment_row(i % 2);
      if (row >= tile.work.a.end) {
        rows_[i] = -1;
      } else {
        rows_[i] = plan.gather.indices ? source_of(plan.gather, row) : row;
      }
    }
  }

  __device__ void add(const Stage<Shape>& stage, int k_tile) {
    const Matrix& scales = plan_.a_block_scale;
    float factors[2 * Shape::kPatches];
#pragma unroll
    for (int i = 0; i < 2 * Shape::kPatches; ++i)
      factors[i] = scales && rows_[i] >= 0 ? __ldg(scales.at<float>(0, 0, rows_[i], k_tile)) : 1;

    using enum Major;
    WarpTile<Shape> part(tile_.work, tile_.pairs_halves, device::warp_index());
    WarpMma<Shape>(plan_.dense, part).add(Format<Float8, k, k>{}, stage, k_tile);
#pragma unroll
    for (int j = 0; j < 2 * Shape::kPatches; ++j) {
      const int patch = j / 2;
      Strip::for_each([&](Strip::Index i) {
        tile_.acc[j % 2][patch][i] += part.acc[j % 2][patch][i] * factors[2 * patch + i.half];
      });
    }
  }

 private:
  const GroupedPlan& plan_;
  WarpTile<Shape>& tile_;
  int rows_[2 * Shape::kPatches]{};
};

// The dense general_mainloop, with one operand that may go through the Gather.
template <typename Shape, int kStages, typename Weights>
__device__ __forceinline__ void gather_mainloop(const GroupedPlan& plan, const Weights& weights,
                                                Stage<Shape> (&stages)[kStages],
                                                WarpTile<Shape>& tile) {
  using S = Stage<Shape>;
  using Operand = typename S::A;
  static_assert(std::is_same_v<Operand, typename S::B>, "one loader serves either side");
  const DType dtype = plan.dense.product.a.dtype;
  const Gather& gather = plan.gather;
  const auto view_a = view_of_a(plan.dense, tile.work);
  const auto view_b = view_of_b(plan.dense, tile.work);
  Loader<Operand, Shape::kThreads> a(view_a, S::tile_k(dtype));
  auto b = weights.template loader<Operand, Shape::kThreads>(view_b, S::tile_k(dtype));
  GatherLoader<Operand, Shape::kThreads> gathered(gather.of_b ? view_b : view_a, gather,
                                                  S::tile_k(dtype));
  WarpMma<Shape> warp_mma(plan.dense, tile);
  ScaledMma<Shape> scaled_mma(plan, tile);
  const int k_tiles = S::k_tiles(dtype, tile.work);
  const bool has_patches = tile.patches() > 0;

  int oldest = 0;
#pragma unroll 1
  for (int k_tile = 1 - kStages; k_tile < k_tiles; ++k_tile) {
    device::cp_async::wait<kStages - 2>();
    __syncthreads();
    if (const int ahead = k_tile + kStages - 1; ahead < k_tiles) {
      S& stage = stages[oldest];
      if (!gather.indices || gather.of_b) a.load(ahead, stage.a);
      if (!gather.indices || !gather.of_b) b.load(ahead, stage.b);
      if (gather.indices) gathered.load(ahead, gather.of_b ? stage.b : stage.a);
    }
    device::cp_async::commit();
    oldest = oldest + 1 == kStages ? 0 : oldest + 1;
    if (k_tile < 0 || !has_patches) continue;
    if (Weights::kMayBeFloat8 && dtype == DType::float8_e4m3fn) {
      scaled_mma.add(stages[oldest], k_tile);
    } else {
      with_16_bit_format(plan.dense,
                         [&](auto format) { warp_mma.add(format, stages[oldest], k_tile); });
    }
  }
}

// A group's tiles. They go down a band of rows before they move right, as the dense ones do.
template <typename Shape>
struct GroupTiles {
  static constexpr int kBand = 16;
  const GroupedPlan& plan;

  [[nodiscard]] __device__ int down(int rows) const {
    return ceil_div(plan.ragged_k ? plan.dense.product.m : rows, Shape::kRows);
  }
  [[nodiscard]] __device__ int across() const {
    return ceil_div(plan.dense.product.n, Shape::kColumns);
  }
  __device__ int operator()(int rows) const { return down(rows) * across(); }

  [[nodiscard]] __device__ WorkTile work(const GroupEntry& entry) const {
    const Product& product = plan.dense.product;
    const int band_top = entry.unit / across() / kBand * kBand;
    const int in_band = entry.unit - band_top * across();
    const int height = min(down(entry.rows) - band_top, kBand);
    const int top = plan.ragged_k ? 0 : entry.first_row;
    const int row = top + (band_top + in_band % height) * Shape::kRows;
    const int column = in_band / height * Shape::kColumns;
    return {.batch = {plan.ragged_k ? entry.first_row : 0, entry.group},
            .a = {{row, row + Shape::kRows / 2}, plan.ragged_k ? product.m : top + entry.rows},
            .b = product.pairs_halves
                     ? TileRows{{column / 2, product.n / 2 + column / 2}, product.n}
                     : TileRows{{column, column + Shape::kColumns / 2}, product.n},
            .k = plan.ragged_k ? entry.rows : product.k};
  }
};

// The small tile streams weights, and needs several blocks' loads in flight.
template <typename Shape>
constexpr int kBlocksPerMultiprocessor = std::is_same_v<Shape, Small> ? 3 : 1;

template <typename Shape, typename Weights>
__global__ void __launch_bounds__(Shape::kThreads, kBlocksPerMultiprocessor<Shape>)
    grouped_sm80_kernel(const __grid_constant__ GroupedPlan plan,
                        const __grid_constant__ Weights weights,
                        const __grid_constant__ ForwardEpilogue epilogue,
                        const __grid_constant__ TailRows tail_rows) {
  auto& storage = device::shared_storage<SharedStorage<Shape>>();
  const int warp = device::warp_index();
  const GroupTiles<Shape> tiles{plan};
  const GroupScan scan(plan.groups, tiles);
  tail_rows.fill(scan.rows(), static_cast<int>(blockIdx.x) * Shape::kWarps + warp,
                 static_cast<int>(gridDim.x) * Shape::kWarps);

#pragma unroll 1
  for (unsigned unit = blockIdx.x; unit < scan.units(); unit += gridDim.x) {
    const WorkTile work = tiles.work(scan.find(static_cast<int>(unit)));
    __syncthreads();  // The last tile's epilogue has left the storage.
    if (threadIdx.x == 0) storage.work = work;
    __syncthreads();
    WarpTile<Shape> tile(storage.work, plan.dense.product.pairs_halves, warp);
    if constexpr (std::is_same_v<Shape, Large>) {
      aligned_mainloop(plan.dense, storage.stages, tile);
    } else {
      gather_mainloop(plan, weights, storage.stages, tile);
    }
    // The staging buffers take the stages' place.
    device::cp_async::wait_all();
    __syncthreads();
    tile.finish(epilogue, StripIo<Tier::sm80, kStagingBuffers>(storage.staging[warp]));
  }
}

template <typename Shape, typename Weights>
void launch_tiles(const GroupedPlan& plan, const Weights& weights, const GroupedProduct& grouped,
                  const Fusion& fusion, const Context& context) {
  const auto kernel = grouped_sm80_kernel<Shape, Weights>;
  device::LaunchShape shape{1, Shape::kThreads, sizeof(SharedStorage<Shape>)};
  shape.blocks = std::min(plan.most_tiles, device::resident_clusters(kernel, shape, context));
  device::launch(kernel, shape, context, plan, weights,
                 ForwardEpilogue(plan.dense.product, fusion, Tier::sm80),
                 TailRows(grouped, fusion));
}

}  // namespace merganser::matmul::grouped::sm80
