#include "attention/dense/checks.h"
#include "core/operator.h"
#include "merganser/attention.h"

namespace merganser {
namespace attention::dense {
namespace {

Refusal sm80_refusal(const ForwardProblem& problem) {
  return tensor_core_refusal(problem, {{"out", problem.out}});
}

Refusal sm90_refusal(const ForwardProblem& problem) {
  if (Refusal refusal = sm80_refusal(problem)) return refusal;
  const Masks& masks = problem.masks;
  if (masks.is_packed() && masks.blocks) return "takes packed sequences or a mask, not both";
  if (masks.batches == 0 || masks.queries == 0) return {};
  if (tma_can_address(problem.q) &&
      (masks.keys == 0 || (tma_can_address(problem.k) && tma_can_address(problem.v))))
    return {};
  return "needs the strides of q, k and v to be positive and under 2^40 bytes";
}

struct Attention {
  using Args = AttentionArgs;
  using Problem = ForwardProblem;

  static constexpr std::string_view kName = "attention";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields,
      std::tuple{field(Role::output, "out", &Args::out), field(Role::output, "lse", &Args::lse)});
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with the softmax under the products",
       sm90_refusal, MERGANSER_IF_SM90(sm90::run)},
      {"sm80", Tier::sm80, "mma.sync, with every option", sm80_refusal,
       MERGANSER_IF_SM80(sm80::run)},
      {"cpu", Tier::cpu, "a query at a time", nullptr, cpu_tier::run},
  });

  static constexpr auto outputs = forward_outputs;

  static Problem check(const Check& check, const Args& args) {
    return {checked_inputs(check, args), View<4>(args.out), view_of_lse(args.lse)};
  }

  static constexpr auto check_contents = dense::check_contents;

  // The sm90 tier's tile counter.
  static std::size_t workspace_size(const Problem& /*problem*/) { return 16; }
};

const Registration kForward(Contract<Attention>::describe);
}  // namespace
}  // namespace attention::dense

void api::attention(const AttentionArgs& args, const Context& context) {
  Contract<attention::dense::Attention>::run(args, context);
}

std::size_t attention_workspace_size(const AttentionArgs& args) {
  return Contract<attention::dense::Attention>::workspace_size(args);
}

}  // namespace merganser
