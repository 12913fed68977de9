#include <algorithm>
#include <array>
#include <tuple>

#include "delta/common/checks.h"
#include "delta/convolution/problem.h"
#include "merganser/convolution.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<ConvActivation> =
    std::to_array<std::string_view>({"silu", "swish"});

namespace delta::convolution {
namespace {

using Common = CausalConv1dCommon;

constexpr auto with_common_fields(auto... own) {
  return std::tuple{field(Role::input, "x", &Common::x),
                    field(Role::input, "weight", &Common::weight),
                    field(Role::input, "bias", &Common::bias),
                    own...,
                    field(Role::option, "activation", &Common::activation),
                    field(Role::option, "implementation", &Common::implementation)};
}

template <typename Problem>
constexpr auto variants() {
  return std::to_array<Variant<Problem>>({
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "a window of tokens in registers; fastest with rows aligned to 16 bytes",
       .refusal = nullptr,
       .launch = MERGANSER_IF_SM80(run_sm80)},
      {.name = "cpu",
       .tier = Tier::cpu,
       .summary = "the sums as written, in float32; any dtype, size and strides",
       .refusal = nullptr,
       .launch = run_cpu},
  });
}

template <int kRank>
View<kRank> check_floats(const Check& check, std::string_view name,
                         const std::optional<Tensor>& tensor,
                         const std::array<std::int64_t, kRank>& shape, std::string_view axes) {
  if (!tensor) return {};
  check.shape(name, *tensor, shape, axes);
  check.dtype(name, *tensor, kFloatTypes);
  return View<kRank>(*tensor);
}

View<3> check_states(const Check& check, std::string_view name, const std::optional<Tensor>& tensor,
                     const WholeSequences& p) {
  return check_floats<3>(check, name, tensor, {p.sequences, p.taps - 1, p.channels}, "N, W - 1, D");
}

Sizes state_sizes(const auto& args, const Outputs& out) {
  return {sequences_of(args.x, args.cu_seqlens, out), (out.of(args.weight)[1] - 1).at_least(0),
          out.of(args.x)[2]};
}

// All but the initial states.
Inputs check_inputs(const Check& check, const Common& args) {
  check.rank("x", args.x, 3, "B, T, D");
  check.dtype("x", args.x, kFloatTypes);
  const auto batches = args.x.shape[0];
  const auto tokens = args.x.shape[1];
  const auto channels = args.x.shape[2];
  check.that(std::max({batches, tokens, channels}) <= kMaxCount && batches * tokens <= kMaxCount,
             "x", "expected at most 2^30 tokens and 2^30 channels, got ", batches, " x ", tokens,
             " and ", channels);
  check.rank("weight", args.weight, 2, "D, W");
  const auto taps = args.weight.shape[1];
  check.that(taps >= 2 && taps <= kMaxTaps, "weight", "expected a width W from 2 to ", kMaxTaps,
             ", got ", taps);
  return {.x = View<3>(args.x),
          .weight = check_floats<2>(check, "weight", args.weight, {channels, taps}, "D, W"),
          .bias = check_floats<1>(check, "bias", args.bias, {channels}, "D"),
          .initial_state = {},
          .batches = static_cast<int>(batches),
          .tokens = static_cast<int>(tokens),
          .channels = static_cast<int>(channels),
          .taps = static_cast<int>(taps),
          .silu = args.activation.has_value()};
}

WholeSequences check_sequences(const Check& check, const auto& args) {
  WholeSequences p{check_inputs(check, args), View<1>(args.cu_seqlens), 0};
  p.sequences = check_packing(check, args.cu_seqlens, p.batches, p.tokens).rows;
  p.initial_state = check_states(check, "initial_state", args.initial_state, p);
  return p;
}

void check_boundaries(const Check& check, const auto& args, const Context& context) {
  if (args.cu_seqlens) check.boundaries("cu_seqlens", *args.cu_seqlens, args.x.shape[1], context);
}

struct Forward {
  using Args = CausalConv1dArgs;
  using Problem = ForwardProblem;

  static constexpr std::string_view kName = "causal_conv1d";
  static constexpr auto kFields = with_common_fields(
      field(Role::input, "initial_state", &Args::initial_state),
      field(Role::input, "cu_seqlens", &Args::cu_seqlens), field(Role::output, "out", &Args::out),
      field(Role::output, "final_state", &Args::final_state));
  static constexpr auto kVariants = variants<Problem>();

  static void outputs(const Args& args, Outputs& out) {
    out.like("out", args.x);
    out.add("final_state", state_sizes(args, out), args.x.dtype, "N, W - 1, D");
  }

  static Problem check(const Check& check, const Args& args) {
    return {check_sequences(check, args), View<3>(args.out), View<3>(args.final_state)};
  }

  static constexpr auto check_contents = check_boundaries<Args>;
};

struct Backward {
  using Args = CausalConv1dBackwardArgs;
  using Problem = BackwardProblem;

  static constexpr std::string_view kName = "causal_conv1d_backward";
  static constexpr auto kFields =
      with_common_fields(field(Role::input, "initial_state", &Args::initial_state),
                         field(Role::input, "cu_seqlens", &Args::cu_seqlens),
                         field(Role::input, "grad_out", &Args::grad_out),
                         field(Role::input, "grad_final_state", &Args::grad_final_state),
                         field(Role::output, "grad_x", &Args::grad_x),
                         field(Role::output, "grad_weight", &Args::grad_weight),
                         field(Role::output, "grad_bias", &Args::grad_bias),
                         field(Role::output, "grad_initial_state", &Args::grad_initial_state));
  static constexpr auto kVariants = variants<Problem>();

  static void outputs(const Args& args, Outputs& out) {
    out.like("grad_x", args.x);
    out.add("grad_weight", out.of(args.weight), out.any_float(args.weight.dtype));
    out.add_if(args.bias.has_value(), "grad_bias", out.of(args.weight).leading(),
               out.any_float(args.bias.value_or(args.weight).dtype));
    out.add_if(args.initial_state.has_value(), "grad_initial_state", state_sizes(args, out),
               out.any_float(args.initial_state.value_or(args.x).dtype));
  }

  static Problem check(const Check& check, const Args& args) {
    const WholeSequences p = check_sequences(check, args);
    check.dtype("grad_out", args.grad_out, args.x.dtype);
    return {p,
            check_floats<3>(check, "grad_out", args.grad_out, {p.batches, p.tokens, p.channels},
                            "B, T, D"),
            check_states(check, "grad_final_state", args.grad_final_state, p),
            View<3>(args.grad_x),
            View<2>(args.grad_weight),
            View<1>(args.grad_bias),
            View<3>(args.grad_initial_state)};
  }

  static constexpr auto check_contents = check_boundaries<Args>;

  static std::size_t workspace_size(const Problem& problem) { return partials_bytes(problem); }
};

// Gives the pool's columns, of which the call needs so many for drafts.
int check_pool(const Check& check, const Tensor& state, const Inputs& p, int drafts) {
  check.rank("state", state, 3, "slots, W - 1, D");
  const auto slots = state.shape[0];
  check.that(slots <= kMaxCount, "state", "expected at most 2^30 slots, got ", slots);
  const int columns = check_history(check, "state", state, slots, p.taps, p.channels, drafts);
  check.dtype("state", state, kFloatTypes);
  return columns;
}

struct Prefill {
  using Args = CausalConv1dPrefillArgs;
  using Problem = PrefillProblem;

  static constexpr std::string_view kName = "causal_conv1d_prefill";
  static constexpr auto kFields = with_common_fields(
      field(Role::updated, "state", &Args::state),
      field(Role::input, "cu_seqlens", &Args::cu_seqlens),
      field(Role::input, "state_indices", &Args::state_indices),
      field(Role::input, "write_indices", &Args::write_indices),
      field(Role::input, "checkpoint_indices", &Args::checkpoint_indices),
      field(Role::input, "checkpoint_offsets", &Args::checkpoint_offsets),
      field(Role::output, "out", &Args::out), field(Role::option, "null_slot", &Args::null_slot));
  static constexpr auto kVariants = variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static Problem check(const Check& check, const Args& args) {
    Inputs p = check_inputs(check, args);
    const Packing packing = check_packing(check, args.cu_seqlens, p.batches, p.tokens);
    check_pool(check, args.state, p, 0);
    p.initial_state = View<3>(args.state);
    const auto count = args.state.shape[0];
    return {p,
            View<3>(args.out),
            {.slots = check_prefill_slots(check, args.state_indices, args.write_indices,
                                          args.null_slot, packing.rows, count),
             .checkpoints = check_offset_checkpoints(check, args.checkpoint_indices,
                                                     args.checkpoint_offsets, packing.rows),
             .packing = packing,
             .rows = packing.rows,
             .count = count}};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_boundaries(check, args, context);
    check_prefill_contents(check, args, context, [&] { return Prefill::check(check, args).slots; });
  }
};

struct Decode {
  using Args = CausalConv1dDecodeArgs;
  using Problem = Ragged<DecodeProblem>;

  static constexpr std::string_view kName = "causal_conv1d_decode";
  static constexpr auto kFields =
      std::tuple_cat(with_common_fields(field(Role::updated, "state", &Args::state),
                                        field(Role::input, "state_indices", &Args::state_indices),
                                        field(Role::output, "out", &Args::out),
                                        field(Role::option, "null_slot", &Args::null_slot)),
                     std::tuple{field(Role::input, "num_accepted", &Args::num_accepted),
                                field(Role::input, "cu_seqlens", &Args::cu_seqlens)});
  static constexpr auto kVariants = variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static Problem check(const Check& check, const Args& args) {
    Inputs p = check_inputs(check, args);
    View<3> out(args.out);
    const Packing packing = check_packing(check, args.cu_seqlens, p.batches, p.tokens);
    const int drafts = args.num_accepted && !packing.packed ? std::max(p.tokens - 1, 0) : 0;
    const int columns = check_pool(check, args.state, p, drafts);
    const int most_accepted = columns - p.taps + 2;
    const auto slots = args.state.shape[0];
    p.initial_state = View<3>(args.state);
    if (packing.packed) {
      p.batches = packing.rows;
      if (args.num_accepted) p.tokens = std::min(p.tokens, most_accepted);
      overlap_batches(p.x);
      overlap_batches(out);
    }
    const std::string_view rows = packing.packed ? "N" : "B";
    check.operand("num_accepted", args.num_accepted, {p.batches}, rows, kIndexTypes);
    check.operand("state_indices", args.state_indices, {p.batches}, rows, kIndexTypes);
    if (!args.state_indices) {
      check.that(slots >= p.batches, "state", "expected a slot for each of ", p.batches,
                 " rows, got ", slots);
      check.that(!args.null_slot, "null_slot", "expected none with no state_indices, got ",
                 args.null_slot.value_or(0));
    }
    const View<2> indices = broadcast_view<2>(args.state_indices);
    const DecodeProblem dense{p,
                              out,
                              {.read = indices,
                               .write = indices,
                               .accepted = View<1>(args.num_accepted),
                               .count = slots,
                               .null_slot = args.null_slot.value_or(kNoSlot),
                               .rows = p.batches,
                               .tokens = p.tokens,
                               .most_accepted = most_accepted,
                               .writes_every_token = false,
                               .writes_where_it_reads = true,
                               .needs_first_column = false},
                              columns,
                              args.num_accepted.has_value()};
    return {dense, packing};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_boundaries(check, args, context);
    SlotCheck contents(check, context);
    const View<2> indices = broadcast_view<2>(contents.fetch_slots(
        "state_indices", args.state_indices, args.state.shape[0], args.null_slot));
    const View<1> accepted(contents.fetch(args.num_accepted));
    if (!contents.has_contents() || args.x.shape[1] == 0) return;

    RaggedSlots slots = Decode::check(check, args).slot_uses();
    slots.read = slots.write = indices;
    slots.accepted = accepted;
    slots.packing.cu_seqlens = View<1>(contents.fetch(args.cu_seqlens));
    contents.counts(slots);
    contents.conflicts(slots, "state_indices", "row");
  }
};

}  // namespace
}  // namespace delta::convolution

MERGANSER_OPERATOR(causal_conv1d, delta::convolution::Forward);
MERGANSER_OPERATOR_WITH_WORKSPACE(causal_conv1d_backward, delta::convolution::Backward);
MERGANSER_OPERATOR(causal_conv1d_prefill, delta::convolution::Prefill);
MERGANSER_OPERATOR(causal_conv1d_decode, delta::convolution::Decode);

}  // namespace merganser
