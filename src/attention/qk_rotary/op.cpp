#include <algorithm>
#include <array>
#include <tuple>

#include "attention/append/checks.h"
#include "attention/common/checks.h"
#include "attention/qk_rotary/problem.h"
#include "core/operator.h"
#include "core/option_checks.h"
#include "merganser/qk_rotary.h"

namespace merganser {
namespace attention::qk_rotary {
namespace {

using Common = RotaryEmbeddingQkCommon;
using rotary::RotationArgs;

Refusal part_refusal(const Part& part) {
  const auto size = static_cast<int>(part.rotation.size);
  if (size > kMaxHeadSize) return concat("needs heads of at most ", kMaxHeadSize, ", got ", size);
  if (part.weight && !part.weight.rows_aligned(16))
    return "needs contiguous weights that are aligned to 16 bytes";
  Refusal refusal = rotary::slice_refusal(part.rotation);
  if (!refusal) refusal = append::vector_refusal("the heads", part.from, size);
  return refusal ? refusal : append::vector_refusal("the result", part.to, size);
}

Refusal gpu_refusal(const Problem& problem) {
  for (const Part& part : problem.parts) {
    if (Refusal refusal = part_refusal(part)) return refusal;
  }
  return {};
}

constexpr auto kBothVariants = std::to_array<Variant<Problem>>({
    {.name = "sm80",
     .tier = Tier::sm80,
     .summary = "up to a warp for a head; aligned heads of a multiple of 16, up to 512",
     .refusal = gpu_refusal,
     .launch = MERGANSER_IF_SM80(run_on_gpu)},
    {.name = "cpu",
     .tier = Tier::cpu,
     .summary = "head by head; any size and strides",
     .refusal = nullptr,
     .launch = run_on_cpu},
});

constexpr std::tuple kCommonFields{
    field(Role::input, "q", &Common::q),
    field(Role::input, "k", &Common::k),
    field(Role::input, "cos", &Common::cos),
    field(Role::input, "sin", &Common::sin),
    field(Role::input, "positions", &Common::positions),
    field(Role::input, "q_weight", &Common::q_weight),
    field(Role::input, "k_weight", &Common::k_weight),
    field(Role::option, "interleaved", &Common::interleaved),
    field(Role::option, "offset", &Common::offset),
    field(Role::option, "eps", &Common::eps),
    field(Role::option, "weight_offset", &Common::weight_offset),
    field(Role::option, "implementation", &Common::implementation),
    field(Role::output, "q_out", &Common::q_out),
};

// All but where the keys go.
Problem check_common(const Check& check, const Common& args) {
  const rotary::Rotation rotation =
      rotary::check_rotation(check, "q", args.q, RotationArgs::of(args));
  const auto& shape = args.q.shape;
  check.rank("k", args.k, 4, "B, T, HK, D");
  check.shape("k", args.k, {shape[0], shape[1], args.k.shape[2], shape[3]}, "B, T, HK, D");
  check.dtype("k", args.k, args.q.dtype);
  check_not_negative(check, "eps", args.eps);
  check.that(args.q_weight || args.k_weight || args.weight_offset == 0, "weight_offset",
             "expected 0 with no weight, got ", args.weight_offset);

  const auto part = [&](std::string_view name, const Tensor& heads,
                        const std::optional<Tensor>& weight) {
    double rows = 1;
    for (int axis = 0; axis < 3; ++axis) rows *= std::max<double>(heads.shape[axis], 1);
    check.that(rows <= kMaxCount && shape[3] <= kMaxCount, name, "expected at most ", kMaxCount,
               " heads in all, and channels in each, got shape [",
               join(std::span(heads.shape).first(4)), "]");
    check.operand(concat(name, "_weight"), weight, {shape[3]}, "D", kFloatTypes);
    return Part{View<4>(heads), View<4>(), View<1>(weight), rotation,
                static_cast<int>(heads.shape[2])};
  };
  Problem problem;
  problem.parts[Problem::kQueries] = part("q", args.q, args.q_weight);
  problem.parts[Problem::kQueries].to = View<4>(args.q_out);
  problem.parts[Problem::kKeys] = part("k", args.k, args.k_weight);
  problem.tokens = static_cast<int>(shape[0] * shape[1]);
  problem.by_tokens = Divisor(shape[1]);
  problem.eps = static_cast<float>(args.eps);
  problem.weight_offset = check_finite(check, "weight_offset", args.weight_offset);
  return problem;
}

struct Qk {
  using Args = RotaryEmbeddingQkArgs;
  using Problem = qk_rotary::Problem;

  static constexpr std::string_view kName = "rotary_embedding_qk";
  static constexpr auto kVariants = kBothVariants;
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{field(Role::output, "k_out", &Args::k_out)});

  static void outputs(const Args& args, Outputs& out) {
    out.like("q_out", args.q);
    out.like("k_out", args.k);
  }

  static Problem check(const Check& check, const Args& args) {
    Problem problem = check_common(check, args);
    problem.parts[Problem::kKeys].to = View<4>(args.k_out);
    return problem;
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    rotary::check_positions(check, RotationArgs::of(args), context);
  }
};

struct Append {
  using Args = RotaryEmbeddingAppendArgs;
  using Problem = qk_rotary::Problem;

  static constexpr std::string_view kName = "rotary_embedding_append";
  static constexpr auto kVariants = kBothVariants;
  static constexpr auto kFields =
      std::tuple_cat(kCommonFields, std::tuple{
                                        field(Role::input, "v", &Args::v),
                                        field(Role::updated, "k_cache", &Args::k_cache),
                                        field(Role::updated, "v_cache", &Args::v_cache),
                                        field(Role::input, "slot_mapping", &Args::slot_mapping),
                                        field(Role::input, "device_k_scale", &Args::device_k_scale),
                                        field(Role::input, "device_v_scale", &Args::device_v_scale),
                                        field(Role::option, "k_scale", &Args::k_scale),
                                        field(Role::option, "v_scale", &Args::v_scale),
                                    });

  static void outputs(const Args& args, Outputs& out) { out.like("q_out", args.q); }

  static Problem check(const Check& check, const Args& args) {
    Problem problem = check_common(check, args);
    append::check_keys_and_values(check, args.k, args.v, args.k_cache, args.v_cache);
    problem.mapping = append::check_slot_mapping(check, args.slot_mapping, {"k", &args.k, false},
                                                 {"k_cache", &args.k_cache, true});
    Part& keys = problem.parts[Problem::kKeys];
    keys.to = View<4>(args.k_cache);
    keys.scale = check_scale(check, "k_scale", args.k_scale, args.device_k_scale);
    Part& values = problem.parts[Problem::kValues];
    values.from = View<4>(args.v);
    values.to = View<4>(args.v_cache);
    values.rotation.size = args.v.shape[3];
    values.heads = keys.heads;
    values.scale = check_scale(check, "v_scale", args.v_scale, args.device_v_scale);
    keys.cached = values.cached = true;
    return problem;
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    rotary::check_positions(check, RotationArgs::of(args), context);
    append::check_mapped_slots(check, args.slot_mapping, args.k_cache, context);
  }
};

}  // namespace
}  // namespace attention::qk_rotary

MERGANSER_OPERATOR(rotary_embedding_qk, attention::qk_rotary::Qk);
MERGANSER_OPERATOR(rotary_embedding_append, attention::qk_rotary::Append);

}  // namespace merganser
