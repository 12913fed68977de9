#include <cstdint>

#include "core/divisor.h"
#include "device/dependent_launch.cuh"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/hyper_connection/gates.cuh"

// y and each stream are an input, which goes into every result by four coefficients of its own.
namespace merganser::rowwise::hyper {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = kThreads * kVectorWidth;
constexpr int kInputs = kStreams + 1;  // y is the last

template <typename Float>
__device__ Float* row_of(int input, Float* mix, Float* post, std::int64_t token) {
  return input < kStreams ? mix + token * kMixes + input * kStreams : post + token * kStreams;
}

struct Coefficients {
  float of[kInputs][kStreams];

  __device__ Coefficients(const WriteInputs& p, unsigned token) {
#pragma unroll
    for (int i = 0; i < kInputs * kStreams; ++i)
      of[i / kStreams][i % kStreams] = row_of(i / kStreams, p.mix, p.post, token)[i % kStreams];
  }
};

template <typename Io>
__device__ void load_inputs(typename Io::Vector (&inputs)[kInputs], const WriteInputs& p,
                            unsigned token, int column) {
#pragma unroll
  for (int j = 0; j < kStreams; ++j) inputs[j] = Io::load(p.streams, column, p.columns, token, j);
  inputs[kStreams] = Io::load(p.y, column, p.columns, token);
}

template <typename Io>
__global__ void __launch_bounds__(kThreads)
    hyper_write_kernel(const __grid_constant__ WriteProblem p, const Divisor by_blocks) {
  device::join_chain();
  const unsigned token = by_blocks.quotient(blockIdx.x);
  const int column = by_blocks.remainder(blockIdx.x) * kBlockColumns + threadIdx.x * kVectorWidth;
  typename Io::Vector inputs[kInputs];
  load_inputs<Io>(inputs, p, token, column);
  const Coefficients coefficients(p, token);
#pragma unroll
  for (int k = 0; k < kStreams; ++k) {
    const auto out = Io::Vector::from([&](int i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kInputs; ++j) sum = fmaf(coefficients.of[j][k], inputs[j][i], sum);
      return sum;
    });
    Io::store(out, p.out, column, p.columns, token, k);
  }
}

template <typename Io>
__global__ void __launch_bounds__(kThreads)
    hyper_write_backward_kernel(const __grid_constant__ WriteBackwardProblem p) {
  const unsigned token = blockIdx.x;
  const Coefficients coefficients(p, token);
  Sums<kStreams> gradients[kInputs];
#pragma unroll 1
  for (int column = threadIdx.x * kVectorWidth; column < p.columns; column += kBlockColumns) {
    typename Io::Vector upstream[kStreams];
#pragma unroll
    for (int k = 0; k < kStreams; ++k)
      upstream[k] = Io::load(p.grad_out, column, p.columns, token, k);
    typename Io::Vector inputs[kInputs];
    load_inputs<Io>(inputs, p, token, column);
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      const auto gradient = combined(upstream, coefficients.of[j]);
      if (j < kStreams) {
        Io::store(gradient, p.grad_streams, column, p.columns, token, j);
      } else {
        Io::store(gradient, p.grad_y, column, p.columns, token);
      }
#pragma unroll
      for (int k = 0; k < kStreams; ++k)
        gradients[j].values[k] = add_products(gradients[j].values[k], inputs[j], upstream[k]);
    }
  }

  const RowConfig config{.threads = kThreads};
  RowReduce<Tier::sm80> reduce(config);
#pragma unroll
  for (int j = 0; j < kInputs; ++j) {
    const Sums<kStreams> totals = reduce.all_reduce(gradients[j]);
#pragma unroll
    for (int k = 0; k < kStreams; ++k) {
      if (threadIdx.x == k) row_of(j, p.grad_mix, p.grad_post, token)[k] = totals.values[k];
    }
  }
}

}  // namespace

void write_on_gpu(const WriteProblem& p, const Context& context) {
  if (p.tokens == 0) return;
  const unsigned blocks = ceil_div(p.columns, kBlockColumns);
  dispatch_io(p.streams.dtype, are_regular(p.columns, p.streams, p.y, p.out), [&]<typename Io>(Io) {
    device::launch_dependent(hyper_write_kernel<Io>,
                             {.blocks = p.tokens * blocks, .threads = kThreads}, context, p,
                             Divisor(blocks));
  });
}

void write_backward_on_gpu(const WriteBackwardProblem& p, const Context& context) {
  if (p.tokens == 0) return;
  const bool regular = are_regular(p.columns, p.streams, p.y, p.grad_out, p.grad_streams, p.grad_y);
  dispatch_io(p.streams.dtype, regular, [&]<typename Io>(Io) {
    device::launch(hyper_write_backward_kernel<Io>, {.blocks = dim3(p.tokens), .threads = kThreads},
                   context, p);
  });
}

}  // namespace merganser::rowwise::hyper
