#pragma once

#include "core/plan.h"
#include "gemm/common/axes.h"
#include "gemm/common/invariance.h"
#include "gemm/common/variants.h"
#include "gemm/grouped/problem.h"

// A grouped product as a step of a StepPlan, and the variants of operators that are made of those.
namespace merganser::matmul::grouped {

// [rows, columns], or [E, rows, columns] with a matrix for each group.
Matrix matrix_of(const std::optional<Tensor>& tensor);
// [columns], or [E, columns] with a row that serves all the rows of each group.
Matrix bias_of(const std::optional<Tensor>& tensor);

// The rows that the groups divide: those of a matrix, or those of it that the indices name.
struct Rows {
  Tensor matrix;
  View<1> indices{};
  bool in_range = false;  // whether no index can be too large, which spares checking them
};

struct Multiplication {
  GroupedProduct grouped;
  Fusion fusion;
  View<1> unchecked_indices{};

  // The rows of each group e times weight[e]^T, for a weight of [E, N, K].
  static Multiplication ragged_m(const Groups& groups, const Rows& rows, const Tensor& weight,
                                 const Fusion& fusion);
  // out[e] = left^T right over the rows of group e, as for a weight's gradient. At most one of the
  // two has indices.
  static Multiplication ragged_k(const Groups& groups, const Rows& left, const Rows& right,
                                 const Tensor& out);

  // For outputs that only later steps see, none of which uses the rows past the last group.
  Multiplication& leaving_tail_rows(bool leaves = true);
  // [rows, K / 128] and [E, N / 128, K / 128], for ragged_m in float8.
  Multiplication& scaled(const Tensor& row_scales, const Tensor& weight_scales);
  Multiplication& tiled(const Check& check, std::optional<std::string_view> tiling,
                        std::string_view name = "tiling");

  [[nodiscard]] static std::size_t workspace_size() { return kMultiplyWorkspace; }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return grouped::refusal<kTier>(grouped, fusion);
  }
  template <Tier kTier>
  void run(const Context& context) const {
    multiply<kTier>(grouped, fusion, context);
    check_indices<kTier>(context);
  }
  // After the product.
  template <Tier kTier>
  void check_indices(const Context& context) const {
    if (unchecked_indices)
      mark_bad_rows<kTier == Tier::cpu ? Tier::cpu : Tier::sm80>(grouped, unchecked_indices, fusion,
                                                                 context);
  }
};

// What their definitions share. `Definition` adds kName, kFields, outputs and lower.
template <typename Definition, typename Arguments, typename Plan>
struct GroupedDefinition {
  using Args = Arguments;
  using Problem = PlannedProblem<Plan>;

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with tiles dealt on the device",
       refusal_of<Tier::sm90, Problem>, MERGANSER_IF_SM90((run<Tier::sm90, Problem>))},
      {"sm80", Tier::sm80, "mma.sync, for any strides", refusal_of<Tier::sm80, Problem>,
       MERGANSER_IF_SM80((run<Tier::sm80, Problem>))},
      {"cpu", Tier::cpu, "a dense product for each group", refusal_of<Tier::cpu, Problem>,
       run<Tier::cpu, Problem>},
  });

  static Problem check(const Check& check, const Args& args) {
    return Problem::template of<Definition>(check, args);
  }
  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }

 private:
  friend Definition;
  GroupedDefinition() = default;
};

}  // namespace merganser::matmul::grouped
