#include <type_traits>

#include "device/dependent_launch.cuh"
#include "moe/top_k/sm80/score_function.cuh"
#include "moe/top_k/sm80/warp_top_k.cuh"

namespace merganser::topk {
namespace {

// A warp to a row, and then a lane to a selected element.
template <int kLoads, bool kAligned>
__global__ void __launch_bounds__(kShortRowWarps* kWarpSize)
    top_k_short_kernel(const __grid_constant__ TopKProblem p) {
  __shared__ typename WarpTopK<kLoads>::Storage storage[kShortRowWarps];
  const int warp = device::warp_index();
  const int row = blockIdx.x * kShortRowWarps + warp;
  if (row >= p.x.shape.rows) return;

  WarpTopK<kLoads> x(storage[warp], p.x.shape.columns);
  x.template load<kAligned>(p.x.row(row));
  x.select(p.k);

  const int slot = lane_index();
  const int column = x.selected(min(slot, p.k - 1));
  float value = x.at(column);
  if (p.softmax) {
    value = exp_of_difference(value, x.at(x.selected(0)));
    value *= device::fast_reciprocal(warp_sum(slot < p.k ? value : 0));
  }
  if (slot >= p.k) return;
  *p.indices.at<int>(row, slot) = column;
  device::store_float(value, p.values.row(row), slot);
}

template <int kLoads>
__device__ ScoreFunction make_score_function(const WarpTopK<kLoads>& logits, Scoring scoring) {
  ScoreFunction score_of{.softmax = scoring == Scoring::softmax};
  if (!score_of.softmax) return score_of;
  score_of.largest = warp_max(logits.lane_max());
  float sum = 0;
#pragma unroll
  for (const float logit : logits.values) sum += score_of(logit);
  score_of.inverse_sum = device::fast_reciprocal(warp_sum(sum));
  return score_of;
}

// A bit for each of the best groups. Lanes take the groups round-robin, so several may share one.
template <int kLoads>
__device__ unsigned best_groups(const WarpTopK<kLoads>& merits, const RouteProblem& p) {
  const int group_bits = 32 - __clz(p.groups - 1);
  const int group = lane_index() & ((1 << group_bits) - 1);
  OrderedBits best = 0;
  OrderedBits second = 0;
  const auto insert = [&](OrderedBits ordered) {
    second = max(second, min(best, ordered));
    best = max(best, ordered);
  };
  const int members = group < p.groups ? p.group_size : 0;
#pragma unroll 4
  for (int i = lane_index() >> group_bits; i < members; i += kWarpSize >> group_bits)
    insert(to_ordered(merits.at(group * p.group_size + i)));
  for (int distance = 1 << group_bits; distance < kWarpSize; distance *= 2) {
    const OrderedBits other_second = __shfl_xor_sync(kAllLanes, second, distance);
    insert(__shfl_xor_sync(kAllLanes, best, distance));
    second = max(second, other_second);
  }
  const OrderedBits ordered =
      to_ordered(from_ordered(best) + (p.group_size > 1 ? from_ordered(second) : 0));
  int better = 0;
#pragma unroll 1
  for (int other = 0; other < p.groups; ++other) {
    const OrderedBits theirs = __shfl_sync(kAllLanes, ordered, other);
    better += int{KeyFormat().key(theirs, other) > KeyFormat().key(ordered, group)};
  }
  return __ballot_sync(kAllLanes, lane_index() < p.groups && better < p.top_groups);
}

// Turns logits into what experts are chosen by: score + bias in the best groups, or else
// -inf.
template <int kLoads>
__device__ void to_merits(WarpTopK<kLoads>& row, const auto& score_of,
                          const LaneSlice<kLoads>& bias, const RouteProblem& p) {
#pragma unroll
  for (int i = 0; i < row.kSize; ++i)
    row.values[i] = score_of(row.values[i]) + (p.bias.view ? bias.values[i] : 0);
  if (p.top_groups == p.groups) return;
  row.publish();
  const std::uint64_t kept = best_groups(row, p);
#pragma unroll
  for (int i = 0; i < row.kSize; ++i) {
    // Columns past the end fall in a group that is not there.
    const unsigned group = min(p.by_group_size.quotient(row.column(i)), unsigned{kWarpSize});
    if ((kept >> group & 1) == 0) row.values[i] = -INFINITY;
  }
}

template <int kLoads, bool kAligned, bool kSqrtSoftplus>
__global__ void __launch_bounds__(kShortRowWarps* kWarpSize)
    route_kernel(const __grid_constant__ RouteProblem p) {
  __shared__ typename WarpTopK<kLoads>::Storage storage[kShortRowWarps];
  const int warp = device::warp_index();
  const int token = blockIdx.x * kShortRowWarps + warp;
  // Any sooner, the experts' blocks would crowd into the few multiprocessors that are free.
  device::wait_for_previous_kernel();
  device::allow_dependent_launch();
  if (token >= p.logits.shape.rows) return;

  const View<1> logits = p.logits.row(token);
  WarpTopK<kLoads> row(storage[warp], p.logits.shape.columns);
  LaneSlice<kLoads> bias(0, row.columns);
  row.template load<kAligned>(logits);
  if (p.bias.view) bias.template load<kAligned>(p.bias.row(0));
  std::conditional_t<kSqrtSoftplus, SqrtSoftplus, ScoreFunction> score_of{};
  if constexpr (!kSqrtSoftplus) score_of = make_score_function(row, p.weighting.scoring);
  if (!p.chooses_by_logits()) to_merits(row, score_of, bias, p);
  row.select(p.k);

  const auto score = [&](int slot) {
    return score_of(device::load_float(logits, row.selected(slot)));
  };
  float sum = 0;
#pragma unroll 1
  for (int slot = lane_index(); slot < p.k; slot += kWarpSize) sum += score(slot);
  const float factor = p.weighting.factor(warp_sum(sum));
#pragma unroll 1
  for (int slot = lane_index(); slot < p.k; slot += kWarpSize) {
    *p.weights.at<float>(token, slot) = factor * score(slot);
    *p.expert_ids.at<int>(token, slot) = row.selected(slot);
  }
}

}  // namespace

void launch_short_rows(const TopKProblem& p, const Context& context) {
  const auto blocks = ceil_div<unsigned>(p.x.shape.rows, kShortRowWarps);
  dispatch_short_row(p.x.shape.columns, p.x.aligned, [&]<int kLoads, bool kAligned>() {
    device::launch(top_k_short_kernel<kLoads, kAligned>,
                   {.blocks = blocks, .threads = kShortRowWarps * kWarpSize}, context, p);
  });
}

void launch_route(const RouteProblem& p, const Context& context) {
  if (p.logits.shape.empty() || p.k == 0) return;
  if (p.table.token_ids) return launch_table_route(p, context);
  const auto blocks = ceil_div<unsigned>(p.logits.shape.rows, kShortRowWarps);
  const bool aligned = p.logits.aligned && (!p.bias.view || p.bias.aligned);
  dispatch_short_row(p.logits.shape.columns, aligned, [&]<int kLoads, bool kAligned>() {
    device::launch_dependent(p.weighting.scoring == Scoring::sqrt_softplus
                                 ? route_kernel<kLoads, kAligned, true>
                                 : route_kernel<kLoads, kAligned, false>,
                             {.blocks = blocks, .threads = kShortRowWarps * kWarpSize}, context, p);
  });
}

}  // namespace merganser::topk
