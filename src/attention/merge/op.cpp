#include <array>
#include <tuple>

#include "attention/common/checks.h"
#include "attention/merge/problem.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {

namespace attention::merge {
namespace {

Refusal sm80_refusal(const MergeProblem& problem) {
  constexpr int kBytes = 16;
  if (problem.size % kVectorWidth != 0)
    return concat("needs a head size that is a multiple of ", kVectorWidth, ", got ", problem.size);
  for (const Refusal& refusal : {row_refusal("out_a", problem.a.out, problem.size, kBytes),
                                 row_refusal("out_b", problem.b.out, problem.size, kBytes),
                                 row_refusal("out", problem.merged.out, problem.size, kBytes)}) {
    if (refusal) return refusal;
  }
  return {};
}

struct MergeAttention {
  using Args = MergeAttentionArgs;
  using Problem = MergeProblem;

  static constexpr std::string_view kName = "merge_attention";

  static constexpr std::tuple kFields{
      field(Role::input, "out_a", &Args::out_a),
      field(Role::input, "lse_a", &Args::lse_a),
      field(Role::input, "out_b", &Args::out_b),
      field(Role::input, "lse_b", &Args::lse_b),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
      field(Role::output, "lse", &Args::lse),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "eight channels for each thread; head sizes that are multiples of 8",
       .refusal = sm80_refusal,
       .launch = MERGANSER_IF_SM80(sm80::run)},
      {.name = "cpu",
       .tier = Tier::cpu,
       .summary = "row by row; any dtype, size and strides",
       .refusal = nullptr,
       .launch = run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.like("out", args.out_a);
    out.like("lse", args.lse_a);
  }

  static Problem check(const Check& check, const Args& args) {
    check.rank("out_a", args.out_a, 4, "B, T, H, D");
    check.dtype("out_a", args.out_a, kFloatTypes);
    const auto& shape = args.out_a.shape;
    check.that(shape[3] > 0 && shape[3] <= kMaxCount, "out_a", "expected a head size from 1 to ",
               kMaxCount, ", got ", shape[3]);
    const auto checked = [&](std::string_view out_name, const Tensor& out,
                             std::string_view lse_name, const Tensor& lse) {
      check.shape(out_name, out, {shape[0], shape[1], shape[2], shape[3]}, "B, T, H, D");
      check.dtype(out_name, out, args.out_a.dtype);
      check.shape(lse_name, lse, {shape[0], shape[1], shape[2]}, "B, T, H");
      check.dtype(lse_name, lse, DType::float32);
      return Attended{View<4>(out), View<3>(lse)};
    };
    return {.a = checked("out_a", args.out_a, "lse_a", args.lse_a),
            .b = checked("out_b", args.out_b, "lse_b", args.lse_b),
            .merged = {View<4>(args.out), View<3>(args.lse)},
            .batches = shape[0],
            .tokens = shape[1],
            .heads = shape[2],
            .size = static_cast<int>(shape[3])};
  }
};

}  // namespace
}  // namespace attention::merge

MERGANSER_OPERATOR(merge_attention, attention::merge::MergeAttention);

}  // namespace merganser
