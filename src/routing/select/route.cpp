#include <cmath>

#include "core/operator.h"
#include "merganser/select.h"
#include "routing/select/checker.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Scoring> = std::to_array<std::string_view>({"softmax", "sigmoid"});

namespace selection {
namespace {

Weighting weighting_of(const Check& check, const auto& args) {
  const auto scale = static_cast<float>(args.scale);
  check.that(std::isfinite(scale), "scale", "expected a finite number, got ", args.scale);
  return {.scoring = args.scoring, .renormalize = args.renormalize, .scale = scale};
}

struct Route {
  using Args = RouteArgs;
  using Problem = RouteProblem;

  static constexpr std::string_view kName = "route";
  static constexpr std::tuple kFields{
      field(Role::input, "logits", &Args::logits),
      field(Role::input, "bias", &Args::bias),
      field(Role::option, "k", &Args::k),
      field(Role::option, "scoring", &Args::scoring),
      field(Role::option, "groups", &Args::groups),
      field(Role::option, "top_groups", &Args::top_groups),
      field(Role::option, "renormalize", &Args::renormalize),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "weights", &Args::weights),
      field(Role::output, "expert_ids", &Args::expert_ids),
  };

  static Refusal refusal(const Problem& p) {
    if (p.logits.shape.columns > kMaxShortColumns)
      return concat("needs at most ", kMaxShortColumns, " experts, got ", p.logits.shape.columns);
    if (p.top_groups < p.groups && p.groups > kWarpSize)
      return concat("needs at most ", kWarpSize, " groups, got ", p.groups);
    return unless_contiguous_rows({p.logits, p.bias});
  }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a warp to a token", refusal, MERGANSER_IF_SM80(launch_route)},
      {"cpu", Tier::cpu, "a token at a time", no_refusal, run_on_cpu},
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    const SelectChecker checker(check, "logits", args.logits, args.k);
    const std::int64_t experts = last_size(args.logits);
    check.that(args.groups > 0 && experts % args.groups == 0, "groups",
               "expected a divisor of the ", experts, " experts, got ", args.groups);
    check.that(args.top_groups > 0 && args.top_groups <= args.groups, "top_groups",
               "expected a number from 1 to ", args.groups, ", got ", args.top_groups);
    const std::int64_t group_size = experts / args.groups;
    check.that(args.k <= args.top_groups * group_size, "k", "expected at most the ",
               args.top_groups * group_size, " experts of top_groups, got ", args.k);
    return {.logits = checker.matrix("logits", args.logits),
            .bias = args.bias ? checker.vector("bias", *args.bias) : Matrix(),
            .weights = checker.places("weights", args.weights, DType::float32),
            .expert_ids = checker.places("expert_ids", args.expert_ids, DType::int32),
            .k = checker.k(),
            .groups = static_cast<int>(args.groups),
            .top_groups = static_cast<int>(args.top_groups),
            .group_size = static_cast<int>(group_size),
            .weighting = weighting_of(check, args)};
  }
};

struct RouteBackward {
  using Args = RouteBackwardArgs;
  using Problem = RouteBackwardProblem;

  static constexpr std::string_view kName = "route_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "logits", &Args::logits),
      field(Role::input, "expert_ids", &Args::expert_ids),
      field(Role::input, "grad_weights", &Args::grad_weights),
      field(Role::option, "scoring", &Args::scoring),
      field(Role::option, "renormalize", &Args::renormalize),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_logits", &Args::grad_logits),
  };

  static Refusal refusal(const Problem& p) {
    return unless_contiguous_rows({p.logits, p.grad_logits});
  }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a warp to a token", refusal, MERGANSER_IF_SM80(launch_route_backward)},
      {"cpu", Tier::cpu, "a token at a time", no_refusal, run_on_cpu},
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    const SelectChecker checker(check, "logits", args.logits, last_size(args.expert_ids));
    check.dtype("grad_logits", args.grad_logits, args.logits.dtype);
    return {.logits = checker.matrix("logits", args.logits),
            .grad_logits = checker.matrix("grad_logits", args.grad_logits),
            .expert_ids = checker.places("expert_ids", args.expert_ids, DType::int32),
            .grad_weights = checker.places("grad_weights", args.grad_weights, DType::float32),
            .k = checker.k(),
            .weighting = weighting_of(check, args)};
  }

  static void check_contents(const Args& args, const Context& context) {
    check_chosen(Check(kName), "expert_ids", args.expert_ids, last_size(args.logits), context);
  }
};

const Registration kForward(Contract<Route>::describe);
const Registration kBackward(Contract<RouteBackward>::describe);

}  // namespace
}  // namespace selection

void route(const RouteArgs& args, const Context& context) {
  Contract<selection::Route>::run(args, context);
}

void route_backward(const RouteBackwardArgs& args, const Context& context) {
  Contract<selection::RouteBackward>::run(args, context);
}

}  // namespace merganser
