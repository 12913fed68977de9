#include "attention/dense_backward/sm90/epilogue.cuh"
#include "device/launch.cuh"

namespace merganser::attention::dense_backward::sm90 {
namespace {

constexpr int kPostprocessWarps = 8;

// Rounds a float32 accumulator to its gradient, with a thread block for each row block of each
// head. Splits are added in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kPostprocessWarps* kWarpSize)
    attention_postprocess_kernel(const __grid_constant__ Masks masks,
                                 const __grid_constant__ Output output) {
  const int head = static_cast<int>(blockIdx.x % output.heads);
  const int index = static_cast<int>(blockIdx.x / output.heads);
  const RowBlock row_block = masks.row_block(output.side, output.height, index);
  const int batch = masks.is_packed() ? 0 : row_block.sequence;
  for (int i = device::warp_index(); i < output.acc_tiles_per_block(); i += kPostprocessWarps) {
    const int row = row_block.first + i / output.column_blocks * AccTile::kRows;
    if ((row_block.own & Range{row, row + AccTile::kRows}).empty()) continue;
    device::AccFragment fragments[kTileFragments]{};
    for (int split = 0; split < output.splits; ++split) {
      const std::int64_t block_index = (head * output.splits + split) * output.row_blocks + index;
      for_each_vector(output.acc[block_index * output.acc_tiles_per_block() + i], fragments,
                      [](const float4& vector, float* x) {
                        const float4 more = __ldcs(&vector);
                        x[0] += more.x, x[1] += more.y, x[2] += more.z, x[3] += more.w;
                      });
    }
    store_rows<T>(fragments, output,
                  {batch, head, row, i % output.column_blocks * kBlockColumns, row_block.own});
  }
}

}  // namespace

void postprocess(const Masks& masks, const Output& output, const Context& context) {
  const unsigned blocks = output.heads * output.row_blocks;
  if (blocks == 0) return;
  device::dispatch_16_bit(output.view.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_postprocess_kernel<T>, {blocks, kPostprocessWarps * kWarpSize},
                   context, masks, output);
  });
}

}  // namespace merganser::attention::dense_backward::sm90
