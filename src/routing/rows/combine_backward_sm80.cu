#include <algorithm>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "routing/rows/piece.cuh"

// A warp takes a slot: it multiplies the token's gradient with the slot's row, and writes that
// row's gradient. A token's slots are neighbours, so all but one find its gradient in a cache.
namespace merganser::routing {
namespace {

using namespace device;

constexpr int kWarps = 8;
constexpr int kPieces = 4;

template <typename Piece>
__device__ void differentiate_slot(const CombineBackwardProblem& p, int slot, int token) {
  const int row = named_row(p.rows, p.row_of_slot, slot);
  const float weight = p.weights ? load_float(p.weights, slot) : 1;
  const int row_to_read = p.grad_weights ? row : -1;
  const int row_to_write = p.grad_y ? row : -1;
  float dot = empty_sum(row);
#pragma unroll 1
  for (int first = 0; row >= 0 && first < p.columns; first += kPieces * Piece::kSpan) {
    Piece y[kPieces];
    Piece grad[kPieces];
#pragma unroll
    for (int c = 0; c < kPieces; ++c) {
      y[c].load(p.y, row_to_read, first + c * Piece::kSpan, p.columns);
      grad[c].template load<Reuse::often>(p.grad_out, token, first + c * Piece::kSpan, p.columns);
    }
#pragma unroll
    for (int c = 0; c < kPieces; ++c) {
#pragma unroll
      for (int i = 0; i < Piece::kWidth; ++i) dot += y[c][i] * grad[c][i];
      Piece::store([&](int i) { return weight * grad[c][i]; }, p.grad_y, row_to_write,
                   first + c * Piece::kSpan, p.columns);
    }
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    dot += __shfl_xor_sync(kAllLanes, dot, distance);
  if (p.grad_weights && lane_index() == 0) store_float(dot, p.grad_weights, slot);
}

// Warp i also clears row i of grad_y, if no slot names it.
template <typename Piece>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    combine_backward_kernel(const __grid_constant__ CombineBackwardProblem p, const Divisor by_k) {
  const int i = static_cast<int>(blockIdx.x) * kWarps + warp_index();
  const bool clears = p.grad_y && i < p.rows && load_index(p.token_of_row, i) < 0;
  if (i < p.tokens * p.k) differentiate_slot<Piece>(p, i, static_cast<int>(by_k.quotient(i)));
#pragma unroll 1
  for (int first = 0; clears && first < p.columns; first += Piece::kSpan)
    Piece::store([](int) { return 0.0F; }, p.grad_y, i, first, p.columns);
}

// Where the maps disagree, a row of grad_y had no writer or several. Thread i checks row i against
// its token's slots and slot i against its row's token, and makes such a row NaN.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    mark_bad_maps_kernel(const __grid_constant__ CombineBackwardProblem p, const Divisor by_k) {
  const int i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const int token = i < p.rows ? named_row(p.tokens, p.token_of_row, i) : -1;
  const int row = i < p.tokens * p.k ? index_below(p.rows, p.row_of_slot, i) : -1;
  const bool stray = row >= 0 && load_index(p.token_of_row, row) != by_k.quotient(i);
  int writers = 0;
  if (token >= 0) {
#pragma unroll 8
    for (int j = 0; j < p.k; ++j) writers += int{load_index(p.row_of_slot, token * p.k + j) == i};
  }
  const auto mark = [&](int bad) {
#pragma unroll 1
    for (int column = 0; column < p.columns; ++column) store_float(NAN, p.grad_y, bad, column);
  };
  if (stray) mark(row);
  if (token != -1 && writers != 1) mark(i);
}

void launch_slots(const CombineBackwardProblem& p, const Context& context) {
  const int warps = std::max(p.tokens * p.k, p.grad_y ? p.rows : 0);
  if (warps == 0 || !(p.grad_y || p.grad_weights)) return;
  dispatch_piece(p.grad_out.dtype, p.columns, {p.grad_out, p.y, p.grad_y},
                 [&]<typename Piece>(std::type_identity<Piece>) {
                   launch(combine_backward_kernel<Piece>,
                          {.blocks = dim3(ceil_div(warps, kWarps)), .threads = kWarps * kWarpSize},
                          context, p, Divisor(p.k));
                 });
  if (!p.grad_y) return;
  constexpr int kThreads = kWarps * kWarpSize;
  launch(mark_bad_maps_kernel, {.blocks = dim3(ceil_div(warps, kThreads)), .threads = kThreads},
         context, p, Divisor(p.k));
}

}  // namespace

void run_on_gpu(const CombineBackwardProblem& p, const Context& context) {
  CombineBackwardProblem by_slot = p;
  if (p.scatters) by_slot.grad_y = {};
  launch_slots(by_slot, context);
  if (p.scatters) run_on_gpu(p.scatter(), context);
}

}  // namespace merganser::routing
