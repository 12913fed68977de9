#include "core/loss_options.h"
#include "core/operator.h"
#include "rowwise/common/variants.h"
#include "rowwise/cross_entropy/problem.h"

namespace merganser {
namespace rowwise {
namespace {

using Common = CrossEntropyCommon;

constexpr auto common_fields(bool in_place, Role statistics) {
  const std::tuple operands{
      field(in_place ? Role::updated : Role::input, "logits", &Common::logits),
      field(Role::input, "target", &Common::target),
      field(Role::input, "weight", &Common::weight),
      field(statistics, "log_sum_exp", &Common::log_sum_exp),
      field(statistics, "row_weight", &Common::row_weight),
      field(statistics, "divisors", &Common::divisors),
  };
  return std::tuple_cat(operands, loss_option_fields<Common>());
}

// The backward passes take them as inputs, with the loss's gradient for the loss.
void forward_outputs(const Common& args, Outputs& out, std::string_view loss) {
  const Sizes rows = out.of(args.logits).leading();
  out.add(loss, args.reduction == Reduction::none ? rows : Sizes(), DType::float32);
  out.add("log_sum_exp", rows, DType::float32);
  out.add("row_weight", rows, DType::float32);
  out.add("divisors", {2}, DType::float32);
}

LossInputs check_common(const Check& check, const RowChecker& checker, const Common& args) {
  check.that(checker.shape().columns > 0, "logits", "expected at least one class, got 0");
  check_loss_options(check, args);
  if (args.weight) check.rank("weight", *args.weight, 1, "N");

  return {.shape = checker.shape(),
          .logits = checker.rows("logits", args.logits),
          .target = checker.per_row("target", args.target, kIndexTypes),
          .weight = checker.weights("weight", args.weight),
          .log_sum_exp = checker.per_row("log_sum_exp", args.log_sum_exp),
          .row_weight = checker.per_row("row_weight", args.row_weight),
          .divisors = View<1>(args.divisors),
          .ignore_index = args.ignore_index,
          .reduction = args.reduction,
          .smoothing = static_cast<float>(args.label_smoothing),
          .softcap = static_cast<float>(args.softcap.value_or(0)),
          .z_loss = static_cast<float>(args.z_loss)};
}

// The loss or its gradient.
Rows view_of_loss(const RowChecker& checker, const Common& args, std::string_view name,
                  const Tensor& loss) {
  if (args.reduction == Reduction::none) return checker.per_row(name, loss);
  Rows scalar;
  scalar.data = loss.data;
  return scalar;
}

// Training in place finds the gradient along with the loss. In float16 it would underflow before a
// scaled loss could lift it, so there it waits for the backward pass.
bool has_early_gradient(const Common& args) { return args.logits.dtype != DType::float16; }

template <bool kInPlace>
struct CrossEntropy {
  using Args = CrossEntropyArgs;
  using Problem = LossProblem;

  static constexpr std::string_view kName = kInPlace ? "cross_entropy_in_place" : "cross_entropy";
  static constexpr auto kFields = std::tuple_cat(
      common_fields(kInPlace, Role::output), std::tuple{field(Role::output, "loss", &Args::loss)});
  static constexpr auto kVariants = row_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { forward_outputs(args, out, "loss"); }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "logits", args.logits);
    return {check_common(check, checker, args), view_of_loss(checker, args, "loss", args.loss),
            kInPlace && has_early_gradient(args)};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check.indices("target", args.target, args.logits.shape[args.logits.rank - 1], args.ignore_index,
                  context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return LossWorkspace(problem).carver.size();
  }
};

struct CrossEntropyBackward {
  using Args = CrossEntropyBackwardArgs;
  using Problem = LossBackwardProblem;

  static constexpr std::string_view kName = "cross_entropy_backward";
  static constexpr auto kFields =
      std::tuple_cat(common_fields(false, Role::input),
                     std::tuple{field(Role::input, "grad_loss", &Args::grad_loss),
                                field(Role::output, "grad_logits", &Args::grad_logits)});
  static constexpr auto kVariants = row_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) {
    forward_outputs(args, out, "grad_loss");
    out.like("grad_logits", args.logits);
  }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "logits", args.logits);
    return {check_common(check, checker, args),
            view_of_loss(checker, args, "grad_loss", args.grad_loss),
            checker.view("grad_logits", args.grad_logits), false};
  }
};

struct CrossEntropyInPlaceBackward {
  using Args = CrossEntropyInPlaceBackwardArgs;
  using Problem = LossBackwardProblem;

  static constexpr std::string_view kName = "cross_entropy_in_place_backward";
  static constexpr auto kFields =
      std::tuple_cat(common_fields(true, Role::input),
                     std::tuple{field(Role::input, "grad_loss", &Args::grad_loss)});
  static constexpr auto kVariants = row_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { forward_outputs(args, out, "grad_loss"); }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "logits", args.logits);
    const LossInputs inputs = check_common(check, checker, args);
    return {inputs, view_of_loss(checker, args, "grad_loss", args.grad_loss), inputs.logits,
            has_early_gradient(args)};
  }
};

}  // namespace
}  // namespace rowwise

MERGANSER_OPERATOR_WITH_WORKSPACE(cross_entropy, rowwise::CrossEntropy<false>);
MERGANSER_OPERATOR(cross_entropy_backward, rowwise::CrossEntropyBackward);
MERGANSER_OPERATOR(cross_entropy_in_place, rowwise::CrossEntropy<true>);
MERGANSER_OPERATOR(cross_entropy_in_place_backward, rowwise::CrossEntropyInPlaceBackward);

}  // namespace merganser
