#include "core/loss_options.h"
#include "core/operator.h"
#include "gemm/common/axes.h"
#include "gemm/common/variants.h"
#include "gemm/loss/passes.h"
#include "merganser/linear_cross_entropy.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<HeadLayout> = std::to_array<std::string_view>({"vd", "dv"});

namespace matmul::loss {
namespace {

using Common = LinearCrossEntropyCommon;

constexpr std::int64_t kMaxClasses = std::int64_t{1} << 30;
// The most that the logits' gradient may take, for a front end to keep it whole.
constexpr std::int64_t kKeptBytes = std::int64_t{1} << 31;

constexpr auto common_fields(Role saved) {
  const std::tuple own{
      field(Role::input, "x", &Common::x),
      field(Role::input, "weight", &Common::weight),
      field(Role::input, "target", &Common::target),
      field(Role::input, "class_weight", &Common::class_weight),
      field(saved, "logit_gradient", &Common::logit_gradient),
      field(saved, "row_scale", &Common::row_scale),
      field(saved, "early_grad_x", &Common::early_grad_x),
      field(saved, "early_grad_weight", &Common::early_grad_weight),
      field(Role::option, "weight_layout", &Common::weight_layout),
      field(Role::option, "chunk_size", &Common::chunk_size),
  };
  return std::tuple_cat(own, loss_option_fields<Common>());
}

// These choose the way to train, for a pass follows from the ones that it is given. The backward
// pass takes them as inputs, with the loss's gradient for the loss.
void forward_outputs(const Common& args, Outputs& out, std::string_view loss) {
  constexpr int kPadding = padded_classes(1);
  const Sizes x = out.of(args.x);
  const Sizes weight = out.of(args.weight);
  const Size tokens = x.leading().numel();
  const Size columns =
      weight[args.weight_layout == HeadLayout::vd ? 0 : 1].blocks_of(kPadding) * kPadding;
  Size fits = tokens * columns * size_of(args.x.dtype) <= kKeptBytes;
  if (args.chunk_size) fits = fits * (tokens <= out.of(*args.chunk_size));
  const bool reduces = args.reduction != Reduction::none;
  const Size keeps = out.wants({"x", "weight"}) ? fits : 0;
  const auto early = [&](std::string_view input) {
    return reduces && out.wants({input}) ? fits <= 0 : 0;
  };
  out.add(loss, reduces ? Sizes() : x.leading(), DType::float32);
  out.add_if(keeps, "logit_gradient", {tokens, columns}, args.x.dtype);
  out.add_if(keeps, "row_scale", {tokens}, DType::float32);
  out.add_if(early("x"), "early_grad_x", x, DType::float32);
  out.add_if(early("weight"), "early_grad_weight", weight, DType::float32);
}

// Checks operands against x and the weight, and gives their views.
class Operands {
 public:
  Operands(const Check& check, const Common& args) : check_(check), args_(args) {
    check.that(args.x.rank > 0, "x", "expected at least one axis, got a scalar");
    check.dtype("x", args.x, kFloatTypes);
    width_ = args.x.shape[args.x.rank - 1];
    for (const std::int64_t size : leading_shape()) tokens_ *= size;
    check.that(std::max(tokens_, width_) <= Product::kMaxExtent, "x", "expected at most ",
               Product::kMaxExtent, " tokens and columns, got ", std::max(tokens_, width_));
    check.rank("weight", args.weight, 2, weight_axes());
    classes_ = args.weight.shape[classes_first() ? 0 : 1];
    check.that(classes_ > 0 && classes_ <= kMaxClasses, "weight",
               "expected from 1 to 2^30 classes, got ", classes_);
  }

  [[nodiscard]] Problem problem() const {
    check_.that(args_.chunk_size.value_or(1) > 0, "chunk_size", "expected at least 1, got ",
                args_.chunk_size.value_or(1));
    check_loss_options(check_, args_);
    check_.shape("target", args_.target, leading_shape(), "...");
    check_.dtype("target", args_.target, kIndexTypes);
    const auto shape =
        classes_first() ? std::array{classes_, width_} : std::array{width_, classes_};
    check_.shape("weight", args_.weight, shape, weight_axes());
    check_.dtype("weight", args_.weight, args_.x.dtype);
    const Labels labels{.tokens = static_cast<int>(tokens_),
                        .classes = static_cast<int>(classes_),
                        .target = of_tokens("target", args_.target),
                        .class_weight = class_weight(),
                        .ignore_index = args_.ignore_index,
                        .reduction = args_.reduction,
                        .smoothing = static_cast<float>(args_.label_smoothing),
                        .softcap = static_cast<float>(args_.softcap.value_or(0)),
                        .z_loss = static_cast<float>(args_.z_loss)};
    return {.labels = labels,
            .width = static_cast<int>(width_),
            .x = like_x("x", args_.x),
            .weight = like_weight(args_.weight),
            .chunk_size = args_.chunk_size,
            .kept = kept()};
  }

  // The loss or its gradient.
  [[nodiscard]] PerToken loss(std::string_view name, const Tensor& tensor) const {
    if (args_.reduction == Reduction::none) return of_tokens(name, tensor);
    PerToken scalar;
    scalar.data = tensor.data;
    return scalar;
  }

  [[nodiscard]] Gradients gradients(std::string_view name_of_x, const std::optional<Tensor>& of_x,
                                    const std::optional<Tensor>& of_weight) const {
    Gradients result;
    if (of_x) result.x = like_x(name_of_x, *of_x);
    if (of_weight) result.weight = like_weight(*of_weight);
    return result;
  }

  [[nodiscard]] Gradients early_gradients() const {
    const Gradients early = gradients("early_grad_x", args_.early_grad_x, args_.early_grad_weight);
    if (!early.any()) return early;
    const std::string_view name = early.x ? "early_grad_x" : "early_grad_weight";
    check_.that(args_.reduction != Reduction::none, name, "expected a sum or a mean, got none");
    check_.that(!args_.logit_gradient, name, "expected either it or logit_gradient, got both");
    return early;
  }

 private:
  [[nodiscard]] bool classes_first() const { return args_.weight_layout == HeadLayout::vd; }
  [[nodiscard]] std::string_view weight_axes() const { return classes_first() ? "V, D" : "D, V"; }
  [[nodiscard]] std::span<const std::int64_t> leading_shape() const {
    return shape_of(args_.x).first(args_.x.rank - 1);
  }

  // The stride between tokens.
  [[nodiscard]] std::int64_t merged(std::string_view name, const Tensor& tensor) const {
    return check_.merged_stride(name, tensor, args_.x.rank - 1);
  }

  [[nodiscard]] PerToken of_tokens(std::string_view name, const Tensor& tensor) const {
    PerToken view;
    view.data = tensor.data;
    view.dtype = tensor.dtype;
    view.stride[0] = merged(name, tensor);
    return view;
  }

  [[nodiscard]] Matrix like_x(std::string_view name, const Tensor& tensor) const {
    return matrix_at(tensor.data, tensor.dtype, merged(name, tensor),
                     tensor.strides[tensor.rank - 1]);
  }

  [[nodiscard]] Matrix like_weight(const Tensor& tensor) const {
    const View<2> view(tensor);
    const Matrix matrix = matrix_at(view.data, view.dtype, view.stride[0], view.stride[1]);
    return classes_first() ? matrix : transposed(matrix);
  }

  [[nodiscard]] Matrix class_weight() const {
    if (!args_.class_weight) return {};
    const Tensor& tensor = *args_.class_weight;
    check_.operand("class_weight", tensor, {classes_}, "V", kFloatTypes);
    return matrix_at(tensor.data, tensor.dtype, 0, tensor.strides[0]);
  }

  [[nodiscard]] std::optional<Kept> kept() const {
    if (!args_.logit_gradient && !args_.row_scale) return {};
    if (!args_.logit_gradient || !args_.row_scale)
      check_.fail("row_scale", "expected it and logit_gradient together, got one alone");
    const Tensor& gradient = *args_.logit_gradient;
    const std::int64_t columns = gradient.shape[1];
    const Matrix matrix = matrix_at(gradient.data, gradient.dtype, columns, gradient.strides[1]);
    check_.that(tokens_ == 0 ||
                    (matrix.rows_aligned(16) && (tokens_ == 1 || gradient.strides[0] == columns)),
                "logit_gradient",
                "expected contiguous memory at a multiple of 16 bytes, got strides [",
                gradient.strides[0], ", ", gradient.strides[1], "] at ", gradient.data);
    return Kept{matrix, PerToken(*args_.row_scale)};
  }

  const Check& check_;
  const Common& args_;
  std::int64_t tokens_ = 1;
  std::int64_t width_ = 0;
  std::int64_t classes_ = 0;
};

struct Pass {
  using Problem = loss::Problem;

  static constexpr auto kVariants = product_variants<Problem>();
  static std::size_t workspace_size(const Problem& p) { return Scratch(p, nullptr).bytes(); }
};

struct Forward : Pass {
  using Args = LinearCrossEntropyArgs;

  static constexpr std::string_view kName = "linear_cross_entropy";
  static constexpr auto kFields = std::tuple_cat(
      common_fields(Role::output), std::tuple{field(Role::output, "loss", &Args::loss)});

  static void outputs(const Args& args, Outputs& out) { forward_outputs(args, out, "loss"); }

  static Problem check(const Check& check, const Args& args) {
    const Operands operands(check, args);
    Problem problem = operands.problem();
    problem.loss = operands.loss("loss", args.loss);
    problem.gradients = operands.early_gradients();
    return problem;
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    const std::int64_t classes = args.weight.shape[args.weight_layout == HeadLayout::vd ? 0 : 1];
    check.indices("target", args.target, classes, args.ignore_index, context);
  }
};

struct Backward : Pass {
  using Args = LinearCrossEntropyBackwardArgs;

  static constexpr std::string_view kName = "linear_cross_entropy_backward";
  static constexpr auto kFields =
      std::tuple_cat(common_fields(Role::input),
                     std::tuple{field(Role::input, "grad_loss", &Args::grad_loss),
                                field(Role::output, "grad_x", &Args::grad_x),
                                field(Role::output, "grad_weight", &Args::grad_weight)});

  static void outputs(const Args& args, Outputs& out) {
    forward_outputs(args, out, "grad_loss");
    out.add_if(out.wants({"x"}), "grad_x", out.of(args.x), args.x.dtype);
    out.add_if(out.wants({"weight"}), "grad_weight", out.of(args.weight), args.x.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    const Operands operands(check, args);
    Problem p = operands.problem();
    p.backward = true;
    p.grad_loss = operands.loss("grad_loss", args.grad_loss);
    p.gradients = operands.gradients("grad_x", args.grad_x, args.grad_weight);
    p.early = operands.early_gradients();
    if (!p.early.any()) return p;
    check.that(p.early.x || !p.gradients.x, "early_grad_x", "expected it for grad_x, got None");
    check.that(p.early.weight || !p.gradients.weight, "early_grad_weight",
               "expected it for grad_weight, got None");
    return p;
  }
};

}  // namespace
}  // namespace matmul::loss

MERGANSER_OPERATOR_WITH_WORKSPACE(linear_cross_entropy, matmul::loss::Forward);
MERGANSER_OPERATOR_WITH_WORKSPACE(linear_cross_entropy_backward, matmul::loss::Backward);

}  // namespace merganser
