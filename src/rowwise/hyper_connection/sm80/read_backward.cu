#include <cstdint>

#include "device/launch.cuh"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/common/streams.h"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/hyper_connection/gates.cuh"
#include "rowwise/hyper_connection/sm80/gradient_tiles.cuh"
#include "rowwise/norm/splits.h"

// With a token's factors f, of which the first 24 are the gradients of its products with the
// weight,
//
//   grad_streams[j] = sum over n of f[n] weight[n, j] + f[24] streams[j] + f[25 + j] grad_x
//   grad_weight[n, j] = sum over tokens of f[n] streams[j]
//
// A pass by tokens finds the factors, and a pass by columns the two gradients.
namespace merganser::rowwise::hyper {
namespace {

constexpr int kTokenThreads = 128;

// By one warp, with lane n at logit n. `of_pre` are the gradients of pre.
__device__ void store_factors(const ReadBackwardProblem& p, const BackwardBuffers& buffers,
                              std::int64_t token, const Sums<kStreams>& of_pre) {
  const int lane = device::lane_index();
  const Affine affine(p, min(lane, kLogits - 1));
  const float statistic = p.statistics[token * kSums + min(lane, kLogits)];
  const float factor = from_lane(statistic, kLogits);
  const float logit = affine(statistic);

  float gradient = 0;
#pragma unroll
  for (int j = 0; j < kStreams; ++j) gradient = lane == j ? of_pre.values[j] : gradient;
  if (p.grad_post != nullptr && lane >= kFirstPost && lane < kFirstMix)
    gradient = 2 * p.grad_post[token * kStreams + lane - kFirstPost];
  gradient *= device::sigmoid_slope_base2(logit * device::kLog2E);
  if (p.grad_mix != nullptr) {
    const float upstream = p.grad_mix[token * kMixes + Sinkhorn::entry()];
    float* kept = &device::shared_storage<float>() + lane;
    const Sinkhorn sinkhorn(p, logit);
    sinkhorn.mix([&](int step, float x) { kept[step * kWarpSize] = x; });
    const float of_entry =
        sinkhorn.pull_back(upstream, [&](int step) { return kept[step * kWarpSize]; });
    const float of_logit = from_lane(of_entry, (lane + kWarpSize - kFirstMix) % kWarpSize);
    if (lane >= kFirstMix) gradient = of_logit;
  }
  if (lane >= kLogits) gradient = 0;

  Sums<kScales> of_scales;
#pragma unroll
  for (int i = 0; i < kScales; ++i)
    of_scales.values[i] = lane < kLogits && scale_of(lane) == i ? gradient * statistic : 0;
  of_scales = device::warp_sum(of_scales);
  float term = gradient;
#pragma unroll
  for (int i = 0; i < kScales; ++i) term = lane == kLogits + i ? of_scales.values[i] : term;
  buffers.terms[token * kWarpSize + lane] = term;

  const float of_product = gradient * affine.scale * factor;
  const float of_stream =
      -device::warp_sum(of_product * statistic) * factor / static_cast<float>(kStreams * p.columns);
  const float pre = from_lane(device::sigmoid(logit) + p.eps, max(lane - kOfGradient, 0));
  buffers.factors[token * kWarpSize + lane] =
      lane < kOfStream ? of_product : (lane == kOfStream ? of_stream : pre);
}

template <typename Io>
__global__ void __launch_bounds__(kTokenThreads)
    hyper_factors_kernel(const __grid_constant__ ReadBackwardProblem p,
                         const __grid_constant__ BackwardBuffers buffers) {
  const unsigned token = blockIdx.x;
  Sums<kStreams> of_pre;
#pragma unroll 1
  for (int column = threadIdx.x * kVectorWidth; column < p.columns;
       column += kTokenThreads * kVectorWidth) {
    const auto upstream = Io::load(p.grad_x, column, p.columns, token);
    typename Io::Vector streams[kStreams];
#pragma unroll
    for (int j = 0; j < kStreams; ++j)
      streams[j] = Io::load(p.streams, column, p.columns, token, j);
#pragma unroll
    for (int j = 0; j < kStreams; ++j)
      of_pre.values[j] = add_products(of_pre.values[j], streams[j], upstream);
  }
  const RowConfig config{.threads = kTokenThreads};
  of_pre = RowReduce<Tier::sm80>(config).all_reduce(of_pre);
  if (device::warp_index() == 0) store_factors(p, buffers, token, of_pre);
}

// A lane's columns of one stream, for the tokens of its block's split.
template <typename Io>
class Columns {
 public:
  __device__ Columns(const ReadBackwardProblem& p, const BackwardBuffers& buffers)
      : p_(p),
        buffers_(buffers),
        stream_(blockIdx.x % kStreams),
        column_(blockIdx.x / kStreams * kSliceColumns + device::lane_index() * kVectorWidth) {}

  __device__ void find_stream_gradient() const {
    typename Io::Floats weight[kLogits];
#pragma unroll
    for (int n = 0; n < kLogits; ++n)
      weight[n] = Io::load_floats(p_.weight, column_, p_.columns, n, stream_);
    for_each_token<true>([&](int token, const Operands& own) {
      const float of_stream = from_lane(own.factor, kOfStream);
      const float pre = from_lane(own.factor, kOfGradient + stream_);
      float sums[kVectorWidth];
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i)
        sums[i] = of_stream * own.stream[i] + pre * own.upstream[i];
#pragma unroll
      for (int n = 0; n < kLogits; ++n) {
        const float factor = from_lane(own.factor, n);
#pragma unroll
        for (int i = 0; i < kVectorWidth; ++i) sums[i] = fmaf(factor, weight[n][i], sums[i]);
      }
      Io::store(Io::Vector::from([&](int i) { return sums[i]; }), p_.grad_streams, column_,
                p_.columns, token, stream_);
    });
  }

  // `partials` is [splits x 24, 4, D].
  __device__ void sum_weight_gradient(const View<3>& partials) const {
    float sums[kLogits][kVectorWidth]{};
    for_each_token<false>([&](int /*token*/, const Operands& own) {
#pragma unroll
      for (int n = 0; n < kLogits; ++n) {
        const float factor = from_lane(own.factor, n);
#pragma unroll
        for (int i = 0; i < kVectorWidth; ++i) sums[n][i] = fmaf(factor, own.stream[i], sums[n][i]);
      }
    });
#pragma unroll
    for (int n = 0; n < kLogits; ++n) {
      Io::store_floats(Io::Floats::from([&](int i) { return sums[n][i]; }), partials, column_,
                       p_.columns, blockIdx.y * kLogits + n, stream_);
    }
  }

 private:
  struct Operands {
    Io::Vector stream, upstream;
    float factor;  // the lane's
  };

  // The next token is on its way to registers, and a later one to L2.
  template <bool kWithUpstream>
  __device__ void for_each_token(auto visit) const {
    constexpr int kAhead = 8;
    const auto step = static_cast<int>(gridDim.y);
    const auto load = [&](int token) {
      const int columns = token < p_.tokens ? p_.columns : 0;
      Operands own{};
      own.stream = Io::load(p_.streams, column_, columns, token, stream_);
      if (kWithUpstream) own.upstream = Io::load(p_.grad_x, column_, columns, token);
      if (columns > 0) own.factor = buffers_.factors[token * kWarpSize + device::lane_index()];
      const int later = token + kAhead * step;
      const int later_columns = later < p_.tokens ? p_.columns : 0;
      if (kWithUpstream) {
        Io::prefetch(p_.grad_x, column_, later_columns, later);
      } else {
        Io::prefetch(p_.streams, column_, later_columns, later, stream_);
      }
      return own;
    };
    Operands own = load(blockIdx.y);
#pragma unroll 1
    for (auto token = static_cast<int>(blockIdx.y); token < p_.tokens; token += step) {
      const Operands next = load(token + step);
      visit(token, own);
      own = next;
    }
  }

  const ReadBackwardProblem& p_;
  const BackwardBuffers& buffers_;
  int stream_;
  int column_;
};

// Of the bias and the scale, over a split.
__device__ void sum_terms(const ReadBackwardProblem& p, const BackwardBuffers& buffers) {
  if (threadIdx.x >= kWarpSize) return;
  constexpr int kAtOnce = 32;  // or each load would wait for the one before
  float sum = 0;
#pragma unroll 1
  for (unsigned first = blockIdx.y; first < p.tokens; first += kAtOnce * gridDim.y) {
    float terms[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const unsigned token = first + i * gridDim.y;
      terms[i] = token < p.tokens ? buffers.terms[token * kWarpSize + threadIdx.x] : 0;
    }
#pragma unroll
    for (const float term : terms) sum += term;
  }
  buffers.term_sums[blockIdx.y * kWarpSize + threadIdx.x] = sum;
}

// Of a block's two warps, one holds its columns of the weight in registers, and the other their
// gradient. The last block of each split sums the terms instead.
template <typename Io>
__global__ void __launch_bounds__(2 * kWarpSize)
    hyper_gradients_kernel(const __grid_constant__ ReadBackwardProblem p,
                           const __grid_constant__ BackwardBuffers buffers,
                           const __grid_constant__ View<3> partials) {
  const bool is_first = device::warp_index() == 0;
  if (blockIdx.x + 1 < gridDim.x) {
    const Columns<Io> columns(p, buffers);
    return is_first ? columns.find_stream_gradient() : columns.sum_weight_gradient(partials);
  }
  sum_terms(p, buffers);
}

// The same with a warp for each stream.
__global__ void __launch_bounds__(kStreams* kWarpSize)
    hyper_gradient_tiles_kernel(const __grid_constant__ ReadBackwardProblem p,
                                const __grid_constant__ BackwardBuffers buffers,
                                const __grid_constant__ View<3> partials) {
  if (blockIdx.x + 1 == gridDim.x) return sum_terms(p, buffers);
  GradientTiles(p, buffers).run(partials);
}

}  // namespace

void read_backward_on_gpu(const ReadBackwardProblem& p, const Context& context) {
  const BackwardBuffers buffers(p, context.workspace);
  const int width = kStreams * p.columns;
  View<3> partials = float_rows(buffers.weight_sums, width);
  partials.stride[1] = p.columns;
  if (p.tokens > 0) {
    const bool regular = are_regular(p.columns, p.streams, p.weight, p.grad_x, p.grad_streams);
    dispatch_io(p.streams.dtype, regular, [&]<typename Io>(Io) {
      device::launch(hyper_factors_kernel<Io>,
                     {.blocks = dim3(p.tokens),
                      .threads = kTokenThreads,
                      .shared_bytes = sizeof(float) * kWarpSize * Sinkhorn::steps(p)},
                     context, p, buffers);
      if constexpr (std::is_same_v<typename Io::Element, device::bf16>) {
        const int blocks = ceil_div(p.columns, GradientTiles::kColumns);
        device::launch(
            hyper_gradient_tiles_kernel,
            {.blocks = dim3(blocks + 1, buffers.splits), .threads = kStreams * kWarpSize}, context,
            p, buffers, partials);
      } else {
        device::launch(
            hyper_gradients_kernel<Io>,
            {.blocks = dim3(kStreams * p.slices() + 1, buffers.splits), .threads = 2 * kWarpSize},
            context, p, buffers, partials);
      }
    });
  }

  View<3> grad_weight = float_rows(p.grad_weight.at<float>(), 0);
  std::copy_n(p.grad_weight.stride, 2, grad_weight.stride + 1);
  launch_weight_sum(partials, buffers.splits * kLogits, grad_weight, kLogits, width, context);
  const auto add_splits = [&](int first, const View<1>& gradient, int count) {
    float* sums = buffers.splits > 0 ? buffers.term_sums + first : nullptr;
    launch_weight_sum(float_rows(sums, kWarpSize), buffers.splits, as_one_row(gradient), 1, count,
                      context);
  };
  add_splits(0, p.grad_bias, kLogits);
  add_splits(kLogits, p.grad_scale, kScales);
}

}  // namespace merganser::rowwise::hyper
