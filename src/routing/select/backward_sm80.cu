#include <algorithm>
#include <cmath>

#include "device/convert.cuh"
#include "device/launch.cuh"
#include "routing/select/problem.h"
#include "routing/select/scores.cuh"

// A warp writes a stretch of a row as if nothing had been chosen, and then the chosen columns.
namespace merganser::selection {
namespace {

constexpr int kWarps = 4;
constexpr int kMinStretch = 4096;

__device__ unsigned row_of_warp() { return blockIdx.x * kWarps + device::warp_index(); }

template <typename Visit>
__device__ void for_lanes(int first, int end, Visit visit) {
#pragma unroll 2
  for (int i = first + lane_index(); i < end; i += kWarpSize) visit(i);
}

// Calls visit(place, column) for the indices of a row that lie from `first` up to `end`.
template <typename Visit>
__device__ void for_chosen(const Places& indices, unsigned row, int k, int first, int end,
                           Visit visit) {
  for_lanes(0, k, [&](int place) {
    const int column = *indices.at<int>(row, place);
    if (column >= first && column < end) visit(place, column);
  });
}

__device__ void write_zeros(const View<1>& row, int first, int end, bool aligned) {
  if (!aligned) return for_lanes(first, end, [&](int i) { device::store_float(0, row, i); });
  for_lanes(first / kRunLength, end / kRunLength, [&](int run) {
    if (row.dtype == DType::float32) {
      static_cast<uint4*>(row.data)[run] = {};
    } else {
      static_cast<uint2*>(row.data)[run] = {};
    }
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    top_k_backward_kernel(const __grid_constant__ TopKBackwardProblem p, int stretch) {
  const unsigned row = row_of_warp();
  if (row >= p.grad_x.shape.rows) return;
  const View<1> grad = p.grad_x.row(row);
  const int first = blockIdx.y * stretch;
  const int end = min(first + stretch, p.grad_x.shape.columns);
  write_zeros(grad, first, end, p.grad_x.aligned);

  const auto upstream = [&](int place) {
    return device::load_float(p.grad_values.row(row), place);
  };
  const auto value = [&](int place) { return device::load_float(p.values.row(row), place); };
  float dot = 0;
  if (p.values) {
    for_lanes(0, p.k, [&](int place) { dot += upstream(place) * value(place); });
    dot = lanes_sum(dot);
  }
  __syncwarp();
  for_chosen(p.indices, row, p.k, first, end, [&](int place, int column) {
    device::store_float((upstream(place) - dot) * (p.values ? value(place) : 1), grad, column);
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_backward_kernel(const __grid_constant__ RouteBackwardProblem p) {
  const unsigned token = row_of_warp();
  if (token >= p.logits.shape.rows) return;
  const int experts = p.logits.shape.columns;
  const View<1> logits = p.logits.row(token);
  const View<1> grad = p.grad_logits.row(token);
  const auto logit = [&](int id) { return device::load_float(logits, id); };
  const auto upstream = [&](int place) { return *p.grad_weights.at<float>(token, place); };

  Scorer scorer{.softmax = p.weighting.scoring == Scoring::softmax};
  if (scorer.softmax) {
    float largest = -INFINITY;
    for_lanes(0, experts, [&](int id) { largest = device::max_keeping_nan(largest, logit(id)); });
    scorer.largest = lanes_max(largest);
    float sum = 0;
    for_lanes(0, experts, [&](int id) { sum += scorer(logit(id)); });
    scorer.inverse_sum = device::fast_reciprocal(lanes_sum(sum));
  }
  float sum = 0;
  float dot = 0;
  for_chosen(p.expert_ids, token, p.k, 0, experts, [&](int place, int id) {
    const float score = scorer(logit(id));
    sum += score;
    dot += score * upstream(place);
  });
  const auto back = p.weighting.pullback(lanes_sum(sum), lanes_sum(dot));

  if (scorer.softmax) {
    for_lanes(0, experts, [&](int id) {
      device::store_float(-scorer(logit(id)) * back.through_softmax, grad, id);
    });
  } else {
    write_zeros(grad, 0, experts, p.grad_logits.aligned);
  }
  __syncwarp();
  for_chosen(p.expert_ids, token, p.k, 0, experts, [&](int place, int id) {
    const float of_score = back.factor * (upstream(place) - back.mean);
    device::store_float(scorer.softmax
                            ? scorer(logit(id)) * (of_score - back.through_softmax)
                            : device::sigmoid_slope_base2(logit(id) * device::kLog2E) * of_score,
                        grad, id);
  });
}

}  // namespace

void launch_top_k_backward(const TopKBackwardProblem& p, const Context& context) {
  const rowwise::RowShape shape = p.grad_x.shape;
  if (shape.empty()) return;
  // The warp of each stretch reads all k indices, and a grid is less than 2^16 high.
  const int least = std::max({kMinStretch, p.k / 2, shape.columns >> 15});
  const int stretch = ceil_div(least, kMinStretch) * kMinStretch;
  const dim3 blocks(ceil_div<unsigned>(shape.rows, kWarps), ceil_div(shape.columns, stretch));
  device::launch(top_k_backward_kernel, {.blocks = blocks, .threads = kWarps * kWarpSize}, context,
                 p, stretch);
}

void launch_route_backward(const RouteBackwardProblem& p, const Context& context) {
  if (p.logits.shape.empty()) return;
  const auto blocks = ceil_div<unsigned>(p.logits.shape.rows, kWarps);
  device::launch(route_backward_kernel, {.blocks = blocks, .threads = kWarps * kWarpSize}, context,
                 p);
}

}  // namespace merganser::selection
