// Sums over the rows, in a fixed order: each block its own rows, and then one block the blocks.
#include <algorithm>

#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {
namespace {

constexpr int kThreads = kMaxLossSumBlocks;
constexpr Teams kOneBlock{.threads = kThreads, .blocks = 1, .teams_per_block = 1};

enum Total : std::uint8_t { kLoss, kZLoss, kWeight, kCount, kTotals };
using Totals = Sums<kTotals>;
static_assert(sizeof(Totals) == kLossSumBytes);

__device__ void finish(const LossProblem& p, const Totals& all) {
  const bool mean = p.reduction == Reduction::mean;
  const float weight = *p.divisors.at<float>(0) = mean ? all.of[kWeight] : 1;
  const float count = *p.divisors.at<float>(1) = mean ? all.of[kCount] : 1;
  if (p.reduction != Reduction::none)
    of_row(p.loss, {}) = all.of[kLoss] / weight + all.of[kZLoss] / count;
}

__global__ void __launch_bounds__(kThreads)
    loss_sum_kernel(const __grid_constant__ LossProblem p, const __grid_constant__ Teams block,
                    unsigned rows, const Rows losses, Totals* of_blocks) {
  // A thread may take thousands of rows, so its own sums are float64.
  double sums[kTotals]{};
  for (unsigned row = blockIdx.x * kThreads + threadIdx.x; row < rows;
       row += gridDim.x * kThreads) {
    const RowIndex at = p.shape.index(row);
    const float log_sum_exp = losses ? of_row(p.log_sum_exp, at) : 0;
    sums[kLoss] += losses ? of_row(losses, at) : 0;
    sums[kZLoss] += p.z_loss * log_sum_exp * log_sum_exp;
    const Label label(p, at);
    sums[kWeight] += label.counts ? target_weight(p, label) : 0;
    sums[kCount] += label.counts ? 1 : 0;
  }
  Totals own;
  for (int i = 0; i < kTotals; ++i) own.of[i] = static_cast<float>(sums[i]);
  own = Exchange<Tier::sm80>(block).sum(own);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return finish(p, own);
  of_blocks[blockIdx.x] = own;
}

__global__ void __launch_bounds__(kThreads)
    loss_total_kernel(const __grid_constant__ LossProblem p, const __grid_constant__ Teams block,
                      const Totals* of_blocks, unsigned blocks) {
  const Totals all =
      Exchange<Tier::sm80>(block).sum(threadIdx.x < blocks ? of_blocks[threadIdx.x] : Totals{});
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
  auto* of_blocks = static_cast<Totals*>(context.workspace);
  launch(loss_sum_kernel, launch_shape(kOneBlock, blocks), context, p, kOneBlock, rows, losses,
         of_blocks);
  if (blocks > 1)
    launch(loss_total_kernel, launch_shape(kOneBlock, 1), context, p, kOneBlock, of_blocks, blocks);
}

}  // namespace merganser::rowwise
