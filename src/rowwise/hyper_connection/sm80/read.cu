#include <algorithm>

#include "core/divisor.h"
#include "device/dependent_launch.cuh"
#include "rowwise/common/row_reduce.cuh"
#include "rowwise/common/streams.h"
#include "rowwise/common/vector_io.cuh"
#include "rowwise/hyper_connection/gates.cuh"

namespace merganser::rowwise::hyper {
namespace {

constexpr int kWarpLogits = 3;
constexpr int kSliceWarps = kLogits / kWarpLogits;

// A warp holds a slice of a few of the weight's rows in registers, for every n-th token. So even
// one token's read of the weight is spread over the card.
template <typename Io>
__global__ void __launch_bounds__(kSliceWarps* kWarpSize)
    hyper_sums_kernel(const __grid_constant__ ReadProblem p, const PartialSums partials) {
  const auto slice = static_cast<int>(blockIdx.x);
  const auto first_logit = static_cast<int>(blockIdx.z * blockDim.y + threadIdx.y) * kWarpLogits;
  const int lane = device::lane_index();
  const int column = slice * kSliceColumns + lane * kVectorWidth;
  const auto step = static_cast<int>(gridDim.y);

  typename Io::Vector next[kStreams];
  const auto load_next = [&](int token) {
    const int later = token + 2 * step;
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
      next[j] = Io::template load<device::Reuse::often>(p.streams, column,
                                                        token < p.tokens ? p.columns : 0, token, j);
      Io::prefetch(p.streams, column, later < p.tokens && first_logit == 0 ? p.columns : 0, later,
                   j);
    }
  };
  device::allow_dependent_launch();
#pragma unroll
  for (int i = 0; i < kWarpLogits * kStreams; ++i) {
    VectorIo<float, true>::prefetch(p.weight, column, p.columns, first_logit + i / kStreams,
                                    i % kStreams);
  }
  device::wait_for_previous_kernel();
  load_next(blockIdx.y);
  typename Io::Floats weight[kWarpLogits][kStreams];
#pragma unroll
  for (int i = 0; i < kWarpLogits * kStreams; ++i) {
    weight[i / kStreams][i % kStreams] =
        Io::load_floats(p.weight, column, p.columns, first_logit + i / kStreams, i % kStreams);
  }

#pragma unroll 1
  for (auto token = static_cast<int>(blockIdx.y); token < p.tokens; token += step) {
    typename Io::Vector streams[kStreams];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) streams[j] = next[j];
    load_next(token + step);
    Sums<kWarpLogits + 1> sums;
    float& squares = sums.values[kWarpLogits];
#pragma unroll
    for (int j = 0; j < kStreams; ++j) {
#pragma unroll
      for (int n = 0; n < kWarpLogits; ++n)
        sums.values[n] = add_products(sums.values[n], streams[j], weight[n][j]);
      squares = add_products(squares, streams[j], streams[j]);
    }
    sums = device::warp_sum(sums);
    if (lane != 0) continue;
    float* own = partials.of(token, slice);
#pragma unroll
    for (int n = 0; n < kWarpLogits; ++n) own[first_logit + n] = sums.values[n];
    if (first_logit == 0) own[kLogits] = squares;
  }
}

constexpr int kFinishWarps = 4;
constexpr int kFinishVectors = 2;
constexpr int kFinishColumns = kFinishVectors * kSliceColumns;

// Each of a token's warps adds up its partial sums. The first then finds post and mix, and each of
// the others some columns of x.
template <typename Io>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize)
    hyper_finish_kernel(const __grid_constant__ ReadProblem p, const PartialSums partials,
                        const Divisor by_warps) {
  device::join_chain();
  const unsigned warp = blockIdx.x * kFinishWarps + device::warp_index();
  const auto token = static_cast<int>(by_warps.quotient(warp));
  if (token >= p.tokens) return;
  const int part = static_cast<int>(by_warps.remainder(warp)) - 1;
  const int lane = device::lane_index();
  const auto column = [&](int v) {
    return part * kFinishColumns + v * kSliceColumns + lane * kVectorWidth;
  };

  typename Io::Vector streams[kFinishVectors][kStreams]{};
  if (part >= 0) {
#pragma unroll
    for (int i = 0; i < kFinishVectors * kStreams; ++i) {
      streams[i / kStreams][i % kStreams] =
          Io::load(p.streams, column(i / kStreams), p.columns, token, i % kStreams);
    }
  }
  const Affine affine(p, min(lane, kLogits - 1));
  float sum = 0;
#pragma unroll 8
  for (int slice = 0; slice < partials.slices; ++slice)
    sum += partials.of(token, slice)[min(lane, kLogits)];
  const float factor = inverse_rms(from_lane(sum, kLogits), kStreams * p.columns, p.norm_eps);
  const float logit = affine(sum * factor);
  const float gate = device::sigmoid(logit);

  if (part < 0) {
    const std::int64_t row = token;
    if (lane < kSums) p.statistics[row * kSums + lane] = lane < kLogits ? sum * factor : factor;
    if (lane >= kFirstPost && lane < kFirstMix)
      p.post[row * kStreams + lane - kFirstPost] = 2 * gate;
    const float mix = Sinkhorn(p, logit).mix([](int, float) {});
    if (lane < kMixes) p.mix[row * kMixes + lane] = mix;
    return;
  }
  float pre[kStreams];
#pragma unroll
  for (int j = 0; j < kStreams; ++j) pre[j] = from_lane(gate, j) + p.eps;
#pragma unroll
  for (int v = 0; v < kFinishVectors; ++v)
    Io::store(combined(streams[v], pre), p.x, column(v), p.columns, token);
}

void dispatch(const ReadProblem& p, const auto& visit) {
  dispatch_io(p.streams.dtype, are_regular(p.columns, p.streams, p.weight, p.x), visit);
}

}  // namespace

void finish_read(const ReadProblem& p, const PartialSums& partials, bool with_x,
                 const Context& context) {
  const unsigned warps = 1 + (with_x ? ceil_div(p.columns, kFinishColumns) : 0);
  const device::LaunchShape shape{.blocks = ceil_div<unsigned>(p.tokens * warps, kFinishWarps),
                                  .threads = kFinishWarps * kWarpSize};
  dispatch(p, [&]<typename Io>(Io) {
    device::launch_dependent(hyper_finish_kernel<Io>, shape, context, p, partials, Divisor(warps));
  });
}

void read_on_gpu(const ReadProblem& p, const Context& context) {
  if (p.tokens == 0) return;
  const PartialSums partials{static_cast<float*>(context.workspace), p.slices()};
  const int most_splits =
      std::max(device_info(context.device).multiprocessors / partials.slices, 1);
  // The warps of a slice share its streams in L1, unless that would leave multiprocessors idle.
  const int warps = p.tokens >= most_splits ? kSliceWarps : 1;
  const device::LaunchShape shape{
      .blocks = dim3(partials.slices, std::min(p.tokens, most_splits), kSliceWarps / warps),
      .threads = dim3(kWarpSize, warps)};
  dispatch(p, [&]<typename Io>(Io) {
    device::launch_dependent(hyper_sums_kernel<Io>, shape, context, p, partials);
  });
  finish_read(p, partials, true, context);
}

}  // namespace merganser::rowwise::hyper
