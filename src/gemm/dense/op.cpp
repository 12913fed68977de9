#include <algorithm>

#include "gemm/common/options.h"
#include "gemm/dense/plan.h"
#include "gemm/mainloop/sm90/config.h"

namespace merganser {
namespace matmul {
namespace {

template <typename Args>
ProductChecker check_operands(const Check& check, const Args& args) {
  if (args.a.rank < 2) check.rank("a", args.a, 2, args.transpose_a ? "..., K, M" : "..., M, K");
  if (args.b.rank < 2) check.rank("b", args.b, 2, args.transpose_b ? "..., N, K" : "..., K, N");
  return {check, {"a", args.a, args.transpose_a}, {"b", args.b, args.transpose_b}};
}

// [..., M, N], with leading axes that broadcast with `batches` too.
Sizes product_sizes(const auto& args, const Outputs& out, const Sizes& batches = {}) {
  const Sizes a = out.of(args.a);
  const Sizes b = out.of(args.b);
  return a.leading(2)
      .broadcast(b.leading(2))
      .broadcast(batches)
      .leading(0, {a[args.transpose_a ? -1 : -2], b[args.transpose_b ? -2 : -1]});
}

bool is_same_view(const Tensor& x, const Tensor& y) {
  for (int axis = 1; axis <= Tensor::kMaxRank; ++axis) {
    if (size_along(x, axis) != size_along(y, axis) ||
        stride_along(x, axis) != stride_along(y, axis))
      return false;
  }
  return x.data == y.data && x.dtype == y.dtype && x.device == y.device;
}

struct Gemm : DenseDefinition<Gemm, GemmArgs> {
  static constexpr std::string_view kName = "gemm";
  static constexpr std::tuple kShared{
      field(Role::input, "a", &Args::a),
      field(Role::input, "b", &Args::b),
      field(Role::input, "c", &Args::c),
      field(Role::input, "bias", &Args::bias),
      field(Role::input, "row_scale", &Args::row_scale),
      field(Role::input, "column_scale", &Args::column_scale),
      field(Role::option, "alpha", &Args::alpha),
      field(Role::option, "beta", &Args::beta),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "gate_layout", &Args::gate_layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "transpose_a", &Args::transpose_a),
      field(Role::option, "transpose_b", &Args::transpose_b),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
  };
  static constexpr auto kFields = std::tuple_cat(
      kShared, std::tuple(field(Role::output, "out", &Args::out),
                          field(Role::output, "pre_activation", &Args::pre_activation)));

  static const Tensor* input_in_place(const Args& args) {
    return args.c && is_same_view(*args.c, args.out) ? &*args.c : nullptr;
  }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes z = product_sizes(args, out, args.c ? out.of(*args.c).leading(2) : Sizes());
    const Outputs::Type type = out.any_float(args.a.dtype, "out_dtype");
    const bool saves = is_activated(args.activation, args.gate_layout.has_value()) &&
                       out.wants({"a", "b", "c", "bias"});
    out.add("out", args.gate_layout ? z.with_last(z[-1] / 2) : z, type, "..., rows, columns");
    out.add_if(saves || out.asks("return_pre_activation"), "pre_activation", z,
               out.any_float(type.dtype, "pre_activation_dtype"));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    ProductChecker product = check_operands(check, args);
    const Activation activation = args.activation.value_or(Activation::identity);
    std::ignore =
        product.activated_columns(activation, args.gate_layout.has_value(), "a gate_layout");
    product.addend("c", args.c);
    product.per_column("bias", args.bias);
    product.per_row("row_scale", args.row_scale);
    product.per_column("column_scale", args.column_scale);
    product.distinct("out", args.out);
    product.distinct("pre_activation", args.pre_activation);
    if (args.batch_invariant) plan.add(InvariantRows("a", product.a()));
    plan.add(Multiplication(
        {.a = product.a(),
         .b = product.b(),
         .c = args.c,
         .bias = args.bias,
         .row_scale = as_column(args.row_scale),
         .column_scale = args.column_scale,
         .pre_activation = args.pre_activation,
         .out = args.out,
         .alpha = args.alpha,
         .beta = args.beta,
         .activation = activation,
         .gating = args.gate_layout,
         .gate_limit = check_gate_limit(check, args.gate_limit, activation,
                                        args.gate_layout.has_value(), "a gate_layout"),
         .tiling = sm90::parse_tiling(check, args.tiling),
         .batch_invariant = args.batch_invariant}));
  }
};

// For the frameworks, which must know that the caller brings `out`.
struct GemmInto : DenseDefinition<GemmInto, GemmArgs> {
  static constexpr std::string_view kName = "gemm_into";
  static constexpr auto kFields =
      std::tuple_cat(Gemm::kShared, std::tuple(field(Role::updated, "out", &Args::out)));
  static constexpr auto input_in_place = Gemm::input_in_place;
  static constexpr auto outputs = Gemm::outputs;
  static constexpr auto lower = Gemm::lower;
};

struct GemmBackward : DenseDefinition<GemmBackward, GemmBackwardArgs> {
  static constexpr std::string_view kName = "gemm_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "grad_out", &Args::grad_out),
      field(Role::input, "grad_pre_activation", &Args::grad_pre_activation),
      field(Role::input, "a", &Args::a),
      field(Role::input, "b", &Args::b),
      field(Role::input, "row_scale", &Args::row_scale),
      field(Role::input, "column_scale", &Args::column_scale),
      field(Role::input, "pre_activation", &Args::pre_activation),
      field(Role::option, "alpha", &Args::alpha),
      field(Role::option, "beta", &Args::beta),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "gate_layout", &Args::gate_layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "transpose_a", &Args::transpose_a),
      field(Role::option, "transpose_b", &Args::transpose_b),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "grad_a", &Args::grad_a),
      field(Role::output, "grad_b", &Args::grad_b),
      field(Role::output, "grad_c", &Args::grad_c),
      field(Role::output, "grad_bias", &Args::grad_bias),
  };

  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }

  // An operand that is absent is not read, so its sizes stand in for it.
  static GemmArgs forward_operands(const Args& args) {
    const auto k_of = [](const Tensor& x, bool last) { return last ? columns_of(x) : rows_of(x); };
    const std::int64_t k = args.a   ? k_of(*args.a, !args.transpose_a)
                           : args.b ? k_of(*args.b, args.transpose_b)
                                    : 0;
    const std::int64_t n = columns_of(args.grad_out) * (args.gate_layout ? 2 : 1);
    const DType dtype = args.a.value_or(args.b.value_or(args.grad_out)).dtype;
    const Tensor a(nullptr, dtype, {}, {rows_of(args.grad_out), k});
    const Tensor b(nullptr, dtype, {}, {k, n});
    return {.a = args.a.value_or(transposed(a, args.transpose_a)),
            .b = args.b.value_or(transposed(b, args.transpose_b)),
            .out = {},
            .transpose_a = args.transpose_a,
            .transpose_b = args.transpose_b};
  }

  static void outputs(const Args& args, Outputs& out) {
    const Sizes grad_out = out.of(args.grad_out);
    const Size m = grad_out[-2];
    const Size n = args.gate_layout ? grad_out[-1] * 2 : grad_out[-1];
    const Size k = args.a   ? out.of(*args.a)[args.transpose_a ? -2 : -1]
                   : args.b ? out.of(*args.b)[args.transpose_b ? -1 : -2]
                            : 0;
    const auto matrices = [&](const Size& rows, const Size& columns, bool transposed) {
      return transposed ? grad_out.leading(2, {columns, rows})
                        : grad_out.leading(2, {rows, columns});
    };
    add_gradient(out, "grad_a", "a_dtype", matrices(m, k, args.transpose_a));
    add_gradient(out, "grad_b", "b_dtype", matrices(k, n, args.transpose_b));
    add_gradient(out, "grad_c", "c_dtype", matrices(m, n, false));
    add_gradient(out, "grad_bias", "bias_dtype", {n});
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    check.that(args.a || !args.grad_b, "a", "expected it with grad_b, got none");
    check.that(args.b || !args.grad_a, "b", "expected it with grad_a, got none");
    const GemmArgs forward = forward_operands(args);
    ProductChecker product = check_operands(check, forward);
    const std::int64_t columns =
        product.activated_columns(args.activation.value_or(Activation::identity),
                                  args.gate_layout.has_value(), "a gate_layout");
    product.join_batches("grad_out", args.grad_out);
    const Shape z_shape = product.shape(product.n());
    product.per_row("row_scale", args.row_scale);
    product.per_column("column_scale", args.column_scale);
    product.matrices("pre_activation", args.pre_activation, z_shape);
    product.matrices("grad_out", args.grad_out, product.shape(columns));
    product.matrices("grad_pre_activation", args.grad_pre_activation, z_shape);
    product.distinct("grad_a", args.grad_a);
    product.distinct("grad_b", args.grad_b);
    product.distinct("grad_c", args.grad_c);

    const auto oriented = [](const std::optional<Tensor>& gradient, bool wanted) {
      return gradient ? transposed(*gradient, wanted) : gradient;
    };
    // Both products run on one variant.
    if (args.batch_invariant && args.grad_b) plan.add(InvariantRows("a", product.a()));
    const Tensor grad_acc =
        add_gradient_pass(plan, check, product, args, args.grad_a || args.grad_b);
    add_gradient_of_a(plan, grad_acc, product.b(), oriented(args.grad_a, args.transpose_a),
                      args.batch_invariant, args.alpha);
    add_gradient_of_b(plan, grad_acc, product.a(), oriented(args.grad_b, !args.transpose_b),
                      args.alpha);
  }
};

struct GemmActivationGradient
    : DenseDefinition<GemmActivationGradient, GemmActivationGradientArgs> {
  static constexpr std::string_view kName = "gemm_activation_gradient";
  static constexpr std::tuple kFields{
      field(Role::input, "a", &Args::a),
      field(Role::input, "b", &Args::b),
      field(Role::input, "pre_activation", &Args::pre_activation),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "gate_layout", &Args::gate_layout),
      field(Role::option, "gate_limit", &Args::gate_limit),
      field(Role::option, "transpose_a", &Args::transpose_a),
      field(Role::option, "transpose_b", &Args::transpose_b),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_pre_activation", &Args::grad_pre_activation),
      field(Role::output, "activated", &Args::activated),
  };

  static void outputs(const Args& args, Outputs& out) {
    const DType dtype = args.pre_activation.dtype;
    out.add("grad_pre_activation", out.of(args.pre_activation), out.any_float(dtype, "out_dtype"));
    out.add_if(true, "activated", product_sizes(args, out),
               out.any_float(dtype, "activated_dtype"));
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const ProductChecker product = check_operands(check, args);
    const Activation activation = args.activation.value_or(Activation::identity);
    product.activation(activation, args.gate_layout.has_value(), "a gate_layout");
    const std::int64_t columns = args.gate_layout ? 2 * product.n() : product.n();
    product.extent("pre_activation", "2N", columns);
    product.matrices("pre_activation", args.pre_activation, product.shape(columns));
    product.distinct("grad_pre_activation", args.grad_pre_activation);
    product.distinct("activated", args.activated);
    plan.add(Multiplication(
        {.a = product.a(),
         .b = product.b(),
         .pre_activation = args.pre_activation,
         .activated = args.activated,
         .out = args.grad_pre_activation,
         .activation = activation,
         .gating = args.gate_layout,
         .gate_limit = check_gate_limit(check, args.gate_limit, activation,
                                        args.gate_layout.has_value(), "a gate_layout"),
         .backward = true}));
  }
};

const Registration kInto(Contract<GemmInto>::describe);

}  // namespace
}  // namespace matmul

MERGANSER_OPERATOR(gemm, matmul::Gemm);
MERGANSER_OPERATOR_WITH_WORKSPACE(gemm_backward, matmul::GemmBackward);
MERGANSER_OPERATOR(gemm_activation_gradient, matmul::GemmActivationGradient);

}  // namespace merganser
