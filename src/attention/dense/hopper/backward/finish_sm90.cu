#include "attention/dense/hopper/backward/output.cuh"
#include "device/launch.cuh"

namespace merganser::attention::dense::hopper::backward {
namespace {

constexpr int kFinishWarps = 8;

// One block for each strip of each head. Parts are added in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize)
    attention_finish_sums_kernel(const __grid_constant__ Masks masks,
                                 const __grid_constant__ Output output) {
  const int head = static_cast<int>(blockIdx.x % output.heads);
  const int index = static_cast<int>(blockIdx.x / output.heads);
  const Strip strip = masks.strip(output.side, output.height, index);
  const int batch = masks.is_packed() ? 0 : strip.sequence;
  for (int i = device::warp_index(); i < output.strip_fragments(); i += kFinishWarps) {
    const int row = strip.first + i / output.column_blocks * Fragment::kRows;
    if ((strip.own & Range{row, row + Fragment::kRows}).empty()) continue;
    device::Tile tiles[kFragmentTiles]{};
    for (int part = 0; part < output.parts; ++part) {
      const std::int64_t place = (head * output.parts + part) * output.strips + index;
      for_each_piece(output.sums[place * output.strip_fragments() + i], tiles,
                     [](const float4& piece, float* x) {
                       const float4 more = __ldcs(&piece);
                       x[0] += more.x, x[1] += more.y, x[2] += more.z, x[3] += more.w;
                     });
    }
    store_rows<T>(tiles, output,
                  {batch, head, row, i % output.column_blocks * kBlockColumns, strip.own});
  }
}

}  // namespace

void finish_sums(const Masks& masks, const Output& output, const Context& context) {
  const unsigned blocks = output.heads * output.strips;
  if (blocks == 0) return;
  device::dispatch_16_bit(output.view.dtype, [&]<typename T>(std::type_identity<T>) {
    device::launch(attention_finish_sums_kernel<T>, {blocks, kFinishWarps * kWarpSize}, context,
                   masks, output);
  });
}

}  // namespace merganser::attention::dense::hopper::backward
