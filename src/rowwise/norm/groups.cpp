#include "rowwise/norm/groups.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace merganser::rowwise {
namespace {

// The floats in one group's sums, rounded up to whole vectors.
std::int64_t partial_stride(RowShape shape) {
  return std::int64_t{ceil_div(shape.columns, kVectorWidth)} * kVectorWidth;
}

// The most groups that the workspace has room for.
int max_groups(const NormBackwardProblem& p) {
  // About twice what the registers of the largest card hold at once, and enough for several waves
  // of clusters.
  constexpr int kColumns = 1 << 22;
  constexpr int kLeastGroups = 64;
  constexpr int kMostGroups = 2048;
  const int wanted = std::clamp(kColumns / std::max(p.shape.columns, 1), kLeastGroups, kMostGroups);
  const int period = p.weight_period();
  return std::max(std::min(wanted, p.shape.rows) / period, 1) * period;
}

// The fewest groups, in multiples of `step`, that keep the card nearly full in every wave.
int choose_groups(int resident, int step, int most) {
  const auto filling = [&](int groups) {
    return static_cast<double>(groups) / (ceil_div(groups, resident) * resident);
  };
  int best = std::max(resident / step, 1) * step;
  for (int groups = best; groups <= most && filling(best) < 0.9; groups += step) {
    if (filling(groups) > filling(best)) best = groups;
  }
  return std::min(best, most);
}

}  // namespace

std::size_t partial_sums_bytes(const NormBackwardProblem& p) {
  return sizeof(float) * p.sums() * max_groups(p) * partial_stride(p.shape);
}

PartialSums plan_partial_sums(const NormBackwardProblem& p, const Teams& teams, int resident,
                              void* workspace) {
  // A group's rows share their weights, and are aligned alike if they are contiguous.
  const int period = p.weight_period();
  const int phases = teams.regular ? 1 : kVectorWidth / std::gcd(p.shape.columns, kVectorWidth);
  const int busy = ceil_div(ceil_div(p.shape.rows, teams.teams_per_block), period) * period;
  const int most = std::min(max_groups(p), busy);

  PartialSums partials{
      .weight = {}, .bias = {}, .groups = choose_groups(resident, std::lcm(period, phases), most)};
  auto* next = static_cast<float*>(workspace);
  const auto carve = [&](Rows& slots) {
    slots.data = next;
    slots.stride[0] = partial_stride(p.shape);
    slots.stride[2] = 1;
    next += partials.groups * slots.stride[0];
  };
  if (p.weight_rows > 0) carve(partials.weight);
  if (p.bias_rows > 0) carve(partials.bias);
  return partials;
}

Teams teams_for(const NormBackwardProblem& p, TeamLimits limits) {
  constexpr int kPortableSharedBytes = 96 << 10;
  const int warps = kPortableSharedBytes / (p.stashes() * stash_bytes(kMaxVectors) * kWarpSize);
  limits.lone_block_threads = std::min(kSmallBlockThreads, warps * kWarpSize);
  if (limits.cluster_blocks == 1) limits.block_threads = limits.lone_block_threads;
  // A block adds its teams' sums up, so larger ones leave fewer to the second kernel.
  limits.packed_block_threads =
      static_cast<int>(std::bit_floor<unsigned>(limits.lone_block_threads));
  return choose_teams(
      p.shape,
      {&p.grad_x, &p.x, &p.gate, &p.grad_out, &p.grad_residual_out, &p.grad_residual, &p.grad_gate},
      {&p.weight, &p.bias}, limits);
}

}  // namespace merganser::rowwise
