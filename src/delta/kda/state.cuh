#pragma once

#include <math_constants.h>

#include "delta/kda/chunk.cuh"

// A warp keeps 16 rows of the transposed state, S^T[value][key], in accumulator tiles for a whole
// run. Transposed, each product's result is already the left operand of the next.
namespace merganser::delta {

// One head's state in global memory.
struct StateMatrix {
  View<2> view;  // [value, key]
  int values;
  int keys;

  // A slot of the workspace, or slot `callers_slot` of `callers`. Other places have no memory.
  __device__ static StateMatrix at(int place, const View<4>& callers, std::int64_t callers_slot,
                                   const KdaProblem& problem, const Schedule& schedule,
                                   const Item& item) {
    StateMatrix matrix{.values = kSlotSize, .keys = kSlotSize};
    if (place >= 0) {
      matrix.view.data =
          schedule.slots + (place * problem.heads + item.head) * kSlotSize * kSlotSize;
      matrix.view.stride[0] = kSlotSize;
      matrix.view.stride[1] = 1;
    } else if (place == kCallersState && callers && callers_slot != kNoSlot) {
      matrix = {.values = problem.value_size, .keys = problem.key_size};
      matrix.view.data = static_cast<char*>(callers.data) +
                         callers.offset(callers_slot, item.head) * size_of(callers.dtype);
      matrix.view.stride[0] = callers.stride[2];
      matrix.view.stride[1] = callers.stride[3];
      matrix.view.dtype = callers.dtype;
    }
    return matrix;
  }

  // Whether `axis` can be moved as float2, with no edge to mind.
  [[nodiscard]] __device__ bool pairs_along(int axis, int key_count) const {
    return view.dtype == DType::float32 && keys >= key_count && values % kTile == 0 &&
           view.stride[axis] == 1 && view.stride[1 - axis] % 2 == 0 &&
           reinterpret_cast<std::uintptr_t>(view.data) % sizeof(float2) == 0;
  }
};

namespace detail {

// Calls pair(memory, x, y) for each two neighbours or, failing that, single(value, key, x).
template <int kTiles, typename PairVisit, typename SingleVisit>
__device__ void visit_state(Tile (&state)[kTiles], const StateMatrix& matrix, int first_value,
                            PairVisit pair, SingleVisit single) {
  if (!matrix.view || first_value >= matrix.values) return;
  const int value = first_value + value_in_warp(0);
  float* const corner = matrix.view.at<float>(value, tile_column(0));
  const auto key_offset = [](int tile, int slot) { return tile * kTile + slot_offset(slot); };
  if (matrix.pairs_along(0, kTiles * kTile)) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      Tile& tile = state[i / 4];
      pair(corner + matrix.view.stride[1] * key_offset(i / 4, i % 4), tile(0, i % 4),
           tile(1, i % 4));
    }
  } else if (matrix.pairs_along(1, kTiles * kTile)) {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      Tile& tile = state[i / 4];
      const int half = i % 2;
      const int slot = i & 2;
      pair(corner + matrix.view.stride[0] * half + key_offset(i / 4, slot), tile(half, slot),
           tile(half, slot + 1));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int half = i / 4 % 2;
      const int key = i / 8 * kTile + tile_column(i % 4);
      if (value + half < matrix.values && key < matrix.keys) {
        single(value + half, key, state[i / 8](half, i % 4));
      }
    }
  }
}

}  // namespace detail

template <int kTiles>
__device__ void load_state(Tile (&state)[kTiles], const KdaProblem& problem,
                           const Schedule& schedule, const Item& item, int first_value) {
  const int source = item.run.source;
  const int diagonal =
      source == kIdentityState ? first_value + value_in_warp(0) - tile_column(0) : -2;
  const float elsewhere = source == kNanState ? CUDART_NAN_F : 0.0F;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    state[i] = Tile::from([&](int half, int slot) {
      return diagonal == i * kTile + slot_offset(slot) - half ? 1.0F : elsewhere;
    });
  }
  const auto matrix =
      StateMatrix::at(source, problem.initial_state, problem.initial_slot(item.run.sequence),
                      problem, schedule, item);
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
__device__ void store_state(Tile (&state)[kTiles], const StateMatrix& matrix, int first_value) {
  detail::visit_state(
      state, matrix, first_value,
      [](float* memory, float x, float y) { *reinterpret_cast<float2*>(memory) = {x, y}; },
      [&](int value, int key, float x) { store_float(x, matrix.view, value, key); });
  __syncwarp();
}

// At the end of a run.
template <int kTiles>
__device__ void store_state(Tile (&state)[kTiles], const KdaProblem& problem,
                            const Schedule& schedule, const Item& item, int first_value) {
  store_state(state,
              StateMatrix::at(item.run.target, problem.final_state,
                              problem.final_slot(item.run.sequence), problem, schedule, item),
              first_value);
}

// After the chunk at `rest`, if one is due.
template <int kTiles>
__device__ void store_checkpoint(Tile (&state)[kTiles], const KdaProblem& problem, const Item& item,
                                 TokenRange rest, int first_value) {
  if (rest.length < kChunk) return;
  const std::int64_t slot =
      problem.checkpoint_slot(item.run.sequence, rest.begin + kChunk - item.sequence_begin);
  store_state(state, StateMatrix::at(kCallersState, problem.final_state, slot, problem, {}, item),
              first_value);
}

template <int kTiles, typename Chunk>
__device__ void decay_state(Tile (&state)[kTiles], const Chunk& chunk) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i) state[i] = state[i] * Columns::load(&chunk.gamma[i * kTile]);
}

// What X multiplies, for one tile of tokens. `recalled` is (K+ S)^T.
template <typename Chunk>
__device__ PackedTile<bf16> residual(const Chunk& chunk, int tile, const Tile& values,
                                     const Tile& recalled) {
  return pack<bf16>(values * Columns::load(&chunk.value_weight[tile * kTile]) -
                    recalled * Columns::load(&chunk.key_weight[tile * kTile]));
}

}  // namespace merganser::delta
