#include "merganser/attention.h"

#include <algorithm>

#include "attention/dense/checks.h"
#include "core/operator.h"

namespace merganser {
namespace attention::dense {
namespace {

constexpr std::tuple kCommonFields{
    field(Role::input, "q", &AttentionCommon::q),
    field(Role::input, "k", &AttentionCommon::k),
    field(Role::input, "v", &AttentionCommon::v),
    field(Role::input, "bias", &AttentionCommon::bias),
    field(Role::input, "sinks", &AttentionCommon::sinks),
    field(Role::input, "cu_seqlens_q", &AttentionCommon::cu_seqlens_q),
    field(Role::input, "cu_seqlens_k", &AttentionCommon::cu_seqlens_k),
    field(Role::input, "segment_ids_q", &AttentionCommon::segment_ids_q),
    field(Role::input, "segment_ids_k", &AttentionCommon::segment_ids_k),
    field(Role::input, "mask_lists", &AttentionCommon::mask_lists),
    field(Role::input, "mask_entries", &AttentionCommon::mask_entries),
    field(Role::input, "mask_bitmaps", &AttentionCommon::mask_bitmaps),
    field(Role::option, "scale", &AttentionCommon::scale),
    field(Role::option, "softcap", &AttentionCommon::softcap),
    field(Role::option, "causal", &AttentionCommon::causal),
    field(Role::option, "window_left", &AttentionCommon::window_left),
    field(Role::option, "window_right", &AttentionCommon::window_right),
    field(Role::option, "implementation", &AttentionCommon::implementation),
};

constexpr auto kNoRefusal = [](const auto& /*problem*/) { return Refusal(); };

struct Attention {
  using Args = AttentionArgs;
  using Problem = ForwardProblem;

  static constexpr std::string_view kName = "attention";
  static constexpr auto kFields = std::tuple_cat(
      kCommonFields,
      std::tuple{field(Role::output, "out", &Args::out), field(Role::output, "lse", &Args::lse)});
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with the softmax under the products",
       hopper::refusal, MERGANSER_IF_SM90(hopper::run)},
      {"sm80", Tier::sm80, "mma.sync, with every option", portable::refusal,
       MERGANSER_IF_SM80(portable::run)},
      {"cpu", Tier::cpu, "a query at a time", kNoRefusal, cpu_tier::run},
  });

  static Problem check(const Args& args) { return checked(Check(kName), args); }

  static void check_contents(const Args& args, const Context& context) {
    dense::check_contents(Check(kName), args, context);
  }

  static std::size_t workspace_size([[maybe_unused]] const Problem& problem) {
    return std::max({
        std::size_t{0},  // the CPU's
        hopper::workspace_size(problem),
        portable::workspace_size(problem),
    });
  }
};

struct AttentionBackward {
  using Args = AttentionBackwardArgs;
  using Problem = BackwardProblem;

  static constexpr std::string_view kName = "attention_backward";
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{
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
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with blocks that own keys", hopper::refusal,
       MERGANSER_IF_SM90(hopper::run)},
      {"sm80", Tier::sm80, "mma.sync: one kernel for keys, one for queries", portable::refusal,
       MERGANSER_IF_SM80(portable::run)},
      {"cpu", Tier::cpu, "a query at a time, then a key at a time", kNoRefusal, cpu_tier::run},
  });

  static Problem check(const Args& args) { return checked(Check(kName), args); }

  static void check_contents(const Args& args, const Context& context) {
    dense::check_contents(Check(kName), args, context);
  }

  static std::size_t workspace_size([[maybe_unused]] const Problem& problem) {
    return std::max({
        std::size_t{0},  // the CPU's
        hopper::workspace_size(problem),
        portable::workspace_size(problem),
    });
  }
};

const Registration kForward(Contract<Attention>::describe);
const Registration kBackward(Contract<AttentionBackward>::describe);

}  // namespace
}  // namespace attention::dense

void api::attention(const AttentionArgs& args, const Context& context) {
  Contract<attention::dense::Attention>::run(args, context);
}

std::size_t attention_workspace_size(const AttentionArgs& args) {
  return Contract<attention::dense::Attention>::workspace_size(args);
}

void attention_backward(const AttentionBackwardArgs& args, const Context& context) {
  Contract<attention::dense::AttentionBackward>::run(args, context);
}

std::size_t attention_backward_workspace_size(const AttentionBackwardArgs& args) {
  return Contract<attention::dense::AttentionBackward>::workspace_size(args);
}

}  // namespace merganser
