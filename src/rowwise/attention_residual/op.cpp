#include <array>
#include <tuple>

#include "core/operator.h"
#include "core/option_checks.h"
#include "merganser/streams.h"
#include "rowwise/attention_residual/problem.h"
#include "rowwise/common/streams.h"

namespace merganser {
namespace rowwise::residual {
namespace {

using Common = AttentionResidualCommon;

constexpr std::string_view kAxes = "..., S, D";

constexpr std::tuple kCommonFields{
    field(Role::input, "sources", &Common::sources),
    field(Role::input, "weight", &Common::weight),
    field(Role::option, "eps", &Common::eps),
    field(Role::option, "implementation", &Common::implementation),
};

template <typename Problem>
Refusal gpu_refusal(const Problem& p) {
  if (p.columns > kMaxColumns)
    return concat("needs a D of at most ", kMaxColumns, ", got ", p.columns);
  if (p.count > kMaxSources)
    return concat("needs at most ", kMaxSources, " sources, got ", p.count);
  return {};
}

Inputs check_inputs(const Check& check, const StreamChecker& checker, const Common& args) {
  check.operand("weight", args.weight, {checker.columns()}, "D", kFloatTypes);
  return {.sources = checker.view<3>("sources", args.sources),
          .weight = View<1>(args.weight),
          .tokens = checker.tokens(),
          .count = checker.streams(),
          .columns = checker.columns(),
          .eps = check_not_negative(check, "eps", args.eps)};
}

struct Forward {
  using Args = AttentionResidualArgs;
  using Problem = residual::Problem;

  static constexpr std::string_view kName = "attention_residual";
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{field(Role::output, "x", &Args::x)});
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a block to a token, with an online softmax", gpu_refusal<Problem>,
       MERGANSER_IF_SM80(forward_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, forward_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes sources = out.of(args.sources);
    out.add("x", sources.leading(2, {sources[-1]}), args.sources.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker(check, "sources", args.sources, kAxes);
    return {check_inputs(check, checker, args), checker.view<2>("x", args.x)};
  }
};

struct Backward {
  using Args = AttentionResidualBackwardArgs;
  using Problem = BackwardProblem;

  static constexpr std::string_view kName = "attention_residual_backward";
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{
                                        field(Role::input, "grad_x", &Args::grad_x),
                                        field(Role::output, "grad_sources", &Args::grad_sources),
                                        field(Role::output, "grad_weight", &Args::grad_weight),
                                    });
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "resident blocks that each take many tokens", gpu_refusal<Problem>,
       MERGANSER_IF_SM80(backward_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, backward_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.like("grad_sources", args.sources);
    out.like("grad_weight", args.weight);
  }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker(check, "sources", args.sources, kAxes);
    checker.operand("grad_x", args.grad_x, {checker.columns()}, "..., D", args.sources.dtype);
    return {check_inputs(check, checker, args), checker.view<2>("grad_x", args.grad_x),
            checker.view<3>("grad_sources", args.grad_sources), View<1>(args.grad_weight)};
  }

  static std::size_t workspace_size(const Problem& p) {
    return sizeof(float) * p.blocks() * p.columns;
  }
};

}  // namespace
}  // namespace rowwise::residual

MERGANSER_OPERATOR(attention_residual, rowwise::residual::Forward);
MERGANSER_OPERATOR_WITH_WORKSPACE(attention_residual_backward, rowwise::residual::Backward);

}  // namespace merganser
