#include <array>
#include <limits>
#include <tuple>
#include <utility>

#include "delta/checks.h"
#include "delta/kda/problem.h"
#include "delta/kda/schedule.h"
#include "merganser/delta.h"

namespace merganser {

namespace delta {
namespace {

std::int64_t count_sequences(const Check& check, const KdaArgs& args) {
  if (!args.cu_seqlens) return args.q.shape[0];
  check.rank("cu_seqlens", *args.cu_seqlens, 1, "N + 1");
  check.dtype("cu_seqlens", *args.cu_seqlens, kIndexTypes);
  check.that(args.cu_seqlens->shape[0] > 0, "cu_seqlens", "expected at least one entry, got 0");
  check.that(args.q.shape[0] == 1, "cu_seqlens", "expected a batch of 1 beside it, got ",
             args.q.shape[0]);
  return args.cu_seqlens->shape[0] - 1;
}

Refusal portable_refusal(const KdaProblem& problem) {
  if (problem.q.dtype == DType::float32) return "needs q, k and v in bfloat16 or float16";
  if (problem.key_size > 256 || problem.value_size > 256) {
    return concat("needs head sizes of at most 256, got K = ", problem.key_size,
                  " and V = ", problem.value_size);
  }
  return {};
}

Refusal hopper_refusal(const KdaProblem& problem) {
  if (problem.key_size != 128 || problem.value_size != 128) {
    return concat("needs K = V = 128, got ", problem.key_size, " and ", problem.value_size);
  }
  if (Refusal refusal = portable_refusal(problem)) return refusal;
  if (problem.tokens == 0 || problem.batches == 0 || problem.heads == 0) return {};
  for (const auto& [name, view] : {std::pair{"q", &problem.q},
                                   {"k", &problem.k},
                                   {"v", &problem.v},
                                   {"g", &problem.g},
                                   {"out", &problem.out}}) {
    if (!tma_can_address(*view)) {
      return concat("needs contiguous rows of ", name, " at multiples of 16 bytes, got address ",
                    view->data, " and strides [", join(view->stride), "]");
    }
  }
  if (problem.out.stride[1] > std::numeric_limits<int>::max()) {
    return "needs the tokens of out less than 4 GiB apart";
  }
  return {};
}

struct Kda {
  using Args = KdaArgs;
  using Problem = KdaProblem;

  static constexpr std::string_view kName = "kda";

  static constexpr auto kFields =
      std::tuple_cat(kTokenFields<Args>,
                     std::tuple{field(Role::input, "initial_state", &Args::initial_state),
                                field(Role::input, "cu_seqlens", &Args::cu_seqlens)},
                     kOptionFields<Args>,
                     std::tuple{field(Role::output, "out", &Args::out),
                                field(Role::output, "final_state", &Args::final_state)});

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm90",
       .tier = Tier::sm90,
       .summary = "fused TMA and wgmma kernel; 16-bit, K = V = 128, rows aligned to 16 bytes",
       .refusal = hopper_refusal,
       .launch = MERGANSER_IF_SM90(kda_sm90)},
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "portable tensor-core kernel; 16-bit, K and V up to 256, any strides",
       .refusal = portable_refusal,
       .launch = MERGANSER_IF_SM80(kda_sm80)},
      {.name = "cpu",
       .tier = Tier::cpu,
       .summary = "the recurrence, token by token in float32; any dtype, size and strides",
       .refusal = [](const Problem&) { return Refusal(); },
       .launch = kda_cpu},
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    const Tokens tokens = check_tokens(check, TokenArgs::of(args), Rule::kda);
    const std::int64_t sequences = count_sequences(check, args);
    check.that(sequences <= kMaxCount / std::max(tokens.heads, 1), "final_state",
               "expected at most 2^30 states, got ", sequences, " x ", tokens.heads);
    check.dtype("final_state", args.final_state, DType::float32);
    const auto states = [&](std::string_view name, const std::optional<Tensor>& tensor) {
      return tensor ? check_states(check, name, *tensor, sequences, args.state_layout, tokens)
                    : View<4>();
    };
    return {tokens,
            check_like_values(check, "out", args.out, tokens),
            states("initial_state", args.initial_state),
            states("final_state", args.final_state),
            View<1>(args.cu_seqlens),
            args.cu_seqlens.has_value(),
            static_cast<int>(sequences)};
  }

  static void check_contents(const Args& args, const Context& context) {
    if (args.cu_seqlens)
      Check(kName).boundaries("cu_seqlens", *args.cu_seqlens, args.q.shape[1], context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return delta::workspace_size(problem);
  }
};

const Registration kRegistration(Contract<Kda>::describe);

}  // namespace
}  // namespace delta

void kda(const KdaArgs& args, const Context& context) { Contract<delta::Kda>::run(args, context); }

std::size_t kda_workspace_size(const KdaArgs& args) {
  return Contract<delta::Kda>::workspace_size(args);
}

}  // namespace merganser
