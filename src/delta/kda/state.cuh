#pragma once

#include <math_constants.h>

#include "delta/kda/chunk.cuh"
#include "delta/kda/scheduler.cuh"

// A warp keeps 16 rows of the transposed state, S^T[value][key], in accumulator tiles for a whole
// segment. Transposed, each product's result is already the left operand of the next.
namespace merganser::delta::kda {

// One head's state in global memory.
struct StateMatrix {
  View<2> view;  // [value, key]
  int values;
  int keys;

  // A summary in the workspace, or slot `callers_slot` of `callers`. Other places have no memory.
  __device__ static StateMatrix at(int place, const View<4>& callers, std::int64_t callers_slot,
                                   const KdaProblem& problem, const Schedule& schedule,
                                   const WorkTile& work) {
    StateMatrix matrix{.values = kSummarySize, .keys = kSummarySize};
    if (place >= 0) {
      matrix.view.data =
          schedule.summaries + (place * problem.heads + work.head) * kSummarySize * kSummarySize;
      matrix.view.stride[0] = kSummarySize;
      matrix.view.stride[1] = 1;
    } else if (place == kCallersState && callers && callers_slot != kNoSlot) {
      matrix = {.values = problem.value_size, .keys = problem.key_size};
      matrix.view.data = static_cast<char*>(callers.data) +
                         callers.offset(callers_slot, work.head) * size_of(callers.dtype);
      matrix.view.stride[0] = callers.stride[2];
      matrix.view.stride[1] = callers.stride[3];
      matrix.view.dtype = callers.dtype;
    }
    return matrix;
  }

  // Whether `axis` can be moved as float2, with no edge to mind.
  [[nodiscard]] __device__ bool pairs_along(int axis, int key_count) const {
    return view.dtype == DType::float32 && keys >= key_count && values % kFragmentSize == 0 &&
           view.stride[axis] == 1 && view.stride[1 - axis] % 2 == 0 &&
           reinterpret_cast<std::uintptr_t>(view.data) % sizeof(float2) == 0;
  }
};

namespace detail {

// Calls pair(memory, x, y) for each two neighbours or, failing that, single(value, key, x).
template <int kTiles, typename PairVisit, typename SingleVisit>
__device__ void visit_state(AccFragment (&state)[kTiles], const StateMatrix& matrix,
                            int first_value, PairVisit pair, SingleVisit single) {
  if (!matrix.view || first_value >= matrix.values) return;
  const int value = first_value + value_in_warp(0);
  float* const corner = matrix.view.at<float>(value, fragment_column(0));
  const auto key_offset = [](int tile, int slot) {
    return tile * kFragmentSize + slot_offset(slot);
  };
  if (matrix.pairs_along(0, kTiles * kFragmentSize)) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      AccFragment& tile = state[i / 4];
      pair(corner + matrix.view.stride[1] * key_offset(i / 4, i % 4), tile(0, i % 4),
           tile(1, i % 4));
    }
  } else if (matrix.pairs_along(1, kTiles * kFragmentSize)) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      AccFragment& tile = state[i / 4];
      const int half = i % 2;
      const int slot = i & 2;
      pair(corner + matrix.view.stride[0] * half + key_offset(i / 4, slot), tile(half, slot),
           tile(half, slot + 1));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int half = i / 4 % 2;
      const int key = i / 8 * kFragmentSize + fragment_column(i % 4);
      if (value + half < matrix.values && key < matrix.keys) {
        single(value + half, key, state[i / 8](half, i % 4));
      }
    }
  }
}

}  // namespace detail

template <int kTiles>
__device__ void load_state(AccFragment (&state)[kTiles], const KdaProblem& problem,
                           const Schedule& schedule, const WorkTile& work, int first_value) {
  const int source = work.segment.source;
  const int diagonal =
      source == kIdentityState ? first_value + value_in_warp(0) - fragment_column(0) : -2;
  const float elsewhere = source == kNanState ? CUDART_NAN_F : 0.0F;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    state[i] = AccFragment::from([&](int half, int slot) {
      return diagonal == i * kFragmentSize + slot_offset(slot) - half ? 1.0F : elsewhere;
    });
  }
  const auto matrix =
      StateMatrix::at(source, problem.initial_state, problem.initial_slot(work.segment.sequence),
                      problem, schedule, work);
  detail::visit_state(
      state, matrix, first_value,
      [](const float* memory, float& x, float& y) {
        const float2 pair = *reinterpret_cast<const float2*>(memory);
        x = pair.x;
        y = pair.y;
      },
      [&](int value, int key, float& x) { x = load_float(matrix.view, value, key); });
  __syncwarp();
}

template <int kTiles>
__device__ void store_state(AccFragment (&state)[kTiles], const StateMatrix& matrix,
                            int first_value) {
  detail::visit_state(
      state, matrix, first_value,
      [](float* memory, float x, float y) { *reinterpret_cast<float2*>(memory) = {x, y}; },
      [&](int value, int key, float x) { store_float(x, matrix.view, value, key); });
  __syncwarp();
}

// At the end of a segment.
template <int kTiles>
__device__ void store_state(AccFragment (&state)[kTiles], const KdaProblem& problem,
                            const Schedule& schedule, const WorkTile& work, int first_value) {
  store_state(state,
              StateMatrix::at(work.segment.target, problem.final_state,
                              problem.final_slot(work.segment.sequence), problem, schedule, work),
              first_value);
}

// After the chunk at `rest`, if one is due.
template <int kTiles>
__device__ void store_checkpoint(AccFragment (&state)[kTiles], const KdaProblem& problem,
                                 const WorkTile& work, TokenRange rest, int first_value) {
  if (rest.length < kChunk) return;
  const std::int64_t slot =
      problem.checkpoint_slot(work.segment.sequence, rest.begin + kChunk - work.sequence_begin);
  store_state(state, StateMatrix::at(kCallersState, problem.final_state, slot, problem, {}, work),
              first_value);
}

template <int kTiles, typename Chunk>
__device__ void decay_state(AccFragment (&state)[kTiles], const Chunk& chunk) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
    state[i] = state[i] * Columns::load(&chunk.gamma[i * kFragmentSize]);
}

// What X multiplies, for one tile of tokens. `recalled` is (K+ S)^T.
template <typename Chunk>
__device__ OperandFragment<bf16> residual(const Chunk& chunk, int tile, const AccFragment& values,
                                          const AccFragment& recalled) {
  return pack<bf16>(values * Columns::load(&chunk.value_scale[tile * kFragmentSize]) -
                    recalled * Columns::load(&chunk.key_scale[tile * kFragmentSize]));
}

}  // namespace merganser::delta::kda
