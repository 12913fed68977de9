#pragma once

#include "core/plan.h"
#include "gemm/common/checker.h"
#include "gemm/common/variants.h"
#include "gemm/dense/gradient_pass.h"
#include "gemm/dense/multiplication.h"

// Every dense operator is a short list of steps.
namespace merganser::matmul {

using Plan = StepPlan<Multiplication, GradientPass>;

// What their definitions share. `Definition` adds kName, kFields and lower(check, args, plan).
template <typename Definition, typename Arguments>
struct DenseDefinition {
  using Args = Arguments;
  using Problem = PlannedProblem<Plan>;
  static constexpr auto kVariants = product_variants<Problem>();
  static Problem check(const Args& args) { return Problem::of<Definition>(args); }

 private:
  friend Definition;
  DenseDefinition() = default;
};

// The steps of a backward pass. They take tensors whose shapes and dtypes have been checked.

// Adds a GradientPass, if one is needed, for grad_c and grad_bias. If `multiplied`, it returns the
// gradient of the accumulator, which is grad_out itself wherever a product can read that at full
// speed.
Tensor add_gradient_pass(Plan& plan, const Check& check, const ProductChecker& product,
                         const GemmBackwardArgs& args, bool multiplied);

// Each adds one product, if its gradient is given. They are [..., M, K] and [..., N, K].
void add_gradient_of_a(Plan& plan, const Tensor& grad_acc, const Tensor& b,
                       const std::optional<Tensor>& grad_a, double alpha = 1);
void add_gradient_of_b(Plan& plan, const Tensor& grad_acc, const Tensor& a,
                       const std::optional<Tensor>& grad_b, double alpha = 1);

}  // namespace merganser::matmul
