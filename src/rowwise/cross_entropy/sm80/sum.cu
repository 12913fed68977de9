#include <algorithm>

#include "device/dependent_launch.cuh"
#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {
namespace {

// The loss is summed in a fixed order: each block sums its rows, and then one block sums the
// blocks.
constexpr int kThreads = kMaxLossSumBlocks;
constexpr RowConfig kOneBlock{.threads = kThreads, .blocks = 1, .groups_per_block = 1};

enum Total : std::uint8_t { kLoss, kZLoss, kWeight, kCount, kTotals };
using Totals = Sums<kTotals>;
static_assert(sizeof(Totals) == kLossSumBytes);

__device__ void finish(const LossProblem& p, const Totals& all) {
  const bool mean = p.reduction == Reduction::mean;
  const float weight = *p.divisors.at<float>(0) = mean ? all.values[kWeight] : 1;
  const float count = *p.divisors.at<float>(1) = mean ? all.values[kCount] : 1;
  if (p.reduction != Reduction::none)
    row_scalar(p.loss, {}) = all.values[kLoss] / weight + all.values[kZLoss] / count;
}

__global__ void __launch_bounds__(kThreads)
    loss_sum_kernel(const __grid_constant__ LossProblem p, const __grid_constant__ RowConfig block,
                    unsigned rows, const Rows losses, Totals* block_totals) {
  join_chain();
  // A thread may take thousands of rows, so its accumulators are float64.
  double acc[kTotals]{};
  for (unsigned row = blockIdx.x * kThreads + threadIdx.x; row < rows;
       row += gridDim.x * kThreads) {
    const RowIndex at = p.shape.index(row);
    const float log_sum_exp = losses ? row_scalar(p.log_sum_exp, at) : 0;
    acc[kLoss] += losses ? row_scalar(losses, at) : 0;
    acc[kZLoss] += p.z_loss * log_sum_exp * log_sum_exp;
    const Label label(p, at);
    acc[kWeight] += label.counts ? target_weight(p, label) : 0;
    acc[kCount] += label.counts ? 1 : 0;
  }
  Totals local;
  for (int i = 0; i < kTotals; ++i) local.values[i] = static_cast<float>(acc[i]);
  local = RowReduce<Tier::sm80>(block).all_reduce(local);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return finish(p, local);
  block_totals[blockIdx.x] = local;
}

__global__ void __launch_bounds__(kThreads)
    loss_total_kernel(const __grid_constant__ LossProblem p,
                      const __grid_constant__ RowConfig block, const Totals* block_totals,
                      unsigned blocks) {
  join_chain();
  const Totals all = RowReduce<Tier::sm80>(block).all_reduce(
      threadIdx.x < blocks ? block_totals[threadIdx.x] : Totals{});
  if (threadIdx.x == 0) finish(p, all);
}

}  // namespace

void launch_loss_sum(const LossProblem& p, const Rows& losses, const Context& context) {
  const unsigned rows = p.reduction == Reduction::none ? 0 : p.shape.rows;
  // For so few, a second launch would take longer.
  const unsigned blocks =
      rows <= 2 * kThreads
          ? 1
          : std::min<unsigned>(ceil_div<unsigned>(rows, kThreads), kMaxLossSumBlocks);
  auto* block_totals = static_cast<Totals*>(LossWorkspace(p, context.workspace).block_totals);
  launch_dependent(loss_sum_kernel, launch_shape(kOneBlock, blocks), context, p, kOneBlock, rows,
                   losses, block_totals);
  if (blocks > 1)
    launch_dependent(loss_total_kernel, launch_shape(kOneBlock, 1), context, p, kOneBlock,
                     block_totals, blocks);
}

}  // namespace merganser::rowwise
