#include "gemm/epilogue/fused.cuh"
#include "gemm/grouped/sm90/consumer.cuh"
#include "gemm/grouped/sm90/producer.cuh"
#include "gemm/mainloop/sm90/kernel.cuh"

// The dense product's kernel, with a scheduler and a producer for groups. See
// docs/grouped-kernel.md.
namespace merganser::matmul::grouped {

template <>
void multiply<Tier::sm90>(const GroupedProduct& grouped, const Fusion& fusion,
                          const Context& context) {
  using namespace sm90;
  const bool has_no_output = grouped.ragged_k && grouped.groups.count == 0;
  if (grouped.product.empty() || has_no_output) return;
  const Tiling tiling = choose_tiling(grouped, fusion, device_info(context.device).multiprocessors);
  Product p = grouped.product;
  p.batches[kGroupAxis] = std::max(grouped.groups.count, 1);
  const auto run = [&]<typename Tile>(const Tile& tile) {
    const RaggedProducer producer(grouped, p, tiling, Tile::kBoxRows);
    const int k_tiles = ceil_div(p.k, kTileKBytes / size_of(p.a.dtype));
    launch_kernel(tiling, tile, GroupedScheduler(grouped, fusion, tiling, k_tiles, context),
                  producer, context);
  };
  if (tiling.rows == kSwapAbRows) return run(SwapAbTile(p, fusion));
  const ForwardEpilogue epilogue(p, fusion, Tier::sm90);
  if (p.a.dtype == DType::float8_e4m3fn) {
    with_tile<kFloat8Tiles, FormatFloat8>(p, tiling, epilogue, run);
  } else {
    with_tile<kTiles, Format16Bit>(p, tiling, epilogue, run);
  }
}

}  // namespace merganser::matmul::grouped
