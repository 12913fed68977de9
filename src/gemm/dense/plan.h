#pragma once

#include "core/outputs.h"
#include "core/plan.h"
#include "gemm/common/checker.h"
#include "gemm/common/invariance.h"
#include "gemm/common/variants.h"
#include "gemm/dense/gradient_pass.h"
#include "gemm/dense/multiplication.h"

// Every dense operator is a short list of steps.
namespace merganser::matmul {

using Plan = StepPlan<Multiplication, GradientPass, InvariantRows>;

// What their definitions share. `Definition` adds kName, kFields, outputs and lower.
template <typename Definition, typename Arguments>
struct DenseDefinition {
  using Args = Arguments;
  using Problem = PlannedProblem<Plan>;
  static constexpr auto kVariants = product_variants<Problem>();
  static Problem check(const Check& check, const Args& args) {
    return Problem::of<Definition>(check, args);
  }

 private:
  friend Definition;
  DenseDefinition() = default;
};

// States a gradient that a front end asks for by giving its dtype.
inline void add_gradient(Outputs& out, std::string_view name, std::string_view option,
                         Sizes sizes) {
  out.add_if(out.asks(option), name, std::move(sizes), out.any_float(DType::float32, option));
}

// The steps of a backward pass. They take tensors whose shapes and dtypes have been checked.

// Adds a GradientPass, if one is needed, for grad_c and grad_bias. If `multiplied`, it returns the
// gradient of the accumulator, which is grad_out itself wherever a product can read that at full
// speed.
Tensor add_gradient_pass(Plan& plan, const Check& check, const ProductChecker& product,
                         const GemmBackwardArgs& args, bool multiplied);

// Each adds one product, if its gradient is given. They are [..., M, K] and [..., N, K].
void add_gradient_of_a(Plan& plan, const Tensor& grad_acc, const Tensor& b,
                       const std::optional<Tensor>& grad_a, bool batch_invariant, double alpha = 1);
void add_gradient_of_b(Plan& plan, const Tensor& grad_acc, const Tensor& a,
                       const std::optional<Tensor>& grad_b, double alpha = 1);

}  // namespace merganser::matmul
