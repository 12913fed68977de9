#pragma once

#include "gemm/dense/plan.h"

// The steps of a backward pass. They take tensors whose shapes and dtypes have been checked.
namespace merganser::matmul {

// Adds a GradientPass, if one is needed, for grad_c and grad_bias. If `multiplied`, it returns the
// gradient of the sums, which is grad_out itself wherever a product can read that at full speed.
Tensor add_gradient_pass(Plan& plan, const Check& check, const ProductChecker& product,
                         const GemmBackwardArgs& args, bool multiplied);

// Each adds one product, if its gradient is given. They are [..., M, K] and [..., N, K].
void add_gradient_of_a(Plan& plan, const Tensor& grad_sums, const Tensor& b,
                       const std::optional<Tensor>& grad_a, double alpha = 1);
void add_gradient_of_b(Plan& plan, const Tensor& grad_sums, const Tensor& a,
                       const std::optional<Tensor>& grad_b, double alpha = 1);

}  // namespace merganser::matmul
