#pragma once

#include "experts/grouped.h"
#include "gemm/dense/axes.h"
#include "routing/rows/problem.h"

// The steps of a Plan. Each runs on any tier, as matmul::GradientPass does.
namespace merganser::experts {

// [rows, columns], or [E, rows, columns] with a matrix for each group.
matmul::Matrix matrix_of(const std::optional<Tensor>& tensor);

// The rows that the groups divide: those of a matrix, or those of it that the indices name.
struct Rows {
  Tensor matrix;
  View<1> indices{};
};

struct Multiplication {
  GroupedProduct grouped;
  matmul::Fusion fusion;

  // The rows of each group e times weight[e]^T, for a weight of [E, N, K].
  static Multiplication of_rows(const Groups& groups, const Rows& rows, const Tensor& weight,
                                const matmul::Fusion& fusion);
  // The gradient of that weight, given the gradient of the sums.
  static Multiplication of_weight_gradient(const Groups& groups, const Rows& rows,
                                           const Tensor& grad_sums, const Tensor& grad_weight);

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return experts::refusal<kTier>(grouped, fusion);
  }
  template <Tier kTier>
  void run(const Context& context) const {
    multiply<kTier>(grouped, fusion, context);
  }
};

struct Summation {
  GroupSums sums;

  template <Tier kTier>
  void run(const Context& context) const {
    sum<kTier>(sums, context);
  }
};

template <typename Problem>
struct Routing {
  Problem problem;

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      routing::run_on_cpu(problem, context);
    } else {
      routing::run_on_gpu(problem, context);
    }
  }
};

}  // namespace merganser::experts
