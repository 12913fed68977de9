#include "device/launch.cuh"
#include "routing/select/short_row.cuh"

namespace merganser::selection {
namespace {

// A warp to a row, and then a lane to a winner.
template <int kRuns, bool kAligned>
__global__ void __launch_bounds__(kShortRowWarps* kWarpSize)
    top_k_short_kernel(const __grid_constant__ TopKProblem p) {
  __shared__ typename ShortRow<kRuns>::Storage storage[kShortRowWarps];
  const int warp = device::warp_index();
  const int row = blockIdx.x * kShortRowWarps + warp;
  if (row >= p.x.shape.rows) return;

  ShortRow<kRuns> x(storage[warp], p.x.shape.columns);
  x.template load<kAligned>(p.x.row(row));
  x.select(p.k);

  const int place = lane_index();
  const int column = x.winner(min(place, p.k - 1));
  float value = x.at(column);
  if (p.softmax) {
    value = exp_of_difference(value, x.at(x.winner(0)));
    value *= device::fast_reciprocal(lanes_sum(place < p.k ? value : 0));
  }
  if (place >= p.k) return;
  *p.indices.at<int>(row, place) = column;
  device::store_float(value, p.values.row(row), place);
}

}  // namespace

void launch_short_rows(const TopKProblem& p, const Context& context) {
  const auto blocks = ceil_div<unsigned>(p.x.shape.rows, kShortRowWarps);
  dispatch_short_row(p.x.shape.columns, p.x.aligned, [&]<int kRuns, bool kAligned>() {
    device::launch(top_k_short_kernel<kRuns, kAligned>,
                   {.blocks = blocks, .threads = kShortRowWarps * kWarpSize}, context, p);
  });
}

}  // namespace merganser::selection
