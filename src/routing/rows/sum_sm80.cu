#include "core/divisor.h"
#include "device/launch.cuh"
#include "routing/rows/piece.cuh"
#include "routing/rows/sort_plan.h"

// A combine and a scatter both give each output row a list of weighted rows to sum. One warp sums
// some columns of one list from start to end, so the order is fixed and nothing is atomic.
namespace merganser::routing {
namespace {

using namespace device;

constexpr int kWarps = 4;
constexpr int kLoadsInFlight = 8;
constexpr int kPiecesOfShortLists = 4;

struct Term {
  int row = -1;
  float weight = 0;
};

struct Sums {
  int lists, k, source_rows, columns;
  View<2> source, out;
  View<1> weights;
  // In a combine, list t holds token t's slots, and a slot's term is the row that it names.
  View<1> row_of_slot{};
  // In a scatter, a list is a group, and a slot's term is its token's row.
  Groups groups{};
  Divisor by_k = Divisor(k);

  __device__ int start(int list) const {
    return groups.starts != nullptr ? groups.starts[list] : list * k;
  }

  __device__ Term term(int position) const {
    const bool grouped = groups.starts != nullptr;
    const int slot = grouped ? groups.slots[position] : position;
    const std::uint32_t bits = weights ? load_bits(weights, slot) : 0;
    const int row =
        grouped ? static_cast<int>(by_k.quotient(slot)) : named_row(source_rows, row_of_slot, slot);
    const float weight = weights ? bits_to_float(bits, weights.dtype) : 1;
    return {.row = row, .weight = row >= 0 ? weight : empty_sum(row)};
  }
};

// A warp's loads in flight are kPieces pieces from each of a few rows.
template <typename Piece, int kPieces>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    sum_rows_kernel(const __grid_constant__ Sums p, const Divisor by_list) {
  constexpr int kRows = kLoadsInFlight / kPieces;
  const unsigned task = blockIdx.x * kWarps + warp_index();
  const int list = static_cast<int>(by_list.quotient(task));
  const int first = static_cast<int>(by_list.remainder(task)) * kPieces * Piece::kSpan;
  if (list >= p.lists) return;

  float sums[kPieces][Piece::kWidth]{};
  const int end = p.start(list + 1);
#pragma unroll 1
  for (int position = p.start(list); position < end; position += kWarpSize) {
    const int count = min(end - position, kWarpSize);
    const Term held = lane_index() < count ? p.term(position + lane_index()) : Term{};
#pragma unroll 1
    for (int done = 0; done < count; done += kRows) {
      Piece pieces[kRows][kPieces];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int row = __shfl_sync(kAllLanes, held.row, done + r);
#pragma unroll
        for (int c = 0; c < kPieces; ++c)
          pieces[r][c].load(p.source, row, first + c * Piece::kSpan, p.columns);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float weight = __shfl_sync(kAllLanes, held.weight, done + r);
#pragma unroll
        for (int c = 0; c < kPieces; ++c) {
#pragma unroll
          for (int i = 0; i < Piece::kWidth; ++i) sums[c][i] += weight * pieces[r][c][i];
        }
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kPieces; ++c) {
    Piece::store([&](int i) { return sums[c][i]; }, p.out, list, first + c * Piece::kSpan,
                 p.columns);
  }
}

void launch_sums(const Sums& p, int slots, const Context& context) {
  dispatch_piece(
      p.out.dtype, p.columns, {p.source, p.out}, [&]<typename Piece>(std::type_identity<Piece>) {
        // Short lists keep enough bytes in flight only if a warp takes more columns.
        const bool wide = slots / p.lists < kLoadsInFlight / 2 && p.columns > Piece::kSpan;
        const int tasks = ceil_div(p.columns, Piece::kSpan * (wide ? kPiecesOfShortLists : 1));
        launch(wide ? sum_rows_kernel<Piece, kPiecesOfShortLists> : sum_rows_kernel<Piece, 1>,
               {.blocks = dim3(ceil_div(p.lists * tasks, kWarps)), .threads = kWarps * kWarpSize},
               context, p, Divisor(tasks));
      });
}

}  // namespace

void run_on_gpu(const CombineProblem& p, const Context& context) {
  if (p.tokens == 0 || p.columns == 0) return;
  const Sums sums{.lists = p.tokens,
                  .k = p.k,
                  .source_rows = p.rows,
                  .columns = p.columns,
                  .source = p.y,
                  .out = p.out,
                  .weights = p.weights,
                  .row_of_slot = p.row_of_slot};
  launch_sums(sums, p.tokens * p.k, context);
}

void run_on_gpu(const ScatterProblem& p, const Context& context) {
  if (p.rows == 0 || p.columns == 0) return;
  const Sums sums{.lists = p.rows,
                  .k = p.k,
                  .source_rows = p.tokens,
                  .columns = p.columns,
                  .source = p.x,
                  .out = p.out,
                  .weights = p.weights,
                  .groups = group_on_gpu(p, context)};
  launch_sums(sums, p.tokens * p.k, context);
}

}  // namespace merganser::routing
