#include <algorithm>

#include "core/divisor.h"
#include "device/launch.cuh"
#include "device/reduce.cuh"
#include "moe/routing/lane_slice.cuh"
#include "moe/routing/sort_config.h"

// A combine and a scatter are both segmented sums: an output row sums a segment of weighted rows.
// One warp sums some columns of one segment from start to end, so the order is fixed and nothing is
// atomic.
namespace merganser::routing {
namespace {

using namespace device;

constexpr int kSumWarps = 4;
constexpr int kLoadsInFlight = 8;
constexpr int kShortSegmentSlices = 4;

struct Term {
  int row = -1;
  float weight = 0;
};

struct SegmentedSum {
  int outputs, k, source_rows, columns;
  View<2> source, out;
  View<1> weights;
  // In a combine, segment t holds token t's slots, and a slot's term is the row that it names.
  View<1> row_of_slot{};
  // In a scatter, a segment holds the slots that name one row, and a slot's term is its token's
  // row.
  Segments segments{};
  Divisor by_k = Divisor(k);

  __device__ int start(int segment) const {
    return segments.starts != nullptr ? segments.starts[segment] : segment * k;
  }

  __device__ Term term(int position) const {
    const bool sorted = segments.starts != nullptr;
    const int slot = sorted ? segments.slots[position] : position;
    const std::uint32_t bits = weights ? load_bits(weights, slot) : 0;
    const int row =
        sorted ? static_cast<int>(by_k.quotient(slot)) : named_row(source_rows, row_of_slot, slot);
    const float weight = weights ? bits_to_float(bits, weights.dtype) : 1;
    return {.row = row, .weight = row >= 0 ? weight : empty_sum(row)};
  }
};

// A warp's loads in flight are kSlices slices from each of a few rows.
template <typename Slice, int kSlices>
__global__ void __launch_bounds__(kSumWarps* kWarpSize, 4)
    sum_rows_kernel(const __grid_constant__ SegmentedSum p, const Divisor by_tiles) {
  constexpr int kRows = kLoadsInFlight / kSlices;
  const unsigned tile = blockIdx.x * kSumWarps + warp_index();
  const int segment = static_cast<int>(by_tiles.quotient(tile));
  const int first = static_cast<int>(by_tiles.remainder(tile)) * kSlices * Slice::kSpan;
  if (segment >= p.outputs) return;

  float acc[kSlices][Slice::kWidth]{};
  const int end = p.start(segment + 1);
#pragma unroll 1
  for (int position = p.start(segment); position < end; position += kWarpSize) {
    const int count = min(end - position, kWarpSize);
    const Term term = lane_index() < count ? p.term(position + lane_index()) : Term{};
#pragma unroll 1
    for (int done = 0; done < count; done += kRows) {
      Slice slices[kRows][kSlices];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int row = __shfl_sync(kAllLanes, term.row, done + r);
#pragma unroll
        for (int c = 0; c < kSlices; ++c)
          slices[r][c].load(p.source, row, first + c * Slice::kSpan, p.columns);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float weight = __shfl_sync(kAllLanes, term.weight, done + r);
#pragma unroll
        for (int c = 0; c < kSlices; ++c) {
#pragma unroll
          for (int i = 0; i < Slice::kWidth; ++i) acc[c][i] += weight * slices[r][c][i];
        }
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kSlices; ++c) {
    Slice::store([&](int i) { return acc[c][i]; }, p.out, segment, first + c * Slice::kSpan,
                 p.columns);
  }
}

void launch_segmented_sum(const SegmentedSum& p, int slots, const Context& context) {
  dispatch_slice(
      p.out.dtype, p.columns, {p.source, p.out}, [&]<typename Slice>(std::type_identity<Slice>) {
        // Short segments keep enough bytes in flight only if a warp takes more columns.
        const bool wide = slots / p.outputs < kLoadsInFlight / 2 && p.columns > Slice::kSpan;
        const int tiles = ceil_div(p.columns, Slice::kSpan * (wide ? kShortSegmentSlices : 1));
        launch(wide ? sum_rows_kernel<Slice, kShortSegmentSlices> : sum_rows_kernel<Slice, 1>,
               {.blocks = dim3(ceil_div(p.outputs * tiles, kSumWarps)),
                .threads = kSumWarps * kWarpSize},
               context, p, Divisor(tiles));
      });
}

// Backward: a warp takes a slot. It computes the dot product of the token's gradient with the
// slot's row, and writes that row's gradient. A token's slots are neighbours, so all but one find
// its gradient in a cache.
constexpr int kBackwardWarps = 8;
constexpr int kBackwardSlices = 4;

template <typename Slice>
__device__ void slot_backward(const CombineBackwardProblem& p, int slot, int token) {
  const int row = named_row(p.rows, p.row_of_slot, slot);
  const float weight = p.weights ? load_float(p.weights, slot) : 1;
  const int row_to_read = p.grad_weights ? row : -1;
  const int row_to_write = p.grad_y ? row : -1;
  float dot = empty_sum(row);
#pragma unroll 1
  for (int first = 0; row >= 0 && first < p.columns; first += kBackwardSlices * Slice::kSpan) {
    Slice y[kBackwardSlices];
    Slice grad[kBackwardSlices];
#pragma unroll
    for (int c = 0; c < kBackwardSlices; ++c) {
      y[c].load(p.y, row_to_read, first + c * Slice::kSpan, p.columns);
      grad[c].template load<Reuse::often>(p.grad_out, token, first + c * Slice::kSpan, p.columns);
    }
#pragma unroll
    for (int c = 0; c < kBackwardSlices; ++c) {
#pragma unroll
      for (int i = 0; i < Slice::kWidth; ++i) dot += y[c][i] * grad[c][i];
      Slice::store([&](int i) { return weight * grad[c][i]; }, p.grad_y, row_to_write,
                   first + c * Slice::kSpan, p.columns);
    }
  }
  dot = warp_sum(dot);
  if (p.grad_weights && lane_index() == 0) store_float(dot, p.grad_weights, slot);
}

// Warp i also clears row i of grad_y, if no slot names it.
template <typename Slice>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize, 2)
    combine_backward_kernel(const __grid_constant__ CombineBackwardProblem p, const Divisor by_k) {
  const int i = static_cast<int>(blockIdx.x) * kBackwardWarps + warp_index();
  const bool clears = p.grad_y && i < p.rows && load_index(p.token_of_row, i) < 0;
  if (i < p.tokens * p.k) slot_backward<Slice>(p, i, static_cast<int>(by_k.quotient(i)));
#pragma unroll 1
  for (int first = 0; clears && first < p.columns; first += Slice::kSpan)
    Slice::store([](int) { return 0.0F; }, p.grad_y, i, first, p.columns);
}

// Where the maps disagree, a row of grad_y had no writer or several. Thread i checks row i against
// its token's slots and slot i against its row's token, and makes such a row NaN.
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize)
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
  dispatch_slice(p.grad_out.dtype, p.columns, {p.grad_out, p.y, p.grad_y},
                 [&]<typename Slice>(std::type_identity<Slice>) {
                   launch(combine_backward_kernel<Slice>,
                          {.blocks = dim3(ceil_div(warps, kBackwardWarps)),
                           .threads = kBackwardWarps * kWarpSize},
                          context, p, Divisor(p.k));
                 });
  if (!p.grad_y) return;
  constexpr int kThreads = kBackwardWarps * kWarpSize;
  launch(mark_bad_maps_kernel, {.blocks = dim3(ceil_div(warps, kThreads)), .threads = kThreads},
         context, p, Divisor(p.k));
}

}  // namespace

void run_on_gpu(const CombineProblem& p, const Context& context) {
  if (p.tokens == 0 || p.columns == 0) return;
  const SegmentedSum sum{.outputs = p.tokens,
                         .k = p.k,
                         .source_rows = p.rows,
                         .columns = p.columns,
                         .source = p.y,
                         .out = p.out,
                         .weights = p.weights,
                         .row_of_slot = p.row_of_slot};
  launch_segmented_sum(sum, p.tokens * p.k, context);
}

void run_on_gpu(const ScatterProblem& p, const Context& context) {
  if (p.rows == 0 || p.columns == 0) return;
  const SegmentedSum sum{.outputs = p.rows,
                         .k = p.k,
                         .source_rows = p.tokens,
                         .columns = p.columns,
                         .source = p.x,
                         .out = p.out,
                         .weights = p.weights,
                         .segments = sort_into_segments(p, context)};
  launch_segmented_sum(sum, p.tokens * p.k, context);
}

void run_on_gpu(const CombineBackwardProblem& p, const Context& context) {
  CombineBackwardProblem by_slot = p;
  if (p.scatters) by_slot.grad_y = {};
  launch_slots(by_slot, context);
  if (p.scatters) run_on_gpu(p.scatter(), context);
}

}  // namespace merganser::routing
