#include <algorithm>

#include "device/launch.cuh"
#include "device/vector.cuh"
#include "gemm/grouped/group_scan.cuh"
#include "gemm/grouped/tail_rows.cuh"

// A block sums a narrow span of columns down a whole group, in a fixed order. Narrow spans keep the
// card busy when one group has most of the rows.
namespace merganser::matmul::grouped {
namespace {

using namespace device;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLanesPerRow = 8;
constexpr int kSpan = kLanesPerRow * kVectorWidth;
constexpr int kRowsPerPass = kThreads / kLanesPerRow;

using Totals = float[kVectorWidth];

// Both add a thread's columns in every kRowsPerPass-th of the rows from `first`.
template <typename T>
__device__ void add_vectors(Totals& totals, const T* first, std::int64_t stride, int rows) {
  constexpr int kInFlight = 8 / Vector<T>::kQuads;
#pragma unroll 1
  for (int row = 0; row < rows; row += kInFlight * kRowsPerPass) {
    Vector<T> vectors[kInFlight]{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, first += kRowsPerPass * stride)
      load_aligned_if<Reuse::none>(row + i * kRowsPerPass < rows, vectors[i], first);
#pragma unroll
    for (const Vector<T>& vector : vectors) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) totals[i] += vector[i];
    }
  }
}

template <typename T>
__device__ void add_elements(Totals& totals, const T* first, const View<2>& in, int rows,
                             int columns) {
#pragma unroll 1
  for (int row = 0; row < rows; row += kRowsPerPass) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      totals[i] += i < columns ? static_cast<float>(first[in.offset(row, i)]) : 0;
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    group_sums_kernel(const __grid_constant__ GroupSums p) {
  __shared__ float parts[kRowsPerPass][kSpan + 1];
  const auto spans = [&](int /*rows*/) { return ceil_div(p.columns, kSpan); };
  const GroupScan scan(p.groups, spans);
  const int own_row = static_cast<int>(threadIdx.x / kLanesPerRow);
  const int own_column = static_cast<int>(threadIdx.x % kLanesPerRow) * kVectorWidth;

  if (scan.has_bad_sizes()) [[unlikely]] {
#pragma unroll 1
    for (unsigned group = blockIdx.x; group < p.groups.count; group += gridDim.x) {
#pragma unroll 1
      for (unsigned column = threadIdx.x; column < p.columns; column += kThreads)
        store_float(NAN, p.out, group, column);
    }
    return;
  }

#pragma unroll 1
  for (unsigned unit = blockIdx.x; unit < scan.units(); unit += gridDim.x) {
    const GroupEntry entry = scan.find(static_cast<int>(unit));
    const int column = entry.unit * kSpan + own_column;
    const int columns = p.columns - column;
    Totals totals{};
    dispatch_float(p.in.dtype, [&]<typename T>(std::type_identity<T>) {
      const T* first = p.in.at<T>(entry.first_row + own_row, column);
      if (columns >= kVectorWidth && p.in.rows_aligned(16)) {
        add_vectors(totals, first, p.in.stride[0], entry.rows - own_row);
      } else if (columns > 0) {
        add_elements(totals, first, p.in, entry.rows - own_row, columns);
      }
    });

    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) parts[own_row][own_column + i] = totals[i];
    __syncthreads();
    const int out_column = entry.unit * kSpan + static_cast<int>(threadIdx.x);
    if (threadIdx.x < kSpan && out_column < p.columns) {
      float total = 0;
#pragma unroll
      for (const auto& part : parts) total += part[threadIdx.x];
      store_float(total, p.out, entry.group, out_column);
    }
  }
}

}  // namespace

template <>
void sum<Tier::sm80>(const GroupSums& sums, const Context& context) {
  const std::int64_t units = std::int64_t{sums.groups.count} * ceil_div(sums.columns, kSpan);
  if (units == 0) return;
  LaunchShape shape{1, kThreads};
  shape.blocks =
      std::min<std::int64_t>(units, resident_clusters(group_sums_kernel, shape, context));
  launch(group_sums_kernel, shape, context, sums);
}

// A launch of its own keeps the check of row indices out of the products' loaders. A warp takes a
// run of one group's rows.
namespace {

constexpr int kMarkingWarps = 4;
constexpr int kRowsPerLane = 8;
constexpr int kRun = kRowsPerLane * kWarpSize;

struct BadRows {
  Groups groups;
  View<1> indices;
  int source_rows;
  bool ragged_k;
  int m;
  OutputRows outputs;
};

__global__ void __launch_bounds__(kMarkingWarps* kWarpSize)
    mark_bad_rows_kernel(const __grid_constant__ BadRows p) {
  const auto runs = [](int rows) { return ceil_div(rows, kRun); };
  const GroupScan scan(p.groups, runs);
  const unsigned unit = blockIdx.x * kMarkingWarps + warp_index();
  if (unit >= scan.units()) return;
  const GroupEntry entry = scan.find(static_cast<int>(unit));
  const int first = entry.first_row + entry.unit * kRun;
  const int count = min(entry.rows - entry.unit * kRun, kRun);

  unsigned bad = 0;  // a bit for each of the lane's rows
#pragma unroll
  for (int i = 0; i < kRowsPerLane; ++i) {
    const int row = i * kWarpSize + lane_index();
    if (row < count && load_index(p.indices, first + row) >= p.source_rows) bad |= 1U << i;
  }
  if (!__any_sync(kAllLanes, bad != 0)) return;

  // With ragged K, a row adds to all of its group's matrix.
#pragma unroll 1
  for (int row = 0; row < (p.ragged_k ? p.m : count); ++row) {
    if (p.ragged_k) {
      p.outputs.fill(entry.group, row, kNanBits);
    } else if (__shfl_sync(kAllLanes, bad, row % kWarpSize) >> row / kWarpSize & 1) {
      p.outputs.fill(0, first + row, kNanBits);
    }
  }
}

}  // namespace

template <>
void mark_bad_rows<Tier::sm80>(const GroupedProduct& grouped, const View<1>& indices,
                               const Fusion& fusion, const Context& context) {
  const Groups& groups = grouped.groups;
  if (grouped.product.empty() || groups.count == 0 || groups.rows == 0) return;
  const std::int64_t most_runs =
      std::int64_t{groups.rows} / kRun + std::min(groups.count, groups.rows);
  launch(mark_bad_rows_kernel,
         {.blocks = dim3(ceil_div<std::int64_t>(most_runs, kMarkingWarps)),
          .threads = kMarkingWarps * kWarpSize},
         context,
         {.groups = groups,
          .indices = indices,
          .source_rows = grouped.source_rows,
          .ragged_k = grouped.ragged_k,
          .m = grouped.product.m,
          .outputs = {grouped, fusion}});
}

}  // namespace merganser::matmul::grouped
