#include <algorithm>

#include "device/launch.cuh"
#include "experts/directory.cuh"
#include "experts/spare_rows.cuh"

// A launch of its own keeps the check of row indices out of the products' loaders. A warp takes a
// run of one group's rows.
namespace merganser::experts {
namespace {

using namespace device;

constexpr int kWarps = 4;
constexpr int kRowsPerLane = 8;
constexpr int kRun = kRowsPerLane * kWarpSize;

struct BadRows {
  Groups groups;
  View<1> indices;
  int source_rows;
  bool cuts_depth;
  int m;
  OutputRows outputs;
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    mark_bad_rows_kernel(const __grid_constant__ BadRows p) {
  const auto runs = [](int rows) { return ceil_div(rows, kRun); };
  const Directory directory(p.groups, runs);
  const unsigned unit = blockIdx.x * kWarps + warp_index();
  if (unit >= directory.units()) return;
  const Entry entry = directory.find(static_cast<int>(unit));
  const int first = entry.first_row + entry.unit * kRun;
  const int count = min(entry.rows - entry.unit * kRun, kRun);

  unsigned bad = 0;  // a bit for each of the lane's rows
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int row = i * kWarpSize + lane_index();
    if (row < count && load_index(p.indices, first + row) >= p.source_rows) bad |= 1U << i;
  }
  if (!__any_sync(kAllLanes, bad != 0)) return;

  // With Cut::depth, a row adds to all of its group's matrix.
#pragma unroll 1
  for (int row = 0; row < (p.cuts_depth ? p.m : count); ++row) {
    if (p.cuts_depth) {
      p.outputs.fill(entry.group, row, routing::kNanBits);
    } else if (__shfl_sync(kAllLanes, bad, row % kWarpSize) >> row / kWarpSize & 1) {
      p.outputs.fill(0, first + row, routing::kNanBits);
    }
  }
}

}  // namespace

template <>
void mark_bad_rows<Tier::sm80>(const GroupedProduct& grouped, const View<1>& indices,
                               const matmul::Fusion& fusion, const Context& context) {
  const Groups& groups = grouped.groups;
  if (grouped.product.empty() || groups.count == 0 || groups.rows == 0) return;
  const std::int64_t most_runs =
      std::int64_t{groups.rows} / kRun + std::min(groups.count, groups.rows);
  launch(mark_bad_rows_kernel,
         {.blocks = dim3(ceil_div<std::int64_t>(most_runs, kWarps)), .threads = kWarps * kWarpSize},
         context,
         {.groups = groups,
          .indices = indices,
          .source_rows = grouped.source_rows,
          .cuts_depth = grouped.cut == GroupedProduct::Cut::depth,
          .m = grouped.product.m,
          .outputs = {grouped, fusion}});
}

}  // namespace merganser::experts
