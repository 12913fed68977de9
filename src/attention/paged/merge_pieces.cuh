#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged/blend.cuh"
#include "attention/paged/partial.cuh"
#include "attention/paged/schedule.cuh"
#include "device/dependent_launch.cuh"

// The pass that combines the pieces of cut tiles. Its blocks find their work from the lengths,
// which they can do before the attention kernel has ended.
namespace merganser::attention::paged {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kPartsAtOnce = 4;  // of one thread

__device__ int vectors_of(const Problem& problem, const Piece& piece) {
  return piece.rows * (problem.value_size / kVectorWidth);
}

// The blocks along the grid's z divide these vectors of a tile.
__device__ void merge_vectors(const Problem& problem, const Plan& plan, const Piece& piece,
                              Range vectors) {
  const int row_vectors = problem.value_size / kVectorWidth;
  const int end = vectors.end;
  const auto slice = static_cast<int>(blockIdx.z);
  const auto slices = static_cast<int>(gridDim.z);
  // So many lanes divide a vector's parts among them.
  const int lanes = min(1 << (32 - __clz(ceil_div(piece.parts, kPartsAtOnce) - 1)), kWarpSize);
  const int own = static_cast<int>(threadIdx.x) % lanes;
  const int step = kMergeThreads / lanes;

  // The first block starts early, so it rehearses a round. That brings these instructions into L2
  // for all, which takes longer than running them.
  std::uint32_t rehearses = blockIdx.x < 2 && blockIdx.y == 0 ? 1 : 0;
#pragma unroll 1
  for (int first = vectors.begin + slice * step; first < end;
       first += rehearses != 0 ? 0 : slices * step, rehearses = 0) {
    device::pin(rehearses);
    if (rehearses == 0) device::wait_for_previous_kernel();
    const int vector = first + static_cast<int>(threadIdx.x) / lanes;
    const bool exists = vector < end && rehearses == 0;
    const int row = vector / row_vectors;
    const int channel = vector % row_vectors * kVectorWidth;
    Blend blend(problem.unit);
    for (int part = own; part < piece.parts; part += lanes * kPartsAtOnce) {
      float maxima[kPartsAtOnce];
      device::Vector<float> values[kPartsAtOnce]{};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const bool real = exists && part + i * lanes < piece.parts;
        const std::int64_t partial = plan.partial(piece, part + i * lanes, row);
        maxima[i] = real ? __ldcg(plan.partial_maxima + partial) : 0;
        device::load_aligned_if<device::Reuse::none>(
            real, values[i], plan.partial_out + partial * problem.value_size + channel);
      }
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const float sum = take_carried_sum(values[i]);
        blend.add({maxima[i], sum}, values[i]);
      }
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) blend.add_from_lane_above(distance);

    const bool writes = exists && own == 0;
    const auto [token, query_head] = piece.place(problem, row);
    const int batch = piece.request.batch;
    if (writes) blend.add_sink(problem, piece.request, query_head);
    if (problem.out.dtype == DType::bfloat16) {
      blend.store<device::bf16>(problem.out, problem.lse, batch, token, query_head, channel,
                                writes);
    } else {
      blend.store<device::fp16>(problem.out, problem.lse, batch, token, query_head, channel,
                                writes);
    }
  }
}

// The workers that shared a tile's keys now share its rows, so each reads about as much as it
// wrote. Only a worker's first tile and its last can be cut, and each of the two has blocks of its
// own.
__device__ void merge_shares(const Problem& problem, const Plan& plan) {
  const bool last = blockIdx.x % 2 == 1;
  // A walk takes more instructions than the rest, so one warp does it for all.
  alignas(Piece) __shared__ char storage[sizeof(Piece)];
  auto& piece = *reinterpret_cast<Piece*>(storage);
  bool is_cut = false;
  if (device::warp_index() == 0) {
    Walk walk = start_walk(problem, plan, static_cast<int>(blockIdx.x / 2),
                           last ? From::last_unit : From::first_unit, static_cast<int>(blockIdx.y));
    Piece found;
    is_cut = walk.next(problem, plan, found) && !found.whole() && (found.part == 0) == last;
    if (is_cut && threadIdx.x == 0) piece = found;
  }
  if (__syncthreads_or(static_cast<int>(is_cut)) == 0) return;
  const int vectors = vectors_of(problem, piece);
  const int share = ceil_div(vectors, piece.parts);
  merge_vectors(problem, plan, piece, {piece.part * share, min((piece.part + 1) * share, vectors)});
}

// Each key head of each request has blocks of its own.
__device__ void merge_fixed_parts(const Problem& problem, const Plan& plan) {
  const Request request = problem.request(static_cast<int>(blockIdx.x / problem.key_heads));
  Piece all_rows{.request = request,
                 .key_head = static_cast<int>(blockIdx.x % problem.key_heads),
                 .rows = request.queries * problem.group,
                 .parts = plan.load(problem, request).parts};
  if (all_rows.whole()) return;
  all_rows.first_partial = plan.first_fixed_partial(all_rows);
  merge_vectors(problem, plan, all_rows, {0, vectors_of(problem, all_rows)});
}

__global__ void __launch_bounds__(kMergeThreads)
    merge_pieces_kernel(const __grid_constant__ Problem problem,
                        const __grid_constant__ Plan plan) {
  if (plan.fixed_parts == 0) {
    merge_shares(problem, plan);
  } else {
    merge_fixed_parts(problem, plan);
  }
  if (blockIdx.x == 0) device::wait_for_previous_kernel();
}

device::LaunchShape merge_shape(const Problem& problem, const Plan& plan) {
  constexpr int kRounds = 2;
  constexpr int kMostSlices = 8;  // for each pays for a walk
  const int vectors =
      std::min(plan.tiling.rows, plan.head_stride) * problem.value_size / kVectorWidth;
  const dim3 for_shares(2 * plan.tiling.workers, plan.tiling.members,
                        std::min(ceil_div(vectors, 2 * kRounds * kMergeThreads), kMostSlices));
  const dim3 for_fixed_parts(std::max(problem.requests, 1) * problem.key_heads, 1,
                             ceil_div(vectors, kMergeThreads));
  return {.blocks = plan.fixed_parts == 0 ? for_shares : for_fixed_parts, .threads = kMergeThreads};
}

}  // namespace
}  // namespace merganser::attention::paged
