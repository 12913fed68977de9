// Every chunk's gradients. A block takes one chunk of one key head.
#include <algorithm>
#include <array>

#include "delta/kda/backward/chunk_block.cuh"
#include "device/launch.cuh"

namespace merganser::delta {
namespace {

constexpr int kResidentWarps = 16;  // on a multiprocessor
constexpr int kWholeWarps = 8;      // Only heads of 128 are common enough for a second body.

bool allows_whole(const KdaBackwardProblem& p) {
  return p.key_size == kWholeWarps * kTile && p.value_size == p.key_size &&
         std::ranges::all_of(
             std::array{p.q, p.k, p.v, p.g, p.grad_out, p.grad_q, p.grad_k, p.grad_v, p.grad_g},
             fits_whole_pairs);
}

template <typename T, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize, kResidentWarps / kWarps)
    kda_gradients_kernel(const __grid_constant__ KdaBackwardProblem p,
                         const __grid_constant__ BackwardWorkspace workspace,
                         const __grid_constant__ GridLayout layout) {
  const auto slot = static_cast<int>(layout.key_heads.quotient(blockIdx.x));
  const int key_head = static_cast<int>(blockIdx.x) - slot * p.key_heads;
  const TokenRange tokens = contents_of_slot(p, slot).tokens;
  int done = 0;  // of the group's heads
  const auto run = [&]<bool kWhole> {
#pragma unroll 1
    for (; done < layout.group; ++done) {
      ChunkBlock<T, kWarps, kWhole> block(p, workspace, slot, tokens, key_head,
                                          key_head * layout.group + done);
      if (!block.run(done == 0, layout) && kWhole) return;
    }
  };
  if constexpr (kWarps == kWholeWarps) {
    if (layout.allows_whole && tokens.length == kChunk) run.template operator()<true>();
  }
  if (tokens.length > 0) {
    run.template operator()<false>();
  } else if (p.gate != Gate::log) {
    for (int i = 0; i < layout.group; ++i) {
      const std::int64_t row = std::int64_t{blockIdx.x} * layout.group + i;
      workspace.gate_sums[row * blockDim.x + threadIdx.x] = 0;
    }
  }
}

template <typename T, int kWarps>
void launch_with(const KdaBackwardProblem& p, const BackwardWorkspace& workspace,
                 const Context& context) {
  static_assert(ChunkShared<T, kWarps>::bytes(256 / kTile) <= kPortableSharedBytes);
  launch(kda_gradients_kernel<T, kWarps>,
         {.blocks = dim3(chunk_slots(p) * p.key_heads),
          .threads = kWarps * kWarpSize,
          .shared_bytes = ChunkShared<T, kWarps>::bytes(value_tiles(p))},
         context, p, workspace,
         GridLayout{.key_heads = Divisor(p.key_heads),
                    .group = p.heads / p.key_heads,
                    .resident_blocks =
                        kResidentWarps / kWarps * device_info(context.device).multiprocessors,
                    .allows_whole = allows_whole(p)});
}

}  // namespace

GateSums launch_chunk_gradients(const KdaBackwardProblem& p, const BackwardWorkspace& workspace,
                                const Context& context) {
  dispatch_16_bit(p.q.dtype, [&]<typename T>(std::type_identity<T>) {
    switch (padded_key_size(p)) {
      case 64: return launch_with<T, 4>(p, workspace, context);
      case 128: return launch_with<T, 8>(p, workspace, context);
      default: return launch_with<T, 16>(p, workspace, context);
    }
  });
  return {workspace.gate_sums, chunk_slots(p), padded_key_size(p)};
}

}  // namespace merganser::delta
