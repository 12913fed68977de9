#pragma once

#include <array>

#include "gemm/epilogue/custom.h"
#include "gemm/epilogue/steps.cuh"
#include "gemm/mainloop/sm80/kernel.cuh"
#include "gemm/mainloop/sm90/kernel.cuh"

// A matrix product with an epilogue of your own, for nvcc. Link merganser::epilogues, and see
// docs/gemm.md.
namespace merganser {
namespace matmul {

template <typename Epilogue>
struct ThenWrite {
  Destination out;
  Epilogue epilogue;

  [[nodiscard]] __device__ bool prefetches() const { return matmul::prefetches(epilogue); }
  __device__ void prefetch(const Place& area) const { prefetch_for(epilogue, area); }

  template <typename Io>
  __device__ __forceinline__ void operator()(Patch& patch, Io& io) const {
    epilogue(patch, io);
    io.write(out, patch);
  }
};

}  // namespace matmul

/// out = a b, after `epilogue(patch, io)` has changed each matmul::Patch of the accumulator in
/// place. a is [.., M, K] and b is [.., K, N], in bfloat16 or float16, with at most two leading
/// axes.
///
/// It compiles the kernels of kTiers into the caller, and runs the first that takes the call.
/// Tier::sm90 needs code for sm_90a, and Tier::sm80 takes any strides on any card.
template <Tier... kTiers, typename Epilogue>
void gemm_with_epilogue(const Tensor& a, const Tensor& b, const Tensor& out,
                        const Epilogue& epilogue, const Context& context) {
  using namespace matmul;
  static_assert(sizeof...(kTiers) > 0 && ((kTiers == Tier::sm90 || kTiers == Tier::sm80) && ...));
  const auto [product, matrix, tier] =
      check_custom_product(a, b, out, std::array{kTiers...}, context);
  if (product.empty()) return;
  const gpu::DeviceGuard guard(context.device);
  const ThenWrite<Epilogue> whole{{matrix, product, product.n, tier}, epilogue};
  if constexpr (((kTiers == Tier::sm90) || ...)) {
    if (tier == Tier::sm90) sm90::launch<sm90::kFewTiles>(product, whole, context);
  }
  if constexpr (((kTiers == Tier::sm80) || ...)) {
    if (tier == Tier::sm80) sm80::launch(product, whole, context);
  }
}

}  // namespace merganser
