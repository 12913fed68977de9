#include <cmath>

#include "core/operator.h"
#include "rowwise/cross_entropy/problem.h"
#include "rowwise/variants.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Reduction> =
    std::to_array<std::string_view>({"none", "sum", "mean"});

namespace rowwise {
namespace {

using Common = CrossEntropyCommon;
constexpr std::array kFloat32{DType::float32};

constexpr auto common_fields(Role statistics) {
  return std::tuple{
      field(Role::input, "logits", &Common::logits),
      field(Role::input, "target", &Common::target),
      field(Role::input, "weight", &Common::weight),
      field(statistics, "log_sum_exp", &Common::log_sum_exp),
      field(statistics, "row_weight", &Common::row_weight),
      field(statistics, "divisors", &Common::divisors),
      field(Role::option, "ignore_index", &Common::ignore_index),
      field(Role::option, "reduction", &Common::reduction),
      field(Role::option, "label_smoothing", &Common::label_smoothing),
      field(Role::option, "softcap", &Common::softcap),
      field(Role::option, "z_loss", &Common::z_loss),
      field(Role::option, "implementation", &Common::implementation),
  };
}

CrossEntropyProblem check_common(const Check& check, const RowChecker& checker, const Common& args,
                                 std::string_view loss_name, const Tensor& loss) {
  check.that(checker.shape().columns > 0, "logits", "expected at least one class, got 0");
  check.that(args.label_smoothing >= 0 && args.label_smoothing <= 1, "label_smoothing",
             "expected a number from 0 to 1, got ", args.label_smoothing);
  const auto softcap = static_cast<float>(args.softcap.value_or(0));
  check.that(!args.softcap || (softcap > 0 && std::isfinite(softcap)), "softcap",
             "expected a finite number above 0, got ", softcap);
  check.that(args.z_loss >= 0 && std::isfinite(args.z_loss), "z_loss",
             "expected a finite number of at least 0, got ", args.z_loss);
  if (args.weight) check.rank("weight", *args.weight, 1, "N");
  check.shape("divisors", args.divisors, {2}, "2");
  check.dtype("divisors", args.divisors, DType::float32);

  CrossEntropyProblem problem{
      .shape = checker.shape(),
      .logits = checker.rows("logits", args.logits),
      .target = checker.per_row("target", args.target, kIndexTypes),
      .weight = checker.weights("weight", args.weight),
      .log_sum_exp = checker.per_row("log_sum_exp", args.log_sum_exp, kFloat32),
      .row_weight = checker.per_row("row_weight", args.row_weight, kFloat32),
      .divisors = View<1>(args.divisors),
      .loss = {},
      .grad_logits = {},
      .ignore_index = args.ignore_index,
      .reduction = args.reduction,
      .smoothing = static_cast<float>(args.label_smoothing),
      .softcap = softcap,
      .z_loss = static_cast<float>(args.z_loss)};
  if (args.reduction == Reduction::none) {
    problem.loss = checker.per_row(loss_name, loss, kFloat32);
  } else {
    check.rank(loss_name, loss, 0, "");
    check.dtype(loss_name, loss, DType::float32);
    problem.loss.data = loss.data;
  }
  return problem;
}

struct CrossEntropy {
  using Args = CrossEntropyArgs;
  using Problem = CrossEntropyProblem;

  static constexpr std::string_view kName = "cross_entropy";
  static constexpr auto kFields = std::tuple_cat(
      common_fields(Role::output), std::tuple{field(Role::output, "loss", &Args::loss)});
  static constexpr auto kVariants =
      row_variants<Problem>(MERGANSER_IF_SM90(cross_entropy_gpu<Tier::sm90>),
                            MERGANSER_IF_SM80(cross_entropy_gpu<Tier::sm80>), cross_entropy_cpu);

  static Problem check(const Args& args) {
    const Check check(kName);
    return check_common(check, RowChecker(check, "logits", args.logits), args, "loss", args.loss);
  }

  // The rows' losses, until they are summed.
  static std::size_t workspace_size(const Problem& problem) {
    return problem.reduction == Reduction::none ? 0 : sizeof(float) * problem.shape.rows;
  }
};

struct CrossEntropyBackward {
  using Args = CrossEntropyBackwardArgs;
  using Problem = CrossEntropyProblem;

  static constexpr std::string_view kName = "cross_entropy_backward";
  static constexpr auto kFields =
      std::tuple_cat(common_fields(Role::input),
                     std::tuple{field(Role::input, "grad_loss", &Args::grad_loss),
                                field(Role::output, "grad_logits", &Args::grad_logits)});
  static constexpr auto kVariants = row_variants<Problem>(
      MERGANSER_IF_SM90(cross_entropy_backward_gpu), MERGANSER_IF_SM80(cross_entropy_backward_gpu),
      cross_entropy_backward_cpu);

  static Problem check(const Args& args) {
    const Check check(kName);
    const RowChecker checker(check, "logits", args.logits);
    Problem problem = check_common(check, checker, args, "grad_loss", args.grad_loss);
    check.dtype("grad_logits", args.grad_logits, args.logits.dtype);
    problem.grad_logits = checker.rows("grad_logits", args.grad_logits);
    return problem;
  }
};

const Registration kForward(Contract<CrossEntropy>::describe);
const Registration kBackward(Contract<CrossEntropyBackward>::describe);

}  // namespace
}  // namespace rowwise

void cross_entropy(const CrossEntropyArgs& args, const Context& context) {
  Contract<rowwise::CrossEntropy>::run(args, context);
}

std::size_t cross_entropy_workspace_size(const CrossEntropyArgs& args) {
  return Contract<rowwise::CrossEntropy>::workspace_size(args);
}

void cross_entropy_backward(const CrossEntropyBackwardArgs& args, const Context& context) {
  Contract<rowwise::CrossEntropyBackward>::run(args, context);
}

}  // namespace merganser
