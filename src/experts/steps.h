#pragma once

#include "core/check.h"
#include "experts/grouped.h"
#include "gemm/dense/axes.h"
#include "gemm/fp8/quantize.h"
#include "routing/rows/problem.h"

// The steps of a Plan. Each runs on any tier, as matmul::GradientPass does.
namespace merganser::experts {

// [rows, columns], or [E, rows, columns] with a matrix for each group.
matmul::Matrix matrix_of(const std::optional<Tensor>& tensor);

// The gates and the ups of a matrix. With no layout, it is all gates. Both are absent if it has no
// memory.
std::array<View<2>, 2> gates_and_ups(const Tensor& matrix, std::optional<GateLayout> layout);

// The rows that the groups divide: those of a matrix, or those of it that the indices name.
struct Rows {
  Tensor matrix;
  View<1> indices{};
  bool in_range = false;  // whether no index can be too large, which spares checking them
};

struct Multiplication {
  GroupedProduct grouped;
  matmul::Fusion fusion;
  View<1> unchecked_indices{};

  // The rows of each group e times weight[e]^T, for a weight of [E, N, K].
  static Multiplication of_rows(const Groups& groups, const Rows& rows, const Tensor& weight,
                                const matmul::Fusion& fusion);
  // out[e] = left^T right over the rows of group e, as for a weight's gradient. At most one of the
  // two has indices.
  static Multiplication of_depth(const Groups& groups, const Rows& left, const Rows& right,
                                 const Tensor& out);

  // For outputs that only later steps see, none of which uses the rows past the last group.
  Multiplication& leaving_spare_rows(bool leaves = true);
  // [rows, K / 128] and [E, N / 128, K / 128], for of_rows in float8.
  Multiplication& scaled(const Tensor& row_scales, const Tensor& weight_scales);
  Multiplication& tiled(const Check& check, std::optional<std::string_view> tiling);

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return experts::refusal<kTier>(grouped, fusion);
  }
  template <Tier kTier>
  void run(const Context& context) const {
    multiply<kTier>(grouped, fusion, context);
    if (unchecked_indices)
      mark_bad_rows<kTier == Tier::cpu ? Tier::cpu : Tier::sm80>(grouped, unchecked_indices, fusion,
                                                                 context);
  }
};

// Rows to float8, with a scale for each 128 columns.
struct Quantization {
  fp8::QuantizeProblem problem;

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      fp8::run_on_cpu(problem, context);
    } else {
      fp8::run_on_gpu(problem, context);
    }
  }
};

struct Summation {
  GroupSums sums;

  template <Tier kTier>
  void run(const Context& context) const {
    sum<kTier == Tier::cpu ? Tier::cpu : Tier::sm80>(sums, context);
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
