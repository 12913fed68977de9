#include <cmath>

#include "device/activations.cuh"
#include "device/convert.cuh"
#include "device/launch.cuh"
#include "moe/top_k/problem.h"
#include "moe/top_k/sm80/score_function.cuh"

// The weights of experts that are already chosen, and their gradient, with a warp to a token.
namespace merganser::topk {
namespace {

constexpr int kWarps = 4;

// One token's scores, of any kind.
class Scores {
 public:
  // By the whole warp.
  __device__ Scores(const Matrix& logits, unsigned token, Scoring scoring)
      : logits_(logits.row(token)),
        scoring_(scoring),
        usual_{.softmax = scoring == Scoring::softmax} {
    if (!usual_.softmax) return;
    float largest = -INFINITY;
    for (int id = lane_index(); id < logits.shape.columns; id += kWarpSize)
      largest = device::max_keeping_nan(largest, logit(id));
    usual_.largest = warp_max(largest);
    float sum = 0;
    for (int id = lane_index(); id < logits.shape.columns; id += kWarpSize)
      sum += usual_(logit(id));
    usual_.inverse_sum = device::fast_reciprocal(warp_sum(sum));
  }

  __device__ float operator[](int id) const {
    return scoring_ == Scoring::sqrt_softplus ? SqrtSoftplus()(logit(id)) : usual_(logit(id));
  }

  // By its own logit. A softmax has a term for the others too.
  [[nodiscard]] __device__ float slope(int id) const {
    if (scoring_ == Scoring::sqrt_softplus) return SqrtSoftplus().slope(logit(id));
    return usual_.softmax ? usual_(logit(id))
                          : device::sigmoid_slope_base2(logit(id) * device::kLog2E);
  }

 private:
  [[nodiscard]] __device__ float logit(int id) const { return device::load_float(logits_, id); }

  View<1> logits_;
  Scoring scoring_;
  ScoreFunction usual_;
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_by_table_kernel(const __grid_constant__ RouteProblem p) {
  const unsigned token = blockIdx.x * kWarps + device::warp_index();
  if (token >= p.logits.shape.rows) return;
  const int experts = p.logits.shape.columns;
  const Scores scores(p.logits, token, p.weighting.scoring);

  float sum = 0;
  bool lost = false;
  for (int slot = lane_index(); slot < p.k; slot += kWarpSize) {
    const int id = p.table.expert(p.logits.shape.index(token), slot, experts);
    const float score = id < experts ? scores[id] : 0;
    lost |= id == experts;
    sum += score;
    *p.expert_ids.at<int>(token, slot) = id;
    *p.weights.at<float>(token, slot) = score;
  }
  const float factor = p.weighting.factor(warp_sum(sum));
  lost = __any_sync(kAllLanes, lost);
  for (int slot = lane_index(); slot < p.k; slot += kWarpSize)
    *p.weights.at<float>(token, slot) *= lost ? NAN : factor;
}

// Each expert looks for itself among the slots, so that it may be in several. That takes k times
// the work of route_backward_kernel, which writes each slot's column and so needs them to differ.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_general_backward_kernel(const __grid_constant__ RouteBackwardProblem p) {
  const unsigned token = blockIdx.x * kWarps + device::warp_index();
  if (token >= p.logits.shape.rows) return;
  const int experts = p.logits.shape.columns;
  const Scores scores(p.logits, token, p.weighting.scoring);
  const int* ids = p.expert_ids.at<int>(token);
  const float* upstream = p.grad_weights.at<float>(token);

  float sum = 0;
  float dot = 0;
  for (int slot = lane_index(); slot < p.k; slot += kWarpSize) {
    if (ids[slot] < 0 || ids[slot] >= experts) continue;
    const float score = scores[ids[slot]];
    sum += score;
    dot += score * upstream[slot];
  }
  const auto back = p.weighting.pullback(warp_sum(sum), warp_sum(dot));

  const bool softmax = p.weighting.scoring == Scoring::softmax;
  for (int id = lane_index(); id < experts; id += kWarpSize) {
    float of_score = softmax ? -back.through_softmax : 0;
    bool matters = softmax;
    for (int slot = 0; slot < p.k; ++slot) {
      if (ids[slot] != id) continue;
      of_score += back.factor * (upstream[slot] - back.mean);
      matters = true;
    }
    device::store_float(matters ? scores.slope(id) * of_score : 0, p.grad_logits.row(token), id);
  }
}

device::LaunchShape shape_for(const Matrix& logits) {
  return {.blocks = ceil_div<unsigned>(logits.shape.rows, kWarps), .threads = kWarps * kWarpSize};
}

}  // namespace

void launch_table_route(const RouteProblem& p, const Context& context) {
  device::launch(route_by_table_kernel, shape_for(p.logits), context, p);
}

void launch_general_route_backward(const RouteBackwardProblem& p, const Context& context) {
  device::launch(route_general_backward_kernel, shape_for(p.logits), context, p);
}

}  // namespace merganser::topk
