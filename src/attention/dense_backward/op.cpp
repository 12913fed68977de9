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

  static void outputs(const Args& args, Outputs& out) {
    dense::forward_outputs(args, out);
    out.like("grad_q", args.q);
    out.like("grad_k", args.k);
    out.like("grad_v", args.v);
    if (args.bias)
      out.add_if(out.wants({"bias"}), "grad_bias", out.of(*args.bias), args.bias->dtype);
    if (args.sinks)
      out.add_if(out.wants({"sinks"}), "grad_sinks", out.of(*args.sinks), args.sinks->dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    Problem problem;
    static_cast<Inputs&>(problem) = dense::checked_inputs(check, args);
    check_like(check, "grad_out", args.grad_out, args.out, "B, Tq, H, DV");
    if (args.grad_lse) check_like(check, "grad_lse", *args.grad_lse, args.lse, "B, Tq, H");
    problem.out = View<4>(args.out);
    problem.grad_out = View<4>(args.grad_out);
    problem.lse = dense::view_of_lse(args.lse);
    problem.grad_lse = dense::view_of_lse(args.grad_lse);
    problem.grad_q = View<4>(args.grad_q);
    problem.grad_k = View<4>(args.grad_k);
    problem.grad_v = View<4>(args.grad_v);
    if (args.grad_bias) problem.grad_bias = dense::broadcast(*args.grad_bias);
    problem.grad_sinks = View<1>(args.grad_sinks);
    problem.deterministic = args.deterministic;
    return problem;
  }

  static constexpr auto check_contents = dense::check_contents;

  // The largest of the tiers'. They look at shapes and options only, never at pointers or strides:
  // while JAX traces, every view is null and so looks absent.
  static std::size_t workspace_size(const Problem& problem) {
    return std::max(sm90::make_plan(problem, nullptr).bytes,
                    RowTerms::bytes(problem, sm80::kTermsHeight));
  }
};

}  // namespace
}  // namespace attention::dense_backward

MERGANSER_OPERATOR_WITH_WORKSPACE(attention_backward, attention::dense_backward::AttentionBackward);

}  // namespace merganser
