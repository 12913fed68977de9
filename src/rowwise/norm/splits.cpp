#include "rowwise/norm/splits.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/workspace.h"

namespace merganser::rowwise {
namespace {

// The floats in one split's sums, rounded up to whole vectors.
std::int64_t partial_stride(RowShape shape) {
  return std::int64_t{ceil_div(shape.columns, kVectorWidth)} * kVectorWidth;
}

// The most splits that the workspace has room for.
int max_splits(const NormBackwardProblem& p) {
  // About twice what the registers of the largest card hold at once, and enough for several waves
  // of clusters.
  constexpr int kColumns = 1 << 22;
  constexpr int kMinSplits = 64;
  constexpr int kMaxSplits = 2048;
  const int wanted = std::clamp(kColumns / std::max(p.shape.columns, 1), kMinSplits, kMaxSplits);
  const int period = p.weight_period();
  return std::max(std::min(wanted, p.shape.rows) / period, 1) * period;
}

// The fewest splits, in multiples of `step`, that keep the card nearly full in every wave.
int choose_splits(int resident, int step, int limit) {
  const auto wave_efficiency = [&](int splits) {
    return static_cast<double>(splits) / (ceil_div(splits, resident) * resident);
  };
  int best = std::max(resident / step, 1) * step;
  for (int splits = best; splits <= limit && wave_efficiency(best) < 0.9; splits += step) {
    if (wave_efficiency(splits) > wave_efficiency(best)) best = splits;
  }
  return std::min(best, limit);
}

}  // namespace

std::size_t partial_sums_bytes(const NormBackwardProblem& p) {
  return sizeof(float) * p.weight_gradients() * max_splits(p) * partial_stride(p.shape);
}

PartialSums plan_partial_sums(const NormBackwardProblem& p, const RowConfig& config, int resident,
                              void* workspace) {
  // A split's rows share their weights, and are aligned alike if they are contiguous.
  const int period = p.weight_period();
  const int misalignments =
      config.regular ? 1 : kVectorWidth / std::gcd(p.shape.columns, kVectorWidth);
  const int busy = ceil_div(ceil_div(p.shape.rows, config.groups_per_block), period) * period;
  const int limit = std::min(max_splits(p), busy);

  PartialSums partials{.weight = {},
                       .bias = {},
                       .splits = choose_splits(resident, std::lcm(period, misalignments), limit)};
  WorkspaceCarver carver(workspace);
  const auto carve = [&](Rows& rows) {
    rows.stride[0] = partial_stride(p.shape);
    rows.stride[2] = 1;
    rows.data = carver.take<float>(partials.splits * rows.stride[0]);
  };
  if (p.weight_rows > 0) carve(partials.weight);
  if (p.bias_rows > 0) carve(partials.bias);
  return partials;
}

RowConfig config_for(const NormBackwardProblem& p, RowLimits limits) {
  constexpr int kPortableSharedBytes = 96 << 10;
  const int warps = kPortableSharedBytes /
                    (p.smem_accumulators() * smem_accumulator_bytes(kMaxVectors) * kWarpSize);
  limits.single_block_threads = std::min(kSmallBlockThreads, warps * kWarpSize);
  if (limits.cluster_blocks == 1) limits.block_threads = limits.single_block_threads;
  // A block adds its row groups' accumulators up, so larger ones leave fewer to the second kernel.
  limits.packed_block_threads =
      static_cast<int>(std::bit_floor<unsigned>(limits.single_block_threads));
  return choose_config(
      p.shape,
      {&p.grad_x, &p.x, &p.gate, &p.grad_out, &p.grad_residual_out, &p.grad_residual, &p.grad_gate},
      {&p.weight, &p.bias}, p.restricted(limits));
}

}  // namespace merganser::rowwise
