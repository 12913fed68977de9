// A thread walks its run with the last three tokens in registers, and reloads them only where the
// run or a sequence starts.
#include "delta/convolution/filter.cuh"
#include "delta/convolution/runs.h"
#include "delta/convolution/walk.cuh"

namespace merganser::delta::convolution {
namespace {

template <int kChannels>
constexpr int kResidentBlocks = kChannels == 1 ? 8 : 4;

template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kChannels>)
    conv_forward_kernel(const __grid_constant__ ForwardProblem p, const Grid grid) {
  using Queue = RowQueue<T, kChannels, 1>;
  __shared__ typename Queue::Storage storage;
  const Run run = grid.run<kChannels>(p.rows());
  const bool spoiled = boundaries_are_bad(p);
  if (run.index >= grid.runs || run.channel >= p.channels) return;
  if (spoiled) [[unlikely]] {
    return p.spoil(p.out, {run.begin, run.end}, p.final_state, run.index, grid.runs,
                   {run.channel, run.channel + kChannels});
  }

  Queue queue(storage, {p.x}, p.tokens, run.begin, run.end, run.channel);
  const Filter<kChannels> filter(p, run.channel);

  for (int row = run.begin; row < run.end;) {
    const Sequence sequence = p.sequence_around(row);
    const int position = row - p.first_row(sequence);
    const int stop = min(p.first_row(sequence) + sequence.length, run.end);
    T* out = p.out.at<T>(sequence.batch, sequence.first_token + position, run.channel);

    if (sequence.is_padding()) {
#pragma unroll 1
      for (; row < stop; ++row, out += p.out.stride[1]) {
        queue.pop();
        store_piece(Floats<kChannels>{}, out);
      }
      continue;
    }
    auto window = Window<kChannels>::before(position, sequence, p, run.channel);
#pragma unroll kHistory  // so that the window turns without moving registers
    for (; row < stop; ++row, out += p.out.stride[1]) {
      const auto [token] = queue.pop().of;
      store_piece(filter.output(window, token), out);
      window.push(token);
    }
  }

  // Apart from the walk, which never meets an empty sequence.
  for (std::int64_t index = run.index; index < p.sequences; index += grid.runs) {
    const Sequence sequence = p.sequence(static_cast<int>(index));
    Window<kChannels>::before(sequence.length, sequence, p, run.channel)
        .store_state(p.final_state, sequence, p, run.channel);
  }
}

}  // namespace

void run_sm80(const ForwardProblem& p, const Context& context) {
  if (p.channels == 0) return;
  dispatch_piece(
      p.x.dtype, in_whole_pieces(p.channels, p.x, p.out), [&]<typename T, int kChannels>() {
        const Grid grid =
            Grid::filling(context, kResidentBlocks<kChannels>, p, kChannels, useful_runs(p));
        device::launch(conv_forward_kernel<T, kChannels>, grid.shape(), context, p, grid);
      });
}

}  // namespace merganser::delta::convolution
