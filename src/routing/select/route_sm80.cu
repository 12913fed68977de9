#include "device/launch.cuh"
#include "routing/select/scores.cuh"
#include "routing/select/short_row.cuh"

namespace merganser::selection {
namespace {

template <int kRuns>
__device__ Scorer scorer_of(const ShortRow<kRuns>& logits, Scoring scoring) {
  Scorer scorer{.softmax = scoring == Scoring::softmax};
  if (!scorer.softmax) return scorer;
  scorer.largest = lanes_max(logits.own_largest());
  float sum = 0;
#pragma unroll
  for (const float logit : logits.values) sum += scorer(logit);
  scorer.inverse_sum = device::fast_reciprocal(lanes_sum(sum));
  return scorer;
}

// A bit for each of the best groups. Lanes take the groups in turn, so several may share one.
template <int kRuns>
__device__ unsigned best_groups(const ShortRow<kRuns>& merits, const RouteProblem& p) {
  const int group_bits = 32 - __clz(p.groups - 1);
  const int group = lane_index() & ((1 << group_bits) - 1);
  Level best = 0;
  Level second = 0;
  const auto meet = [&](Level level) {
    second = max(second, min(best, level));
    best = max(best, level);
  };
  const int members = group < p.groups ? p.group_size : 0;
#pragma unroll 4
  for (int i = lane_index() >> group_bits; i < members; i += kWarpSize >> group_bits)
    meet(level_of(merits.at(group * p.group_size + i)));
  for (int distance = 1 << group_bits; distance < kWarpSize; distance *= 2) {
    const Level other_second = __shfl_xor_sync(kAllLanes, second, distance);
    meet(__shfl_xor_sync(kAllLanes, best, distance));
    second = max(second, other_second);
  }
  const Level level = level_of(value_of(best) + (p.group_size > 1 ? value_of(second) : 0));
  int better = 0;
#pragma unroll 1
  for (int other = 0; other < p.groups; ++other) {
    const Level theirs = __shfl_sync(kAllLanes, level, other);
    better += int{KeyFormat().key(theirs, other) > KeyFormat().key(level, group)};
  }
  return __ballot_sync(kAllLanes, lane_index() < p.groups && better < p.top_groups);
}

// Turns logits into what experts are chosen by: score + bias in the best groups, or else -inf.
template <int kRuns>
__device__ void to_merits(ShortRow<kRuns>& row, const Scorer& scorer, const Runs<kRuns>& bias,
                          const RouteProblem& p) {
#pragma unroll
  for (int i = 0; i < row.kSize; ++i)
    row.values[i] = scorer(row.values[i]) + (p.bias.view ? bias.values[i] : 0);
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

template <int kRuns, bool kAligned>
__global__ void __launch_bounds__(kShortRowWarps* kWarpSize)
    route_kernel(const __grid_constant__ RouteProblem p) {
  __shared__ typename ShortRow<kRuns>::Storage storage[kShortRowWarps];
  const int warp = device::warp_index();
  const int token = blockIdx.x * kShortRowWarps + warp;
  if (token >= p.logits.shape.rows) return;

  const View<1> logits = p.logits.row(token);
  ShortRow<kRuns> row(storage[warp], p.logits.shape.columns);
  Runs<kRuns> bias(0, row.columns);
  row.template load<kAligned>(logits);
  if (p.bias.view) bias.template load<kAligned>(p.bias.row(0));
  const Scorer scorer = scorer_of(row, p.weighting.scoring);
  if (!p.chooses_by_logits()) to_merits(row, scorer, bias, p);
  row.select(p.k);

  const auto score = [&](int place) {
    return scorer(device::load_float(logits, row.winner(place)));
  };
  float sum = 0;
#pragma unroll 1
  for (int place = lane_index(); place < p.k; place += kWarpSize) sum += score(place);
  const float factor = p.weighting.factor(lanes_sum(sum));
#pragma unroll 1
  for (int place = lane_index(); place < p.k; place += kWarpSize) {
    *p.weights.at<float>(token, place) = factor * score(place);
    *p.expert_ids.at<int>(token, place) = row.winner(place);
  }
}

}  // namespace

void launch_route(const RouteProblem& p, const Context& context) {
  if (p.logits.shape.empty() || p.k == 0) return;
  const auto blocks = ceil_div<unsigned>(p.logits.shape.rows, kShortRowWarps);
  const bool aligned = p.logits.aligned && (!p.bias.view || p.bias.aligned);
  dispatch_short_row(p.logits.shape.columns, aligned, [&]<int kRuns, bool kAligned>() {
    device::launch(route_kernel<kRuns, kAligned>,
                   {.blocks = blocks, .threads = kShortRowWarps * kWarpSize}, context, p);
  });
}

}  // namespace merganser::selection
