#include "experts/directory.cuh"
#include "experts/portable/main_loop.cuh"
#include "experts/spare_rows.cuh"
#include "gemm/epilogue/fused.cuh"
#include "gemm/portable/ampere.cuh"

// The grouped product with cp.async and mma.sync. Resident blocks take the tiles of all groups in
// turn, so that none is launched for a tile that the groups' sizes turn out not to need.
namespace merganser::experts {
namespace portable {
namespace {

using dense::ampere::kSlots;
using dense::ampere::Storage;
using matmul::ForwardEpilogue;

// A group's tiles. They go down a band of rows before they move right, as the dense ones do.
template <typename Shape>
struct GroupTiles {
  static constexpr int kBand = 16;
  const GroupedPlan& plan;

  [[nodiscard]] __device__ int down(int rows) const {
    return ceil_div(plan.cuts_depth ? plan.dense.product.m : rows, Shape::kRows);
  }
  [[nodiscard]] __device__ int across() const {
    return ceil_div(plan.dense.product.n, Shape::kColumns);
  }
  __device__ int operator()(int rows) const { return down(rows) * across(); }

  [[nodiscard]] __device__ dense::Work work(const Entry& entry) const {
    const matmul::Product& product = plan.dense.product;
    const int band_top = entry.unit / across() / kBand * kBand;
    const int in_band = entry.unit - band_top * across();
    const int height = min(down(entry.rows) - band_top, kBand);
    const int top = plan.cuts_depth ? 0 : entry.first_row;
    const int row = top + (band_top + in_band % height) * Shape::kRows;
    const int column = in_band / height * Shape::kColumns;
    return {.batch = {plan.cuts_depth ? entry.first_row : 0, entry.group},
            .a = {{row, row + Shape::kRows / 2}, plan.cuts_depth ? product.m : top + entry.rows},
            .b = product.pairs_halves
                     ? dense::Rows{{column / 2, product.n / 2 + column / 2}, product.n}
                     : dense::Rows{{column, column + Shape::kColumns / 2}, product.n},
            .depth = plan.cuts_depth ? entry.rows : product.k};
  }
};

// The small tile streams weights, and needs several blocks' loads in flight.
template <typename Shape>
constexpr int kBlocksPerMultiprocessor = std::is_same_v<Shape, dense::Small> ? 3 : 1;

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, kBlocksPerMultiprocessor<Shape>)
    grouped_ampere_kernel(const __grid_constant__ GroupedPlan plan,
                          const __grid_constant__ ForwardEpilogue epilogue,
                          const __grid_constant__ SpareRows spare_rows) {
  auto& storage = device::shared_storage<Storage<Shape>>();
  const int warp = device::warp_index();
  const GroupTiles<Shape> tiles{plan};
  const Directory directory(plan.groups, tiles);
  spare_rows.fill(directory.rows(), static_cast<int>(blockIdx.x) * Shape::kWarps + warp,
                  static_cast<int>(gridDim.x) * Shape::kWarps);

#pragma unroll 1
  for (unsigned unit = blockIdx.x; unit < directory.units(); unit += gridDim.x) {
    const dense::Work work = tiles.work(directory.find(static_cast<int>(unit)));
    __syncthreads();  // The last tile's epilogue has left the storage.
    if (threadIdx.x == 0) storage.work = work;
    __syncthreads();
    dense::WarpTile<Shape> tile(storage.work, plan.dense.product.pairs_halves, warp);
    if constexpr (std::is_same_v<Shape, dense::Large>) {
      dense::ampere::aligned_loop(plan.dense, storage.stages, tile);
    } else {
      selecting_loop(plan, storage.stages, tile);
    }
    // The slots take the stages' place.
    device::async_copy::wait_all();
    __syncthreads();
    tile.finish(epilogue, matmul::StripIo<Tier::sm80, kSlots>(storage.slots[warp]));
  }
}

}  // namespace
}  // namespace portable

template <>
void multiply<Tier::sm80>(const GroupedProduct& grouped, const matmul::Fusion& fusion,
                          const Context& context) {
  using namespace portable;
  if (is_empty(grouped)) return;
  const GroupedPlan plan = make_plan(grouped, fusion, device_info(context.device).multiprocessors);
  const auto launch = [&]<typename Shape>(Shape) {
    const auto kernel = grouped_ampere_kernel<Shape>;
    device::LaunchShape shape{1, Shape::kThreads, sizeof(Storage<Shape>)};
    shape.blocks = std::min(plan.most_tiles, device::resident_clusters(kernel, shape, context));
    device::launch(kernel, shape, context, plan,
                   ForwardEpilogue(plan.dense.product, fusion, Tier::sm80),
                   SpareRows(grouped, fusion));
  };
  switch (plan.dense.size) {
    case dense::TileSize::large: return launch(dense::Large{});
    case dense::TileSize::medium: return launch(dense::Medium{});
    case dense::TileSize::small: return launch(dense::Small{});
  }
}

}  // namespace merganser::experts
