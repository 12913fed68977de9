#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {
namespace {

struct Totals {
  float loss = 0, squares = 0, weight = 0, count = 0;

  __device__ Totals operator+(const Totals& o) const {
    return {loss + o.loss, squares + o.squares, weight + o.weight, count + o.count};
  }
};

constexpr Teams kOneBlock{.threads = kMaxBlockThreads, .blocks = 1, .teams_per_block = 1};

__global__ void __launch_bounds__(kMaxBlockThreads)
    loss_sum_kernel(const __grid_constant__ CrossEntropyProblem p,
                    const __grid_constant__ Teams block, const Rows losses) {
  // A thread may take millions of rows, so its own sums are float64.
  double loss = 0, squares = 0, weight = 0, count = 0;
  const unsigned rows = p.reduction == Reduction::none ? 0 : p.shape.rows;
#pragma unroll 4
  for (unsigned row = threadIdx.x; row < rows; row += kMaxBlockThreads) {
    const RowIndex at = p.shape.index(row);
    const Label label(p, at);
    const float log_sum_exp = of_row(p.log_sum_exp, at);
    loss += of_row(losses, at);
    squares += log_sum_exp * log_sum_exp;
    weight += label.counts ? target_weight(p, label) : 0;
    count += label.counts ? 1 : 0;
  }
  Totals all =
      Team<Totals, Tier::sm80>(block).sum({static_cast<float>(loss), static_cast<float>(squares),
                                           static_cast<float>(weight), static_cast<float>(count)});
  if (threadIdx.x != 0) return;
  if (p.reduction != Reduction::mean) all.weight = all.count = 1;
  *p.divisors.at<float>(0) = all.weight;
  *p.divisors.at<float>(1) = all.count;
  if (p.reduction != Reduction::none)
    of_row(p.loss, {}) = all.loss / all.weight + p.z_loss * all.squares / all.count;
}

}  // namespace

void launch_loss_sum(const CrossEntropyProblem& problem, const Rows& losses,
                     const Context& context) {
  launch(loss_sum_kernel, launch_shape(kOneBlock, 1), context, problem, kOneBlock, losses);
}

template void cross_entropy_gpu<Tier::sm80>(const CrossEntropyProblem&, const Context&);

}  // namespace merganser::rowwise
