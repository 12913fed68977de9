#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "attention/append/slots.cuh"
#include "attention/append/store.cuh"
#include "attention/qk_rotary/problem.h"
#include "device/dependent_launch.cuh"
#include "device/reduce.cuh"
#include "rotary/head_slice.cuh"

// A block takes the keys of a few tokens, or their values, or their queries. Neighbouring lanes
// hold a head, so its norm is a few shuffles.
namespace merganser::attention::qk_rotary {
namespace {

using append::kThreads;
using device::Vector;
using rotary::HeadSlice;

struct Tiling {
  struct OfPart {
    int tokens = 1;   // of a block
    int lanes = 1;    // of a head: a power of two
    int bundles = 0;  // of a token, each of HeadSlice::kHeads heads
    Divisor by_bundles = Divisor();
  } parts[Problem::kParts];
};

// By the whole warp. Lanes past the head hold zeros.
__device__ void normalize(HeadSlice::Values& x, const Problem& problem, const Part& part,
                          const HeadSlice& slice, int lanes, bool in_head) {
  float squares = 0;
#pragma unroll
  for (const float element : x) squares += element * element;
  const float mean = device::warp_sum(squares, lanes) / static_cast<float>(part.rotation.size);
  // As in rms_norm, a sum that has overflowed gives NaN.
  const float factor = rsqrtf(mean + fmaf(mean, 0, problem.eps));
  if (!in_head) return;
#pragma unroll
  for (int first = 0; first < HeadSlice::kChannels; first += 4) {
    float weights[4];
    rotary::load_four(weights, part.weight,
                      slice.channel(first / kVectorWidth) + first % kVectorWidth);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[first + i] *= factor * (weights[i] + problem.weight_offset);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2)
    qk_rotary_kernel(const __grid_constant__ Problem problem,
                     const __grid_constant__ Tiling tilings) {
  device::join_chain();
  const Part& part = problem.parts[blockIdx.y];
  const auto& tiling = tilings.parts[blockIdx.y];
  const std::int64_t first_token = std::int64_t{blockIdx.x} * tiling.tokens;
  if (first_token >= problem.tokens || tiling.bundles == 0) return;
  const auto begin = static_cast<int>(first_token);
  const Range tokens{begin, min(begin + tiling.tokens, problem.tokens)};
  const int bundles = tokens.size() * tiling.bundles;

  const int lane = static_cast<int>(threadIdx.x) & (tiling.lanes - 1);
  const int lane_bits = __ffs(tiling.lanes) - 1;
  const bool in_head = lane * HeadSlice::kChannels < part.rotation.size;
  HeadSlice slice(part.rotation, lane);
  if (part.weight && in_head)
    device::prefetch_to_l1(static_cast<const char*>(part.weight.data) +
                           lane * HeadSlice::kChannels * size_of(part.weight.dtype));

  int own = 0;    // token, within the block's
  int head = 0;   // the first
  int heads = 0;  // that this thread has a slice of, if not more than kHeads
  Vector<T> vectors[HeadSlice::kHeads][2];
  const auto load = [&](int first_bundle) {
    const int bundle = first_bundle + (static_cast<int>(threadIdx.x) >> lane_bits);
    own = static_cast<int>(tiling.by_bundles.quotient(bundle));
    head = static_cast<int>(tiling.by_bundles.remainder(bundle)) * HeadSlice::kHeads;
    heads = in_head && bundle < bundles ? part.heads - head : 0;
    const unsigned batch = problem.by_tokens.quotient(begin + own);
    const unsigned token = problem.by_tokens.remainder(begin + own);
#pragma unroll
    for (int h = 0; h < HeadSlice::kHeads; ++h) {
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        vectors[h][v] = {};
        device::load_aligned_if<device::Reuse::none>(
            h < heads, vectors[h][v], part.from.at<T>(batch, token, head + h) + slice.channel(v));
      }
    }
    if (heads > 0) slice.load_angles(batch, token);
  };

  // The first loads are on their way while the slots are found.
  load(0);
  const float scale = part.scale.value();
  __shared__ append::MappedSlots slots;
  if (part.cached) slots.find(problem.mapping, tokens);

#pragma unroll 1
  for (int first_bundle = 0;;) {
    append::Slot place{static_cast<int>(problem.by_tokens.quotient(begin + own)),
                       static_cast<int>(problem.by_tokens.remainder(begin + own))};
    if (part.cached && heads > 0) place = slots[own];
#pragma unroll
    for (int h = 0; h < HeadSlice::kHeads; ++h) {
      HeadSlice::Values x;
#pragma unroll
      for (int i = 0; i < HeadSlice::kChannels; ++i)
        x[i] = vectors[h][i / kVectorWidth][i % kVectorWidth];
      if (part.weight) normalize(x, problem, part, slice, tiling.lanes, in_head);
      slice.turn(x);
      if (h >= heads || place.page < 0) continue;
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        append::store(Vector<T>::from([&](int i) { return x[v * kVectorWidth + i]; }), scale,
                      part.to,
                      part.to.offset(place.page, place.offset, head + h) + slice.channel(v));
      }
    }
    first_bundle += kThreads >> lane_bits;
    if (first_bundle >= bundles) return;
    load(first_bundle);
  }
}

Tiling::OfPart tiling_for(const Problem& problem, const Part& part) {
  if (part.heads == 0 || part.rotation.size == 0) return {};
  const auto lanes = std::bit_ceil<unsigned>(part.rotation.size / HeadSlice::kChannels);
  const int bundles = ceil_div(part.heads, HeadSlice::kHeads);
  // A thread moves four vectors in a step, so this is twice the least. The queries fill the card.
  const std::int64_t threads = std::max<std::int64_t>(
      kThreads, part.cached ? append::MappedSlots::least_vectors(problem.mapping) / 2 : 0);
  const std::int64_t tokens = threads / (std::int64_t{bundles} * lanes);
  return {.tokens = static_cast<int>(std::clamp<std::int64_t>(tokens, 1, append::kMostTokens)),
          .lanes = static_cast<int>(lanes),
          .bundles = bundles,
          .by_bundles = Divisor(bundles)};
}

}  // namespace

void run_on_gpu(const Problem& problem, const Context& context) {
  Tiling tiling;
  int blocks = 0;
  for (int i = 0; i < Problem::kParts; ++i) {
    tiling.parts[i] = tiling_for(problem, problem.parts[i]);
    if (tiling.parts[i].bundles > 0)
      blocks = std::max(blocks, ceil_div(problem.tokens, tiling.parts[i].tokens));
  }
  if (blocks == 0) return;
  const auto launch = [&]<typename T>(std::type_identity<T>) {
    device::launch_dependent(qk_rotary_kernel<T>,
                             {.blocks = dim3(blocks, Problem::kParts), .threads = kThreads},
                             context, problem, tiling);
  };
  const DType dtype = problem.parts[Problem::kQueries].from.dtype;
  if (dtype == DType::float32) return launch(std::type_identity<float>{});
  device::dispatch_16_bit(dtype, launch);
}

}  // namespace merganser::attention::qk_rotary
