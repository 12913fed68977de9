// The convolution of whole sequences, and its backward pass.
#include <math_constants.h>

#include "delta/convolution/sm80/filter.cuh"
#include "delta/convolution/sm80/loader.cuh"

namespace merganser::delta::convolution {
namespace {

using namespace sm80;

// Resident on a multiprocessor.
template <int kChannels>
constexpr int kForwardBlocks = kChannels == 1 ? 8 : 4;

// A thread slides over its segment with the last three tokens in registers, and reloads them only
// where the segment or a sequence starts.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kForwardBlocks<kChannels>)
    conv_forward_kernel(const __grid_constant__ ForwardProblem p, const Grid grid) {
  using Pipeline = RowPipeline<T, kChannels, 1>;
  __shared__ typename Pipeline::Storage storage;
  const Segment segment = grid.segment<kChannels>(p.rows());
  const bool poisoned = boundaries_are_bad(p);
  if (segment.index >= grid.segments || segment.channel >= p.channels) return;
  if (poisoned) [[unlikely]] {
    return p.poison(p.out, {segment.begin, segment.end}, p.final_state, segment.index,
                    grid.segments, {segment.channel, segment.channel + kChannels});
  }

  Pipeline pipeline(storage, {p.x}, p.tokens, segment.begin, segment.end, segment.channel);
  const Filter<kChannels> filter(p, segment.channel);

  for (int row = segment.begin; row < segment.end;) {
    const Sequence sequence = p.sequence_around(row);
    const int position = row - p.first_row(sequence);
    const int stop = min(p.first_row(sequence) + sequence.length, segment.end);
    T* out = p.out.at<T>(sequence.batch, sequence.first_token + position, segment.channel);

    if (sequence.is_padding()) {
#pragma unroll 1
      for (; row < stop; ++row, out += p.out.stride[1]) {
        pipeline.pop();
        store_vector(Floats<kChannels>{}, out);
      }
      continue;
    }
    auto window = Window<kChannels>::before(position, sequence, p, segment.channel);
#pragma unroll kHistory  // so that the window turns without moving registers
    for (; row < stop; ++row, out += p.out.stride[1]) {
      const auto [token] = pipeline.pop().of;
      store_vector(filter.output(window, token), out);
      window.push(token);
    }
  }

  // Apart from the main loop, which never meets an empty sequence.
  for (std::int64_t index = segment.index; index < p.sequences; index += grid.segments) {
    const Sequence sequence = p.sequence(static_cast<int>(index));
    Window<kChannels>::before(sequence.length, sequence, p, segment.channel)
        .store_state(p.final_state, sequence, p, segment.channel);
  }
}

// A thread keeps 16 floats for each of its channels.
template <int kChannels>
constexpr int kBackwardBlocks = kChannels == 1   ? 6
                                : kChannels == 4 ? 3
                                                 : 2;

template <int kChannels>
struct FilterGradient {
  Floats<kChannels> acc[kFilterGradients]{};

  __device__ static FilterGradient nan() {
    FilterGradient gradient;
#pragma unroll
    for (int i = 0; i < kFilterGradients * kChannels; ++i)
      gradient.acc[i / kChannels][i % kChannels] = CUDART_NAN_F;
    return gradient;
  }

  __device__ void add(const Floats<kChannels>& upstream, const Window<kChannels>& window,
                      const Floats<kChannels>& token) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
#pragma unroll
      for (int tap = 0; tap < kMaxTaps; ++tap)
        acc[tap][i] = fmaf(upstream[i], window.under(tap, token)[i], acc[tap][i]);
      acc[kMaxTaps][i] += upstream[i];
    }
  }

  __device__ void store(float* partials, const Segment& segment, std::int64_t channels) const {
#pragma unroll
    for (int i = 0; i < kFilterGradients; ++i)
      store_vector(acc[i],
                   partials + (segment.index * kFilterGradients + i) * channels + segment.channel);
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

// A thread slides over its segment as in the forward pass. Each token adds to the gradients of four
// inputs, and completes the oldest, which is then stored. The filter's gradient is summed along
// each segment in registers, and over the segments by a second kernel, in a fixed order.
template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks<kChannels>)
    conv_backward_kernel(const __grid_constant__ BackwardProblem p, const Grid grid,
                         float* partials) {
  using Pipeline = RowPipeline<T, kChannels, 2>;
  __shared__ typename Pipeline::Storage storage;
  const Segment segment = grid.segment<kChannels>(p.rows());
  const bool poisoned = boundaries_are_bad(p);
  if (segment.index >= grid.segments || segment.channel >= p.channels) return;
  if (poisoned) [[unlikely]] {
    p.poison(p.grad_x, {segment.begin, segment.end}, p.grad_initial_state, segment.index,
             grid.segments, {segment.channel, segment.channel + kChannels});
    return FilterGradient<kChannels>::nan().store(partials, segment, p.channels);
  }

  // The three rows before the segment add to gradients that it completes, and are read for that
  // alone.
  int row = max(segment.begin - kHistory, 0);
  Pipeline pipeline(storage, {p.x, p.grad_out}, p.tokens, row, segment.end, segment.channel);
  const Filter<kChannels> filter(p, segment.channel);
  FilterGradient<kChannels> filter_gradient;

  while (row < segment.end) {
    const Sequence sequence = p.sequence_around(row);
    const int first_row = p.first_row(sequence);
    const int stop = min(first_row + sequence.length, segment.end);
    const auto grad_x_at = [&](int position) {
      return p.grad_x.at<T>(sequence.batch, sequence.first_token + position, segment.channel);
    };

    if (sequence.is_padding()) {
#pragma unroll 1
      for (; row < stop; ++row) {
        pipeline.pop();
        if (row >= segment.begin) store_vector(Floats<kChannels>{}, grad_x_at(row - first_row));
      }
      continue;
    }
    auto window = Window<kChannels>::before(row - first_row, sequence, p, segment.channel);
    Window<kChannels> pending{};
    // Gives the gradient of the input three positions back.
    const auto step = [&](bool own_row) {
      const auto [token, grad_out] = pipeline.pop().of;
      const Floats<kChannels> upstream = filter.through_activation(grad_out, window, token);
      if (own_row) filter_gradient.add(upstream, window, token);
      window.push(token);
      return spread(upstream, filter, pending);
    };

    // The first steps complete a gradient of the initial state, or belong to the segment before.
    const int steady = min(max(first_row + kHistory, segment.begin), stop);
#pragma unroll 1
    for (; row < steady; ++row) {
      const Floats<kChannels> complete = step(row >= segment.begin);
      if (row < segment.begin) continue;
      const int position = row - first_row - kHistory;
      store_channels(complete, p.in_state(p.grad_initial_state, sequence, position),
                     segment.channel);
    }
    T* grad_x = grad_x_at(row - first_row - kHistory);
#pragma unroll kHistory  // so that the windows turn without moving registers
    for (; row < stop; ++row, grad_x += p.grad_x.stride[1]) store_vector(step(true), grad_x);

    if (row <= segment.begin || row != first_row + sequence.length) continue;
    if (p.grad_final_state || sequence.length < kHistory) {
      finish(p, sequence, segment.channel, pending);
      continue;
    }
    // `finish` is long and in no cache, so the few warps that ran it would end well after the rest.
#pragma unroll
    for (int entry = 0; entry < kHistory; ++entry)
      store_vector(pending.entries[entry], grad_x + entry * p.grad_x.stride[1]);
  }
  filter_gradient.store(partials, segment, p.channels);

  // The main loop never meets an empty sequence, whose state passes straight through.
  if (!p.grad_initial_state) return;
  for (std::int64_t index = segment.index; index < p.sequences; index += grid.segments) {
    const Sequence sequence = p.sequence(static_cast<int>(index));
    if (sequence.length != 0) continue;
    Window<kChannels>::of_state(p.grad_final_state, sequence, p, segment.channel)
        .store_state(p.grad_initial_state, sequence, p, segment.channel);
  }
}

constexpr int kSlices = 8;

// A block takes one of the sums for 32 channels, and each of its warps every eighth segment.
__global__ void __launch_bounds__(kWarpSize* kSlices)
    conv_filter_sum_kernel(const __grid_constant__ BackwardProblem p, int segments,
                           const float* partials) {
  __shared__ float slices[kSlices][kWarpSize];
  const int which = blockIdx.y;
  const int channel = blockIdx.x * kWarpSize + threadIdx.x;

  float sum = 0;
  if (channel < p.channels) {
#pragma unroll 8
    for (int segment = threadIdx.y; segment < segments; segment += kSlices)
      sum += partials[(std::int64_t{segment} * kFilterGradients + which) * p.channels + channel];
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

void run_sm80(const ForwardProblem& p, const Context& context) {
  if (p.channels == 0) return;
  dispatch_vector(
      p.x.dtype, can_vectorize(p.channels, p.x, p.out), [&]<typename T, int kChannels>() {
        const Grid grid =
            Grid::filling(context, kForwardBlocks<kChannels>, p, kChannels, useful_segments(p));
        device::launch(conv_forward_kernel<T, kChannels>, grid.shape(), context, p, grid);
      });
}

void run_sm80(const BackwardProblem& p, const Context& context) {
  if (p.channels == 0) return;
  auto* partials = static_cast<float*>(context.workspace);
  const bool vectorized = can_vectorize(p.channels, p.x, p.grad_out, p.grad_x);
  Grid grid{};
  dispatch_vector(p.x.dtype, vectorized, [&]<typename T, int kChannels>() {
    grid =
        Grid::filling(context, kBackwardBlocks<kChannels>, p, kChannels, max_backward_segments(p));
    device::launch(conv_backward_kernel<T, kChannels>, grid.shape(), context, p, grid, partials);
  });
  device::launch(conv_filter_sum_kernel,
                 {.blocks = dim3(ceil_div(p.channels, kWarpSize), kFilterGradients),
                  .threads = dim3(kWarpSize, kSlices)},
                 context, p, grid.segments, partials);
}

}  // namespace merganser::delta::convolution
