// Prefill on a pool. The kernel for whole sequences first convolves as if from states of zero. Only
// a sequence's first W - 1 outputs depend on its state, so a second kernel computes those again,
// and stores the windows. No copy of a state is made, and each has one reader and one writer.
#include <algorithm>

#include "delta/convolution/sm80/filter.cuh"
#include "device/launch.cuh"

namespace merganser::delta::convolution {
namespace {

using namespace sm80;

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 3;
constexpr int kMaxBlocksAlongY = 65535;

// Sequences lie along x, and channels along y and then z.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    conv_pool_kernel(const __grid_constant__ PrefillProblem p) {
  const int index = blockIdx.x;
  const int first_channel = (blockIdx.z * gridDim.y + blockIdx.y) * kThreads * kChannels;
  if (__syncthreads_or(p.slots.is_faulty(index, threadIdx.x, kThreads))) [[unlikely]] {
    const Interval part{first_channel, min(first_channel + kThreads * kChannels, p.channels)};
    return p.poison(index, part, whole_block());
  }
  const int channel = first_channel + threadIdx.x * kChannels;
  if (channel >= p.channels) return;

  const Sequence sequence = p.sequence(index);
  const View<3> history = p.history(sequence);
  const auto window_before = [&](int position) {
    return Window<kChannels>::load(
        channel, [&](int offset) { return p.at(p.x, history, sequence, position + offset); });
  };
  const auto keep = [&](const Window<kChannels>& window, std::int64_t slot) {
    if (slot != kNoSlot)
      window.store_state(p.initial_state, {.slot = static_cast<int>(slot)}, p, channel);
  };

  // Either window may go to the slot that the state came from, so all loads come first.
  const std::int64_t checkpoint = p.slots.checkpoint(index);
  const Filter<kChannels> filter(p, channel);
  Window<kChannels> window = window_before(0);
  const Window<kChannels> last = window_before(sequence.length);
  if (checkpoint != kNoSlot) keep(window_before(p.slots.offset(index)), checkpoint);
  keep(last, p.slots.last(index));
  if (!history) return;

#pragma unroll
  for (int position = 0; position < kHistory; ++position) {
    if (position >= sequence.length) break;
    const int token = sequence.first_token + position;
    const auto input = load_vector<kChannels>(p.x.at<T>(sequence.batch, token, channel)).floats();
    store_vector(filter.output(window, input), p.out.at<T>(sequence.batch, token, channel));
    window.push(input);
  }
}

}  // namespace

void run_sm80(const PrefillProblem& p, const Context& context) {
  run_sm80(p.from_zero(), context);
  if (p.slots.rows == 0 || p.channels == 0) return;
  dispatch_vector(
      p.x.dtype, can_vectorize(p.channels, p.x, p.out), [&]<typename T, int kChannels>() {
        const int blocks_per_sequence = ceil_div(p.channels, kThreads * kChannels);
        const int along_y = std::min(blocks_per_sequence, kMaxBlocksAlongY);
        device::launch(
            conv_pool_kernel<T, kChannels>,
            {.blocks = dim3(p.slots.rows, along_y, ceil_div(blocks_per_sequence, along_y)),
             .threads = dim3(kThreads)},
            context, p);
      });
}

}  // namespace merganser::delta::convolution
