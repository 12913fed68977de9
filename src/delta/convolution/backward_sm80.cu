// A thread walks its run as in the forward pass. Each token adds to the gradients of four inputs,
// and completes the oldest, which is then stored. The filter's gradient is summed along each run in
// registers, and over the runs by a second kernel, in a fixed order.
#include <math_constants.h>

#include "delta/convolution/filter.cuh"
#include "delta/convolution/runs.h"
#include "delta/convolution/walk.cuh"

namespace merganser::delta::convolution {
namespace {

// A thread keeps 16 floats for each of its channels.
template <int kChannels>
constexpr int kResidentBlocks = kChannels == 1   ? 6
                                : kChannels == 4 ? 3
                                                 : 2;

template <int kChannels>
struct FilterGradient {
  Floats<kChannels> sums[kSums]{};

  __device__ static FilterGradient nan() {
    FilterGradient gradient;
#pragma unroll
    for (int i = 0; i < kSums * kChannels; ++i)
      gradient.sums[i / kChannels][i % kChannels] = CUDART_NAN_F;
    return gradient;
  }

  __device__ void add(const Floats<kChannels>& upstream, const Window<kChannels>& window,
                      const Floats<kChannels>& token) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
#pragma unroll
      for (int tap = 0; tap < kMaxTaps; ++tap)
        sums[tap][i] = fmaf(upstream[i], window.under(tap, token)[i], sums[tap][i]);
      sums[kMaxTaps][i] += upstream[i];
    }
  }

  __device__ void store(float* partials, const Run& run, std::int64_t channels) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      store_piece(sums[i], partials + (run.index * kSums + i) * channels + run.channel);
  }
};

// Adds a token's share to the inputs' gradients, moves them along, and returns the complete one.
template <int kChannels>
__device__ Floats<kChannels> spread(const Floats<kChannels>& upstream,
                                    const Filter<kChannels>& filter, Window<kChannels>& pending) {
  const Floats<kChannels> complete = filter.add_tap(pending.entries[0], 0, upstream);
  pending = {{filter.add_tap(pending.entries[1], 1, upstream),
              filter.add_tap(pending.entries[2], 2, upstream), filter.add_tap({}, 3, upstream)}};
  return complete;
}

// A sequence's last inputs are also its final state.
template <int kChannels>
__device__ void finish(const BackwardProblem& p, const Sequence& sequence, int channel,
                       const Window<kChannels>& pending) {
  auto total = Window<kChannels>::of_state(p.grad_final_state, sequence, p, channel);
#pragma unroll
  for (int entry = 0; entry < kHistory; ++entry) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) total.entries[entry][i] += pending.entries[entry][i];
  }
  total.store(channel, [&](int offset) {
    return p.at(p.grad_x, p.grad_initial_state, sequence, sequence.length + offset);
  });
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kChannels>)
    conv_backward_kernel(const __grid_constant__ BackwardProblem p, const Grid grid,
                         float* partials) {
  using Queue = RowQueue<T, kChannels, 2>;
  __shared__ typename Queue::Storage storage;
  const Run run = grid.run<kChannels>(p.rows());
  const bool spoiled = boundaries_are_bad(p);
  if (run.index >= grid.runs || run.channel >= p.channels) return;
  if (spoiled) [[unlikely]] {
    p.spoil(p.grad_x, {run.begin, run.end}, p.grad_initial_state, run.index, grid.runs,
            {run.channel, run.channel + kChannels});
    return FilterGradient<kChannels>::nan().store(partials, run, p.channels);
  }

  // The three rows before the run add to gradients that it completes, and are walked for that
  // alone.
  int row = max(run.begin - kHistory, 0);
  Queue queue(storage, {p.x, p.grad_out}, p.tokens, row, run.end, run.channel);
  const Filter<kChannels> filter(p, run.channel);
  FilterGradient<kChannels> filter_gradient;

  while (row < run.end) {
    const Sequence sequence = p.sequence_around(row);
    const int first_row = p.first_row(sequence);
    const int stop = min(first_row + sequence.length, run.end);
    const auto grad_x_at = [&](int position) {
      return p.grad_x.at<T>(sequence.batch, sequence.first_token + position, run.channel);
    };

    if (sequence.is_padding()) {
#pragma unroll 1
      for (; row < stop; ++row) {
        queue.pop();
        if (row >= run.begin) store_piece(Floats<kChannels>{}, grad_x_at(row - first_row));
      }
      continue;
    }
    auto window = Window<kChannels>::before(row - first_row, sequence, p, run.channel);
    Window<kChannels> pending{};
    // Gives the gradient of the input three positions back.
    const auto step = [&](bool own_row) {
      const auto [token, grad_out] = queue.pop().of;
      const Floats<kChannels> upstream = filter.through_activation(grad_out, window, token);
      if (own_row) filter_gradient.add(upstream, window, token);
      window.push(token);
      return spread(upstream, filter, pending);
    };

    // The first steps complete a gradient of the initial state, or belong to the run before.
    const int steady = min(max(first_row + kHistory, run.begin), stop);
#pragma unroll 1
    for (; row < steady; ++row) {
      const Floats<kChannels> complete = step(row >= run.begin);
      if (row < run.begin) continue;
      const int position = row - first_row - kHistory;
      store_channels(complete, p.in_state(p.grad_initial_state, sequence, position), run.channel);
    }
    T* grad_x = grad_x_at(row - first_row - kHistory);
#pragma unroll kHistory  // so that the windows turn without moving registers
    for (; row < stop; ++row, grad_x += p.grad_x.stride[1]) store_piece(step(true), grad_x);

    if (row > run.begin && row == first_row + sequence.length)
      finish(p, sequence, run.channel, pending);
  }
  filter_gradient.store(partials, run, p.channels);

  // The walk never meets an empty sequence, whose state passes straight through.
  if (!p.grad_initial_state) return;
  for (std::int64_t index = run.index; index < p.sequences; index += grid.runs) {
    const Sequence sequence = p.sequence(static_cast<int>(index));
    if (sequence.length != 0) continue;
    Window<kChannels>::of_state(p.grad_final_state, sequence, p, run.channel)
        .store_state(p.grad_initial_state, sequence, p, run.channel);
  }
}

constexpr int kSlices = 8;

// A block takes one of the sums for 32 channels, and each of its warps every eighth run.
__global__ void __launch_bounds__(kWarpSize* kSlices)
    conv_filter_sum_kernel(const __grid_constant__ BackwardProblem p, int runs,
                           const float* partials) {
  __shared__ float slices[kSlices][kWarpSize];
  const int which = blockIdx.y;
  const int channel = blockIdx.x * kWarpSize + threadIdx.x;

  float sum = 0;
  if (channel < p.channels) {
#pragma unroll 8
    for (int run = threadIdx.y; run < runs; run += kSlices)
      sum += partials[(std::int64_t{run} * kSums + which) * p.channels + channel];
  }
  slices[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || channel >= p.channels) return;

  for (int slice = 1; slice < kSlices; ++slice) sum += slices[slice][threadIdx.x];
  if (which == kMaxTaps) {
    store_channels<1>({{sum}}, p.grad_bias, channel);
  } else if (const int tap = which - (kMaxTaps - p.taps); tap >= 0) {
    device::dispatch_float(p.grad_weight.dtype, [&]<typename T>(std::type_identity<T>) {
      *p.grad_weight.at<T>(channel, tap) = T(sum);
    });
  }
}

}  // namespace

void run_sm80(const BackwardProblem& p, const Context& context) {
  if (p.channels == 0) return;
  auto* partials = static_cast<float*>(context.workspace);
  const bool whole_pieces = in_whole_pieces(p.channels, p.x, p.grad_out, p.grad_x);
  Grid grid{};
  dispatch_piece(p.x.dtype, whole_pieces, [&]<typename T, int kChannels>() {
    grid = Grid::filling(context, kResidentBlocks<kChannels>, p, kChannels, most_backward_runs(p));
    device::launch(conv_backward_kernel<T, kChannels>, grid.shape(), context, p, grid, partials);
  });
  device::launch(
      conv_filter_sum_kernel,
      {.blocks = dim3(ceil_div(p.channels, kWarpSize), kSums), .threads = dim3(kWarpSize, kSlices)},
      context, p, grid.runs, partials);
}

}  // namespace merganser::delta::convolution
