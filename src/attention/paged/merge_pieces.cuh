#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/paged/blend.cuh"
#include "attention/paged/schedule.cuh"
#include "device/dependent_launch.cuh"

// The pass that combines the pieces of cut tiles. It walks the schedule again, which it can do
// before the attention kernel has ended. The workers that shared a tile's keys now share its rows,
// so each reads about as much as it wrote.
namespace merganser::attention::paged {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kPartsAtOnce = 4;  // of one thread

// `slice` of `slices` of this piece's share of one head's vectors.
__device__ void merge_share(const Problem& problem, const Plan& plan, const Piece& piece, int head,
                            int slice, int slices) {
  const int row_vectors = problem.value_size / kVectorWidth;
  const int share = ceil_div(piece.rows * row_vectors, piece.parts);
  const int end = min((piece.part + 1) * share, piece.rows * row_vectors);
  // So many lanes divide a vector's parts among them.
  const int lanes = min(1 << (32 - __clz(ceil_div(piece.parts, kPartsAtOnce) - 1)), kWarpSize);
  const int own = static_cast<int>(threadIdx.x) % lanes;
  const int step = kMergeThreads / lanes;

  device::wait_for_previous_kernel();
  for (int first = piece.part * share + slice * step; first < end; first += slices * step) {
    const int vector = first + static_cast<int>(threadIdx.x) / lanes;
    const int row = vector / row_vectors;
    const int channel = vector % row_vectors * kVectorWidth;
    Blend blend;
    for (int part = own; part < piece.parts; part += lanes * kPartsAtOnce) {
      float lse[kPartsAtOnce];
      device::Vector<float> values[kPartsAtOnce]{};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const bool real = vector < end && part + i * lanes < piece.parts;
        const std::int64_t partial = plan.partial(piece, part + i * lanes, head, row);
        lse[i] = real ? __ldcg(plan.partial_lse + partial) : -INFINITY;
        device::load_aligned_if<device::Reuse::none>(
            real, values[i], plan.partial_out + partial * problem.value_size + channel);
      }
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) blend.add(lse[i], values[i]);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) blend.add_from_lane_above(distance);
    if (own != 0 || vector >= end) continue;

    const auto [token, query_head] = piece.place(problem, head, row);
    const int batch = piece.request.batch;
    if (problem.out.dtype == DType::bfloat16) {
      blend.store<device::bf16>(problem.out, problem.lse, batch, token, query_head, channel);
    } else {
      blend.store<device::fp16>(problem.out, problem.lse, batch, token, query_head, channel);
    }
  }
}

// Shares cut only a worker's first tile and its last, and those get blocks of their own.
__global__ void __launch_bounds__(kMergeThreads)
    merge_pieces_kernel(const __grid_constant__ Problem problem,
                        const __grid_constant__ Plan plan) {
  const bool cut_by_shares = plan.fixed_parts == 0;
  const bool first_parts = blockIdx.x % 2 == 1;
  Walk walk = start_walk(problem, plan, static_cast<int>(blockIdx.x / 2),
                         cut_by_shares && first_parts ? From::last_unit : From::first_unit,
                         static_cast<int>(blockIdx.y));
  for (Piece piece; walk.next(problem, plan, piece);) {
    if (!piece.whole() && (piece.part == 0) == first_parts) {
      merge_share(problem, plan, piece, 0, static_cast<int>(blockIdx.z),
                  static_cast<int>(gridDim.z));
    }
    if (cut_by_shares) break;
  }
  if (blockIdx.x == 0) device::wait_for_previous_kernel();
}

device::LaunchShape merge_shape(const Problem& problem, const Plan& plan) {
  constexpr int kRounds = 2;
  const int vectors =
      std::min(plan.tiling.rows, plan.head_stride) * problem.value_size / kVectorWidth;
  return {.blocks = dim3(2 * plan.tiling.workers, plan.tiling.members,
                         ceil_div(vectors, 2 * kRounds * kMergeThreads)),
          .threads = kMergeThreads};
}

}  // namespace
}  // namespace merganser::attention::paged
