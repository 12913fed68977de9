#include "gemm/dense/plan.h"

namespace merganser::matmul {
namespace {

// out = alpha left right^T, or the transpose of that where it lets whole rows be stored.
void add_product(Plan& plan, const Tensor& left, const Tensor& right, const Tensor& out,
                 double alpha, bool batch_invariant) {
  const bool flipped = stride_along(out, kLastButOne) == 1 && stride_along(out, kLast) > 1;
  plan.add(Multiplication({.a = flipped ? right : left,
                           .b = flipped ? left : right,
                           .out = transposed(out, flipped),
                           .alpha = alpha,
                           .batch_invariant = batch_invariant}));
}

}  // namespace

Tensor add_gradient_pass(Plan& plan, const Check& check, const ProductChecker& product,
                         const GemmBackwardArgs& args, bool multiplied) {
  const Activation activation = args.activation.value_or(Activation::identity);
  const bool activated = activation != Activation::identity || args.gate_layout;
  check.that(!activated || args.pre_activation, "pre_activation",
             "expected it with an activation or a gate, got none");
  const float gate_limit = check_gate_limit(check, args.gate_limit, activation,
                                            args.gate_layout.has_value(), "a gate_layout");
  const DType dtype = product.a().dtype;
  const bool changed = activated || args.grad_pre_activation || args.row_scale ||
                       args.column_scale || args.grad_out.dtype != dtype;
  // A copy with aligned rows costs less than two products without TMA.
  const bool staged = multiplied && (changed || product.n() % kVectorWidth != 0);
  if (args.batch_invariant && multiplied && !staged)
    plan.add(InvariantRows("grad_out", args.grad_out));
  if (!staged && !args.grad_c && !args.grad_bias) return args.grad_out;

  const std::int64_t columns = columns_of(args.grad_out);
  const std::int64_t rows = columns == 0 ? 0 : args.grad_out.numel() / columns;
  check.that(rows <= Product::kMaxExtent, "grad_out", "expected at most ", Product::kMaxExtent,
             " rows in all, got ", rows);
  std::optional<Tensor> grad_acc;
  if (staged) grad_acc = plan.scratch(product.shape(product.n()).span(), dtype);
  GradientPass pass{
      .rows = static_cast<int>(rows),
      .by_batch_rows = Divisor(product.m()),
      .columns = static_cast<int>(columns),
      .activation = activation,
      .gated = args.gate_layout.has_value(),
      .layout = args.gate_layout.value_or(GateLayout::concat),
      .clamp = GateClamp(gate_limit),
      .beta = static_cast<float>(args.beta),
      .grad_out = as_rows(check, "grad_out", args.grad_out),
      .pre_activation =
          as_rows(check, "pre_activation", activated ? args.pre_activation : std::nullopt),
      .grad_pre_activation = as_rows(check, "grad_pre_activation", args.grad_pre_activation),
      .row_scale = as_rows(check, "row_scale", as_column(args.row_scale)),
      .column_scale = as_rows(check, "column_scale", args.column_scale),
      .grad_acc = as_rows(check, "workspace", grad_acc),
      .grad_c = as_rows(check, "grad_c", args.grad_c),
      .grad_bias = as_rows(check, "grad_bias", args.grad_bias)};
  if (args.grad_bias && pass.groups() > 1) {
    const Tensor partials = plan.scratch(pass.groups(), product.n(), DType::float32);
    pass.partial_sums = as_rows(check, "workspace", partials);
  }
  plan.add(pass);
  return grad_acc.value_or(args.grad_out);
}

void add_gradient_of_a(Plan& plan, const Tensor& grad_acc, const Tensor& b,
                       const std::optional<Tensor>& grad_a, bool batch_invariant, double alpha) {
  if (grad_a) add_product(plan, grad_acc, transposed(b), *grad_a, alpha, batch_invariant);
}

void add_gradient_of_b(Plan& plan, const Tensor& grad_acc, const Tensor& a,
                       const std::optional<Tensor>& grad_b, double alpha) {
  if (grad_b)
    add_product(plan, transposed(grad_acc), transposed(a), *grad_b, alpha,
                /*batch_invariant=*/false);
}

}  // namespace merganser::matmul
