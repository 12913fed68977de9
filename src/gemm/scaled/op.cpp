#include <algorithm>

#include "gemm/common/checker.h"
#include "gemm/common/invariance.h"
#include "gemm/common/options.h"
#include "gemm/common/variants.h"
#include "gemm/dense/multiplication.h"
#include "gemm/mainloop/sm90/config.h"
#include "merganser/fp8.h"

namespace merganser {
namespace matmul {
namespace {

// Where a shape fits two of these, they mean the same, and the first is taken.
enum class Covers : std::uint8_t { tensor, row, block };

struct Scale {
  Covers covers;
  Tensor tensor;  // its rows are those of a [..., M, K] or of b [N, K], and it broadcasts
};

std::int64_t blocks_in(std::int64_t size) { return ceil_div<std::int64_t>(size, kScaleBlock); }

bool has_shape(const Tensor& tensor, std::span<const std::int64_t> shape) {
  return std::ranges::equal(shape_of(tensor), shape);
}

Scale one_for_all(Tensor scale) {
  scale.rank = 0;
  return {Covers::tensor, scale};
}

Scale check_a_scale(const Check& check, const ProductChecker& product, const Tensor& scale) {
  check.dtype("a_scale", scale, DType::float32);
  if (scale.numel() == 1) return one_for_all(scale);
  const Shape column = product.shape(1);
  const auto rows = column.span().first(column.rank - 1);
  if (has_shape(scale, rows)) return {Covers::row, as_column(scale).value_or(scale)};
  if (has_shape(scale, column.span())) return {Covers::row, scale};
  const Shape blocks = product.shape(blocks_in(product.k()));
  if (has_shape(scale, blocks.span())) return {Covers::block, scale};
  check.fail("a_scale", "expected one element, or one for each row as [", join(rows), "] or [",
             join(column.span()), "], or one for each 128 of a row as [", join(blocks.span()),
             "], got shape [", join(shape_of(scale)), "]");
}

Scale check_b_scale(const Check& check, const ProductChecker& product, const Tensor& scale,
                    bool n_first) {
  check.dtype("b_scale", scale, DType::float32);
  if (scale.numel() == 1) return one_for_all(scale);
  const auto as_given = [&](std::int64_t along_n, std::int64_t along_k) {
    return n_first ? std::array{along_n, along_k} : std::array{along_k, along_n};
  };
  const auto columns = as_given(product.n(), 1);
  const auto blocks = as_given(blocks_in(product.n()), blocks_in(product.k()));
  if (has_shape(scale, std::array{product.n()}))
    return {Covers::row, as_column(scale).value_or(scale)};
  if (has_shape(scale, columns)) return {Covers::row, transposed(scale, !n_first)};
  if (has_shape(scale, blocks)) return {Covers::block, transposed(scale, !n_first)};
  check.fail("b_scale", "expected one element, or one for each column as [", product.n(), "] or [",
             join(columns), "], or one for each block of 128 x 128 as [", join(blocks),
             "], got shape [", join(shape_of(scale)), "]");
}

struct ScaledProblem {
  std::optional<InvariantRows> rows;
  Multiplication product;

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    const Refusal of_rows = rows ? rows->refusal<kTier>() : Refusal();
    return of_rows ? of_rows : product.refusal<kTier>();
  }
  template <Tier kTier>
  void run(const Context& context) const {
    product.run<kTier>(context);
  }
};

struct ScaledGemm {
  using Args = ScaledGemmArgs;
  using Problem = ScaledProblem;

  static constexpr std::string_view kName = "scaled_gemm";
  static constexpr std::tuple kFields{
      field(Role::input, "a", &Args::a),
      field(Role::input, "b", &Args::b),
      field(Role::input, "a_scale", &Args::a_scale),
      field(Role::input, "b_scale", &Args::b_scale),
      field(Role::input, "bias", &Args::bias),
      field(Role::option, "activation", &Args::activation),
      field(Role::option, "transpose_b", &Args::transpose_b),
      field(Role::option, "transpose_b_scale", &Args::transpose_b_scale),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::output, "out", &Args::out),
  };
  static constexpr auto kVariants = product_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) {
    const Size columns = out.of(args.b)[args.transpose_b ? 0 : -1];
    out.add("out", out.of(args.a).with_last(columns), out.any_float(DType::bfloat16, "out_dtype"));
  }

  static Problem check(const Check& check, const Args& args) {
    if (args.a.rank < 2) check.rank("a", args.a, 2, "..., M, K");
    check.rank("b", args.b, 2, args.transpose_b ? "N, K" : "K, N");
    const ProductChecker product(check, {"a", args.a}, {"b", args.b, args.transpose_b},
                                 std::array{DType::float8_e4m3fn});
    const Scale a = check_a_scale(check, product, args.a_scale);
    const Scale b = check_b_scale(check, product, args.b_scale,
                                  args.transpose_b_scale.value_or(args.transpose_b));
    check.that(a.covers != Covers::block || b.covers != Covers::row, "b_scale",
               "expected one element or one for each block, since a_scale has blocks, got one for "
               "each column");
    const Activation activation = args.activation.value_or(Activation::identity);
    product.activation(activation, false, "gated_linear");
    product.per_column("bias", args.bias);
    product.distinct("out", args.out);

    Operands operands{.a = product.a(),
                      .b = product.b(),
                      .bias = args.bias,
                      .out = args.out,
                      .activation = activation,
                      .tiling = sm90::parse_tiling(check, args.tiling),
                      .batch_invariant = args.batch_invariant};
    if (a.covers != Covers::block && b.covers != Covers::block) {
      operands.row_scale = a.tensor;
      operands.column_scale = transposed(b.tensor, b.covers == Covers::row);
    } else if (product.k() > 0) {
      operands.a_block_scale = a.tensor;
      operands.b_block_scale = b.tensor;
    }
    return {args.batch_invariant ? std::optional(InvariantRows("a", args.a)) : std::nullopt,
            Multiplication(operands)};
  }
};

}  // namespace
}  // namespace matmul

MERGANSER_OPERATOR(scaled_gemm, matmul::ScaledGemm);

}  // namespace merganser
