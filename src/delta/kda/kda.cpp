#include <array>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "core/operator.h"
#include "delta/kda/problem.h"
#include "delta/kda/schedule.h"
#include "merganser/delta.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Gate> =
    std::to_array<std::string_view>({"log", "softplus", "bounded"});
template <>
inline constexpr auto kEnumNames<StateLayout> = std::to_array<std::string_view>({"kv", "vk"});

namespace delta {
namespace {

constexpr Check kCheck("kda");

// Token positions and work items are 32-bit in the kernels; offsets are 64-bit.
constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;

void check_tokens(const KdaArgs& args) {
  kCheck.rank("q", args.q, 4, "B, T, H, K");
  kCheck.rank("v", args.v, 4, "B, T, HV, V");
  const auto batches = args.q.shape[0];
  const auto tokens = args.q.shape[1];
  const auto key_heads = args.q.shape[2];
  const auto key_size = args.q.shape[3];
  const auto heads = args.v.shape[2];
  const auto value_size = args.v.shape[3];
  kCheck.shape("k", args.k, {batches, tokens, key_heads, key_size}, "B, T, H, K");
  kCheck.shape("v", args.v, {batches, tokens, heads, value_size}, "B, T, HV, V");
  kCheck.that(key_heads == 0 ? heads == 0 : heads % key_heads == 0, "v",
              "expected a multiple of q's ", key_heads, " heads, got ", heads);
  kCheck.shape("g", args.g, {batches, tokens, heads, key_size}, "B, T, HV, K");
  kCheck.shape("beta", args.beta, {batches, tokens, heads}, "B, T, HV");
  kCheck.shape("out", args.out, {batches, tokens, heads, value_size}, "B, T, HV, V");
  kCheck.that(key_size > 0, "q", "expected a head size of at least 1, got 0");
  kCheck.that(value_size > 0, "v", "expected a head size of at least 1, got 0");
  for (const auto size : {batches, tokens, key_heads, key_size, heads, value_size}) {
    kCheck.that(size <= kMaxCount, "q and v", "expected no axis longer than 2^30, got ", size);
  }

  kCheck.dtype("q", args.q, kFloatTypes);
  kCheck.dtype("k", args.k, args.q.dtype);
  kCheck.dtype("v", args.v, args.q.dtype);
  kCheck.dtype("out", args.out, args.q.dtype);
  kCheck.dtype("g", args.g, kFloatTypes);
  kCheck.dtype("beta", args.beta, kFloatTypes);
}

void check_gate(const KdaArgs& args) {
  if (args.gate == Gate::log) {
    constexpr auto kUnused = "gate 'log' takes none; choose gate 'softplus' or 'bounded'";
    kCheck.that(!args.a_log, "a_log", kUnused);
    kCheck.that(!args.dt_bias, "dt_bias", kUnused);
    return;
  }
  if (!args.a_log) kCheck.fail("a_log", "gates 'softplus' and 'bounded' need it, got none");
  kCheck.shape("a_log", *args.a_log, {args.g.shape[2]}, "HV");
  kCheck.dtype("a_log", *args.a_log, kFloatTypes);
  if (args.dt_bias) {
    kCheck.shape("dt_bias", *args.dt_bias, {args.g.shape[2], args.g.shape[3]}, "HV, K");
    kCheck.dtype("dt_bias", *args.dt_bias, kFloatTypes);
  }
  kCheck.that(args.gate != Gate::bounded ||
                  (std::isfinite(static_cast<float>(args.lower_bound)) && args.lower_bound <= 0),
              "lower_bound", "expected a finite number of at most 0, got ", args.lower_bound);
}

std::int64_t count_sequences(const KdaArgs& args) {
  if (!args.cu_seqlens) return args.q.shape[0];
  kCheck.rank("cu_seqlens", *args.cu_seqlens, 1, "N + 1");
  kCheck.dtype("cu_seqlens", *args.cu_seqlens, kIndexTypes);
  kCheck.that(args.cu_seqlens->shape[0] > 0, "cu_seqlens", "expected at least one entry, got 0");
  kCheck.that(args.q.shape[0] == 1, "cu_seqlens", "expected a batch of 1 beside it, got ",
              args.q.shape[0]);
  return args.cu_seqlens->shape[0] - 1;
}

View<4> checked_state(std::string_view name, const Tensor& state, std::int64_t sequences,
                      const KdaArgs& args) {
  const auto heads = args.v.shape[2];
  const auto key_size = args.q.shape[3];
  const auto value_size = args.v.shape[3];
  if (args.state_layout == StateLayout::vk) {
    kCheck.shape(name, state, {sequences, heads, value_size, key_size}, "N, HV, V, K");
    return View<4>(state);
  }
  kCheck.shape(name, state, {sequences, heads, key_size, value_size}, "N, HV, K, V");
  View<4> view(state);
  std::swap(view.stride[2], view.stride[3]);
  return view;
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

  static constexpr std::tuple kFields{
      field(Role::input, "q", &Args::q),
      field(Role::input, "k", &Args::k),
      field(Role::input, "v", &Args::v),
      field(Role::input, "g", &Args::g),
      field(Role::input, "beta", &Args::beta),
      field(Role::input, "a_log", &Args::a_log),
      field(Role::input, "dt_bias", &Args::dt_bias),
      field(Role::input, "initial_state", &Args::initial_state),
      field(Role::input, "cu_seqlens", &Args::cu_seqlens),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "gate", &Args::gate),
      field(Role::option, "lower_bound", &Args::lower_bound),
      field(Role::option, "l2norm", &Args::l2norm),
      field(Role::option, "beta_sigmoid", &Args::beta_sigmoid),
      field(Role::option, "state_layout", &Args::state_layout),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
      field(Role::output, "final_state", &Args::final_state),
  };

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
    check_tokens(args);
    check_gate(args);
    const std::int64_t sequences = count_sequences(args);
    kCheck.that(sequences <= kMaxCount / std::max<std::int64_t>(args.v.shape[2], 1), "final_state",
                "expected at most 2^30 states, got ", sequences, " x ", args.v.shape[2]);
    kCheck.dtype("final_state", args.final_state, DType::float32);
    View<4> initial_state;
    if (args.initial_state) {
      kCheck.dtype("initial_state", *args.initial_state, kFloatTypes);
      initial_state = checked_state("initial_state", *args.initial_state, sequences, args);
    }
    const auto scale = static_cast<float>(args.scale.value_or(1 / std::sqrt(args.q.shape[3])));
    kCheck.that(std::isfinite(scale), "scale", "expected a finite number, got ", scale);

    const auto size = [](const Tensor& tensor, int axis) {
      return static_cast<int>(tensor.shape[axis]);
    };
    return {.q = View<4>(args.q),
            .k = View<4>(args.k),
            .v = View<4>(args.v),
            .g = View<4>(args.g),
            .out = View<4>(args.out),
            .beta = View<3>(args.beta),
            .a_log = View<1>(args.a_log),
            .dt_bias = View<2>(args.dt_bias),
            .initial_state = initial_state,
            .final_state = checked_state("final_state", args.final_state, sequences, args),
            .cu_seqlens = View<1>(args.cu_seqlens),
            .packed = args.cu_seqlens.has_value(),
            .batches = size(args.q, 0),
            .tokens = size(args.q, 1),
            .sequences = static_cast<int>(sequences),
            .heads = size(args.v, 2),
            .key_heads = size(args.q, 2),
            .key_size = size(args.q, 3),
            .value_size = size(args.v, 3),
            .scale = scale,
            .lower_bound = static_cast<float>(args.lower_bound),
            .gate = args.gate,
            .l2norm = args.l2norm,
            .beta_sigmoid = args.beta_sigmoid};
  }

  static void check_contents(const Args& args, const Context& context) {
    if (args.cu_seqlens)
      kCheck.boundaries("cu_seqlens", *args.cu_seqlens, args.q.shape[1], context);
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
