// A thread takes a few channels of one row: it reads their state, walks the row's tokens, and
// writes the state back.
#include <algorithm>

#include "delta/convolution/filter.cuh"
#include "device/launch.cuh"

namespace merganser::delta::convolution {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 4;
constexpr int kMaxBlocksAlongY = 65535;

template <typename T, int kChannels>
__device__ void decode(const DecodeProblem& p, int batch, int channel) {
  // The index, the first token and the filter load together. Only the state has to wait for them.
  const T* x = p.x.at<T>(batch, 0, channel);
  Piece<T, kChannels> next = load_piece<kChannels>(x);
  const Sequence sequence = p.sequence(batch);
  const Filter<kChannels> filter(p, channel);

  T* out = p.out.at<T>(batch, 0, channel);
  if (sequence.is_padding()) {
#pragma unroll 1
    for (int position = 0; position < p.tokens; ++position, out += p.out.stride[1])
      store_piece(Floats<kChannels>{}, out);
    return;
  }
  auto window = Window<kChannels>::of_state(p.initial_state, sequence, p, channel);
#pragma unroll 1
  for (int position = 0; position < p.tokens; ++position, out += p.out.stride[1]) {
    const Floats<kChannels> token = next.floats();
    if (position + 1 < p.tokens) next = load_piece<kChannels>(x += p.x.stride[1]);
    store_piece(filter.output(window, token), out);
    window.push(token);
  }
  window.store_state(p.initial_state, sequence, p, channel);
}

// Rows lie along x, and channels along y and then z.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    conv_decode_kernel(const __grid_constant__ DecodeProblem p) {
  const unsigned block = blockIdx.z * gridDim.y + blockIdx.y;
  const unsigned channel = (block * kThreads + threadIdx.x) * kChannels;
  if (channel < p.channels) decode<T, kChannels>(p, blockIdx.x, channel);
}

}  // namespace

void run_sm80(const DecodeProblem& p, const Context& context) {
  if (p.batches == 0 || p.tokens == 0 || p.channels == 0) return;
  // In a pool that keeps each channel's tokens together, lanes do better one channel apart.
  const bool whole_pieces =
      in_whole_pieces(p.channels, p.x, p.out) && p.initial_state.stride[2] == 1;
  dispatch_piece(p.x.dtype, whole_pieces, [&]<typename T, int kChannels>() {
    const int blocks_per_row = ceil_div(p.channels, kThreads * kChannels);
    const int along_y = std::min(blocks_per_row, kMaxBlocksAlongY);
    device::launch(conv_decode_kernel<T, kChannels>,
                   {.blocks = dim3(p.batches, along_y, ceil_div(blocks_per_row, along_y)),
                    .threads = dim3(kThreads)},
                   context, p);
  });
}

}  // namespace merganser::delta::convolution
