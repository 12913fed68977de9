#pragma once

#include <utility>

#include "device/launch.cuh"
#include "gemm/hopper/kernel.cuh"
#include "gemm/hopper/tilings.h"

namespace merganser::matmul::hopper {

template <typename B, typename Loop, typename Epilogue>
void launch_tiled(const Product& p, const Tiling& tiling, const Epilogue& epilogue,
                  const Context& context) {
  const BandScheduler scheduler(p, tiling, ceil_div(p.k, kStepBytes / size_of(p.a.dtype)));
  const unsigned resident = device_info(context.device).multiprocessors / tiling.cluster_blocks();
  const unsigned clusters =
      tiling.splits > 1 ? scheduler.turns() : std::min(scheduler.turns(), resident);
  const Boxes a(
      p, p.a,
      {.rows = p.m, .tile_rows = B::kRows, .shared = tiling.cluster_columns > 1, .halves = false});
  const Boxes b(p, p.b,
                {.rows = p.n,
                 .tile_rows = B::kColumns,
                 .shared = tiling.cluster_rows > 1,
                 .halves = p.pairs_halves});
  const Parameters<BandScheduler, Loop, Epilogue> parameters{
      .tiling = tiling,
      .cluster_blocks = Divisor(tiling.cluster_blocks()),
      .clusters = clusters,
      .columns = p.pairs_halves ? p.n / 2 : p.n,
      .pairs_halves = p.pairs_halves,
      .scheduler = scheduler,
      .boxes = {a, b},
      .loop = Loop(p),
      .maps = {a.map(p, p.a, p.m), b.map(p, p.b, p.n)},
      .epilogue = epilogue,
  };
  device::launch(gemm_hopper_kernel<B, BandScheduler, Loop, Epilogue>,
                 {.blocks = clusters * tiling.cluster_blocks(),
                  .threads = B::kThreads,
                  .shared_bytes = sizeof(typename B::Shared),
                  .cluster_blocks = tiling.cluster_blocks()},
                 context, parameters);
}

// Builds a kernel for each of kTiles, and runs the one that suits the product. That must pass
// tma_refusal and tiling_refusal.
template <const auto& kTiles, typename Loop = Loop16Bit, typename Epilogue>
void launch(const Product& product, const Epilogue& epilogue, const Context& context) {
  if (product.empty()) return;
  const Tiling tiling = choose_tiling(product, kTiles, context);
  const auto launch_if_chosen = [&]<typename B>(B /*block*/) {
    if (tiling.rows == B::kRows && tiling.columns == B::kColumns)
      launch_tiled<B, Loop>(product, tiling, epilogue, context);
  };
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (launch_if_chosen(
         Block<kTiles[kIndices].rows, kTiles[kIndices].columns, typename Loop::Extra>{}),
     ...);
  }(std::make_index_sequence<kTiles.size()>{});
}

}  // namespace merganser::matmul::hopper
