#include "device/cluster_limit.h"
#include "gemm/mainloop/sm90/kernel.cuh"
#include "gemm/quantized/sm90/consumer.cuh"
#include "gemm/quantized/sm90/float8_mainloop.cuh"
#include "gemm/quantized/sm90/producer.cuh"

// The GEMM kernel, with a tile and a producer for quantised weights. See docs/quantized-kernel.md.
namespace merganser::matmul::quantized {

template <>
void multiply<Tier::sm90>(const QuantizedProduct& product, const Fusion& fusion,
                          const Context& context) {
  using namespace sm90;
  const grouped::GroupedProduct& grouped = product.grouped;
  Product p = grouped.product;
  if (p.empty()) return;
  p.batches[grouped::kGroupAxis] = std::max(grouped.groups.count, 1);
  const int multiprocessors = device_info(context.device).multiprocessors;
  Tiling tiling = choose_tiling(product, multiprocessors, kMaxClusterBlocks);
  if (tiling.splits > device::kSureClusterBlocks)
    tiling = choose_tiling(product, multiprocessors, device::max_cluster_blocks(context));
  const int k_tiles = k_tiles_of(product);

  const auto run = [&](const auto& scheduler) {
    const auto with = [&](const auto& mainloop) {
      launch_kernel(tiling, QuantizedTile(p, mainloop, fusion), scheduler,
                    QuantizedProducer(product, p), context);
    };
    const PackedWeight& w = product.weight;
    const ScaleLayout scales(w);
    if (p.a.dtype == DType::float8_e4m3fn) return with(Float8Mainloop{w.scales.dtype});
    if (product.transposed) return with(Mainloop<kManyTokens, true>{w.format, p.a.dtype, scales});
    if (tiling.rows == kFewTokens)
      return with(Mainloop<kFewTokens, false>{w.format, p.a.dtype, scales});
    with(Mainloop<kManyTokens, false>{w.format, p.a.dtype, scales});
  };
  if (product.is_dense()) return run(StaticScheduler(p, tiling, k_tiles, multiprocessors));
  // A short tile takes as long as its weights do, whatever its tokens.
  run(grouped::sm90::GroupedScheduler(grouped, fusion, tiling, k_tiles, context,
                                      tiling.rows == kFewTokens));
}

}  // namespace merganser::matmul::quantized
