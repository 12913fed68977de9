#include <algorithm>
#include <cmath>

#include "device/activations.cuh"
#include "device/convert.cuh"
#include "device/launch.cuh"
#include "moe/top_k/problem.h"
#include "moe/top_k/sm80/score_function.cuh"

// A warp writes a chunk of a row as if nothing had been chosen, and then the chosen columns.
namespace merganser::topk {
namespace {

constexpr int kWarps = 4;
constexpr int kMinChunk = 4096;

__device__ unsigned warp_row() { return blockIdx.x * kWarps + device::warp_index(); }

template <typename Visit>
__device__ void for_lanes(int first, int end, Visit visit) {
#pragma unroll 2
  for (int i = first + lane_index(); i < end; i += kWarpSize) visit(i);
}

// Calls visit(slot, column) for the indices of a row that lie from `first` up to `end`.
template <typename Visit>
__device__ void for_chosen(const SlotMatrix& indices, unsigned row, int k, int first, int end,
                           Visit visit) {
  for_lanes(0, k, [&](int slot) {
    const int column = *indices.at<int>(row, slot);
    if (column >= first && column < end) visit(slot, column);
  });
}

__device__ void write_zeros(const View<1>& row, int first, int end, bool aligned) {
  if (!aligned) return for_lanes(first, end, [&](int i) { device::store_float(0, row, i); });
  for_lanes(first / kLoadWidth, end / kLoadWidth, [&](int i) {
    if (row.dtype == DType::float32) {
      static_cast<uint4*>(row.data)[i] = {};
    } else {
      static_cast<uint2*>(row.data)[i] = {};
    }
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    top_k_backward_kernel(const __grid_constant__ TopKBackwardProblem p, int chunk) {
  const unsigned row = warp_row();
  if (row >= p.grad_x.shape.rows) return;
  const View<1> grad = p.grad_x.row(row);
  const int first = blockIdx.y * chunk;
  const int end = min(first + chunk, p.grad_x.shape.columns);
  write_zeros(grad, first, end, p.grad_x.aligned);

  const auto upstream = [&](int slot) { return device::load_float(p.grad_values.row(row), slot); };
  const auto value = [&](int slot) { return device::load_float(p.values.row(row), slot); };
  float dot = 0;
  if (p.values) {
    for_lanes(0, p.k, [&](int slot) { dot += upstream(slot) * value(slot); });
    dot = warp_sum(dot);
  }
  __syncwarp();
  for_chosen(p.indices, row, p.k, first, end, [&](int slot, int column) {
    device::store_float((upstream(slot) - dot) * (p.values ? value(slot) : 1), grad, column);
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_backward_kernel(const __grid_constant__ RouteBackwardProblem p) {
  const unsigned token = warp_row();
  if (token >= p.logits.shape.rows) return;
  const int experts = p.logits.shape.columns;
  const View<1> logits = p.logits.row(token);
  const View<1> grad = p.grad_logits.row(token);
  const auto logit = [&](int id) { return device::load_float(logits, id); };
  const auto upstream = [&](int slot) { return *p.grad_weights.at<float>(token, slot); };

  ScoreFunction score_of{.softmax = p.weighting.scoring == Scoring::softmax};
  if (score_of.softmax) {
    float largest = -INFINITY;
    for_lanes(0, experts, [&](int id) { largest = device::max_keeping_nan(largest, logit(id)); });
    score_of.largest = warp_max(largest);
    float sum = 0;
    for_lanes(0, experts, [&](int id) { sum += score_of(logit(id)); });
    score_of.inverse_sum = device::fast_reciprocal(warp_sum(sum));
  }
  float sum = 0;
  float dot = 0;
  for_chosen(p.expert_ids, token, p.k, 0, experts, [&](int slot, int id) {
    const float score = score_of(logit(id));
    sum += score;
    dot += score * upstream(slot);
  });
  const auto back = p.weighting.pullback(warp_sum(sum), warp_sum(dot));

  if (score_of.softmax) {
    for_lanes(0, experts, [&](int id) {
      device::store_float(-score_of(logit(id)) * back.through_softmax, grad, id);
    });
  } else {
    write_zeros(grad, 0, experts, p.grad_logits.aligned);
  }
  __syncwarp();
  for_chosen(p.expert_ids, token, p.k, 0, experts, [&](int slot, int id) {
    const float of_score = back.factor * (upstream(slot) - back.mean);
    device::store_float(score_of.softmax
                            ? score_of(logit(id)) * (of_score - back.through_softmax)
                            : device::sigmoid_slope_base2(logit(id) * device::kLog2E) * of_score,
                        grad, id);
  });
}

}  // namespace

void launch_top_k_backward(const TopKBackwardProblem& p, const Context& context) {
  const rowwise::RowShape shape = p.grad_x.shape;
  if (shape.empty()) return;
  // The warp of each chunk reads all k indices, and a grid is less than 2^16 high.
  const int least = std::max({kMinChunk, p.k / 2, shape.columns >> 15});
  const int chunk = ceil_div(least, kMinChunk) * kMinChunk;
  const dim3 blocks(ceil_div<unsigned>(shape.rows, kWarps), ceil_div(shape.columns, chunk));
  device::launch(top_k_backward_kernel, {.blocks = blocks, .threads = kWarps * kWarpSize}, context,
                 p, chunk);
}

void launch_route_backward(const RouteBackwardProblem& p, const Context& context) {
  if (p.logits.shape.empty()) return;
  if (p.repeats || p.weighting.scoring == Scoring::sqrt_softplus)
    return launch_general_route_backward(p, context);
  const auto blocks = ceil_div<unsigned>(p.logits.shape.rows, kWarps);
  device::launch(route_backward_kernel, {.blocks = blocks, .threads = kWarps * kWarpSize}, context,
                 p);
}

}  // namespace merganser::topk
