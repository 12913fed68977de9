#include "delta/kda/definition.h"
#include "delta/kda/schedule.h"

namespace merganser {
namespace delta::kda {
namespace {

template <Rule kRule>
struct Forward {
  using Args = KdaArgs;
  using Problem = KdaProblem;

  static constexpr std::string_view kName = kRule == Rule::kda ? "kda" : "gated_delta_rule";
  static constexpr auto kFields =
      std::tuple_cat(kSequenceFields<Args>,
                     std::tuple{field(Role::option, "batch_invariant", &Args::batch_invariant),
                                field(Role::output, "out", &Args::out),
                                field(Role::output, "final_state", &Args::final_state)});
  static constexpr auto kVariants = kForwardVariants;

  static Problem check(const Args& args) {
    const Check check(kName);
    Problem problem = check_sequences(check, args, kRule);
    problem.out = check_like_values(check, "out", args.out, problem);
    check.dtype("final_state", args.final_state, DType::float32);
    problem.final_state = check_states(check, "final_state", args.final_state, problem.sequences,
                                       args.state_layout, problem);
    problem.batch_invariant = args.batch_invariant;
    return problem;
  }

  static void check_contents(const Args& args, const Context& context) {
    check_boundaries(Check(kName), args, context);
  }

  static std::size_t workspace_size(const Problem& problem) { return kda::workspace_size(problem); }
};

const Registration kKda(Contract<Forward<Rule::kda>>::describe);
const Registration kGatedDelta(Contract<Forward<Rule::gated_delta>>::describe);

}  // namespace
}  // namespace delta::kda

void kda(const KdaArgs& args, const Context& context) {
  Contract<delta::kda::Forward<delta::Rule::kda>>::run(args, context);
}

std::size_t kda_workspace_size(const KdaArgs& args) {
  return Contract<delta::kda::Forward<delta::Rule::kda>>::workspace_size(args);
}

void gated_delta_rule(const KdaArgs& args, const Context& context) {
  Contract<delta::kda::Forward<delta::Rule::gated_delta>>::run(args, context);
}

std::size_t gated_delta_rule_workspace_size(const KdaArgs& args) {
  return Contract<delta::kda::Forward<delta::Rule::gated_delta>>::workspace_size(args);
}

}  // namespace merganser
