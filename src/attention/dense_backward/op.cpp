#include <algorithm>

#include "attention/dense/checks.h"
#include "attention/dense_backward/problem.h"
#include "attention/dense_backward/sm90/plan.h"
#include "core/operator.h"
#include "merganser/attention.h"

namespace merganser {
namespace attention::dense_backward {
namespace {

void check_like(const Check& check, std::string_view name, const Tensor& tensor,
                const Tensor& model, std::string_view axes) {
  check.shape(name, tensor, std::span(model.shape.data(), model.rank), axes);
  check.dtype(name, tensor, model.dtype);
}

BackwardProblem checked(const Check& check, const AttentionBackwardArgs& args) {
  BackwardProblem problem;
  static_cast<Inputs&>(problem) = dense::checked_inputs(check, args);
  problem.out = dense::checked_out(check, "out", args.out, args);
  problem.grad_out = dense::checked_out(check, "grad_out", args.grad_out, args);
  problem.lse = dense::checked_lse(check, "lse", args.lse, args);
  problem.grad_lse = dense::checked_lse(check, "grad_lse", args.grad_lse, args);
  check_like(check, "grad_q", args.grad_q, args.q, "B, Tq, H, D");
  check_like(check, "grad_k", args.grad_k, args.k, "B, Tk, HK, D");
  check_like(check, "grad_v", args.grad_v, args.v, "B, Tk, HK, DV");
  problem.grad_q = View<4>(args.grad_q);
  problem.grad_k = View<4>(args.grad_k);
  problem.grad_v = View<4>(args.grad_v);
  if (args.grad_bias) {
    if (!args.bias) check.fail("bias", "expected it for grad_bias, got none");
    check_like(check, "grad_bias", *args.grad_bias, *args.bias, "as bias");
    problem.grad_bias = dense::broadcast(*args.grad_bias);
  }
  if (args.grad_sinks) {
    if (!args.sinks) check.fail("sinks", "expected it for grad_sinks, got none");
    check_like(check, "grad_sinks", *args.grad_sinks, *args.sinks, "H");
    problem.grad_sinks = View<1>(*args.grad_sinks);
  }
  problem.deterministic = args.deterministic;
  return problem;
}

Refusal sm80_refusal(const BackwardProblem& problem) {
  return dense::tensor_core_refusal(problem, {{"out", problem.out},
                                              {"grad_out", problem.grad_out},
                                              {"grad_q", problem.grad_q},
                                              {"grad_k", problem.grad_k},
                                              {"grad_v", problem.grad_v}});
}

Refusal sm90_refusal(const BackwardProblem& problem) {
  if (Refusal refusal = sm80_refusal(problem)) return refusal;
  for (const View<4>& view : {problem.q, problem.k, problem.v, problem.grad_out}) {
    if (view && !tma_can_address(view))
      return "needs the strides of q, k, v and grad_out to lie in [0, 2^40) bytes";
  }
  return {};
}

struct AttentionBackward {
  using Args = AttentionBackwardArgs;
  using Problem = BackwardProblem;

  static constexpr std::string_view kName = "attention_backward";
  static constexpr auto kFields = std::tuple_cat(
      dense::kCommonFields, std::tuple{
                                field(Role::input, "out", &Args::out),
                                field(Role::input, "lse", &Args::lse),
                                field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "grad_lse", &Args::grad_lse),
                                field(Role::option, "deterministic", &Args::deterministic),
                                field(Role::output, "grad_q", &Args::grad_q),
                                field(Role::output, "grad_k", &Args::grad_k),
                                field(Role::output, "grad_v", &Args::grad_v),
                                field(Role::output, "grad_bias", &Args::grad_bias),
                                field(Role::output, "grad_sinks", &Args::grad_sinks),
                            });
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with blocks that own keys", sm90_refusal,
       MERGANSER_IF_SM90(sm90::run)},
      {"sm80", Tier::sm80, "mma.sync: one kernel for keys, one for queries", sm80_refusal,
       MERGANSER_IF_SM80(sm80::run)},
      {"cpu", Tier::cpu, "a query at a time, then a key at a time", nullptr, cpu_tier::run},
  });

  static Problem check(const Args& args) { return checked(Check(kName), args); }

  static void check_contents(const Args& args, const Context& context) {
    dense::check_contents(Check(kName), args, context);
  }

  // The largest of the tiers'. They look at shapes and options only, never at pointers or strides:
  // while JAX traces, every view is null and so looks absent.
  static std::size_t workspace_size(const Problem& problem) {
    return std::max(sm90::make_plan(problem, nullptr).bytes,
                    RowTerms::bytes(problem, sm80::kTermsHeight));
  }
};

const Registration kBackward(Contract<AttentionBackward>::describe);

}  // namespace
}  // namespace attention::dense_backward

void attention_backward(const AttentionBackwardArgs& args, const Context& context) {
  Contract<attention::dense_backward::AttentionBackward>::run(args, context);
}

std::size_t attention_backward_workspace_size(const AttentionBackwardArgs& args) {
  return Contract<attention::dense_backward::AttentionBackward>::workspace_size(args);
}

}  // namespace merganser
