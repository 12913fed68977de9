#include "core/operator.h"
#include "merganser/routing.h"
#include "moe/routing/checker.h"

namespace merganser {
namespace routing {
namespace {

using Slots = SlotChecker::Slots;

template <typename Problem>
constexpr auto variants_of(std::string_view on_gpu, std::string_view on_cpu) {
  return std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, on_gpu, nullptr, MERGANSER_IF_SM80(run_on_gpu)},
      {"cpu", Tier::cpu, on_cpu, nullptr, run_on_cpu},
  });
}

struct SortByExpert {
  using Args = SortByExpertArgs;
  using Problem = ExpertSortProblem;

  static constexpr std::string_view kName = "sort_by_expert";
  static constexpr std::tuple kFields{
      field(Role::input, "expert_ids", &Args::expert_ids),
      field(Role::option, "num_experts", &Args::num_experts),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "token_of_row", &Args::token_of_row),
      field(Role::output, "row_of_slot", &Args::row_of_slot),
      field(Role::output, "group_sizes", &Args::group_sizes),
  };
  static constexpr auto kVariants =
      variants_of<Problem>("a counting sort, in one launch up to 4096 slots", "a counting sort");

  static void outputs(const Args& args, Outputs& out) {
    const Sizes slots = out.of(args.expert_ids);
    out.add("token_of_row", {slots.numel()}, DType::int32);
    out.add("row_of_slot", slots, DType::int32);
    out.add("group_sizes", {out.of(args.num_experts)}, DType::int32);
  }

  static Problem check(const Check& check, const Args& args) {
    const SlotChecker checker(check, "expert_ids", args.expert_ids, Slots::last_axis);
    check.that(args.num_experts >= 0 && args.num_experts <= kMaxSortedExperts, "num_experts",
               "expected a number from 0 to ", kMaxSortedExperts, ", got ", args.num_experts);
    return {.tokens = checker.tokens(),
            .k = checker.k(),
            .experts = static_cast<int>(args.num_experts),
            .expert_ids = checker.indices(),
            .token_of_row = View<1>(args.token_of_row),
            .row_of_slot = checker.flat("row_of_slot", args.row_of_slot),
            .group_sizes = View<1>(args.group_sizes)};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_below(check, "expert_ids", args.expert_ids, args.num_experts, context);
  }

  static std::size_t workspace_size(const Problem& p) { return routing::workspace_size(p); }
};

struct GatherRows {
  using Args = GatherRowsArgs;
  using Problem = GatherProblem;

  static constexpr std::string_view kName = "gather_rows";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "indices", &Args::indices),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };
  static constexpr auto kVariants =
      variants_of<Problem>("a slice of the columns at a time, kept in L2", "a row at a time");

  static void outputs(const Args& args, Outputs& out) {
    out.add("out", out.of(args.indices).leading(0, {out.of(args.x)[-1]}), args.x.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    SlotChecker checker(check, "indices", args.indices, Slots::one);
    check.rank("x", args.x, 2, "N, D");
    return {.slots = checker.tokens(),
            .rows = checker.count("x", args.x.shape[0]),
            .columns = checker.columns("x", args.x),
            .x = checker.named_rows("x", args.x, args.x.shape[0]),
            .indices = checker.indices(),
            .out = checker.matrix("out", args.out, checker.tokens())};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_below(check, "indices", args.indices, args.x.shape[0], context);
  }
};

struct ScatterRows {
  using Args = ScatterRowsArgs;
  using Problem = ScatterProblem;

  static constexpr std::string_view kName = "scatter_rows";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "indices", &Args::indices),
      field(Role::option, "num_rows", &Args::num_rows),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };
  static constexpr auto kVariants =
      variants_of<Problem>("a radix sort of the indices, then sums by warps", "a row at a time");

  static void outputs(const Args& args, Outputs& out) {
    out.add("out", {out.of(args.num_rows), out.of(args.x)[-1]}, args.x.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    SlotChecker checker(check, "indices", args.indices, Slots::one);
    return {.tokens = checker.tokens(),
            .k = 1,
            .rows = checker.count("num_rows", args.num_rows),
            .columns = checker.columns("x", args.x),
            .x = checker.token_rows("x", args.x),
            .row_of_slot = checker.indices(),
            .out = checker.matrix("out", args.out, static_cast<int>(args.num_rows))};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_below(check, "indices", args.indices, args.num_rows, context);
  }

  static std::size_t workspace_size(const Problem& p) { return routing::workspace_size(p); }
};

constexpr std::tuple kCombineFields{
    field(Role::input, "row_of_slot", &CombineRowsCommon::row_of_slot),
    field(Role::input, "weights", &CombineRowsCommon::weights),
    field(Role::input, "token_of_row", &CombineRowsCommon::token_of_row),
    field(Role::option, "implementation", &CombineRowsCommon::implementation),
};

View<1> check_token_of_row(const Check& check, const CombineRowsCommon& args, int rows) {
  check.operand("token_of_row", args.token_of_row, {rows}, "N", kIndexTypes);
  return View<1>(args.token_of_row);
}

void check_maps(const Check& check, const CombineRowsCommon& args, std::int64_t rows,
                const Context& context) {
  check_below(check, "row_of_slot", args.row_of_slot, rows, context);
  if (args.token_of_row) check_one_to_one(check, args.row_of_slot, *args.token_of_row, context);
}

struct CombineRows {
  using Args = CombineRowsArgs;
  using Problem = CombineProblem;

  static constexpr std::string_view kName = "combine_rows";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "y", &Args::y)}, kCombineFields,
                     std::tuple{field(Role::output, "out", &Args::out)});
  static constexpr auto kVariants =
      variants_of<Problem>("a warp for some columns of a token", "a token at a time");

  static void outputs(const Args& args, Outputs& out) {
    out.add("out", out.of(args.row_of_slot).with_last(out.of(args.y)[-1]), args.y.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    SlotChecker checker(check, "row_of_slot", args.row_of_slot, Slots::last_axis);
    check.rank("y", args.y, 2, "N, D");
    const int rows = checker.count("y", args.y.shape[0]);
    // Only the backward pass reads it, but the mistake is made here.
    check_token_of_row(check, args, rows);
    return {.tokens = checker.tokens(),
            .k = checker.k(),
            .rows = rows,
            .columns = checker.columns("y", args.y),
            .y = checker.named_rows("y", args.y, rows),
            .row_of_slot = checker.indices(),
            .weights = checker.per_slot("weights", args.weights, kFloatTypes),
            .out = checker.matrix("out", args.out, checker.tokens())};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_maps(check, args, args.y.shape[0], context);
  }
};

struct CombineRowsBackward {
  using Args = CombineRowsBackwardArgs;
  using Problem = CombineBackwardProblem;

  static constexpr std::string_view kName = "combine_rows_backward";
  static constexpr auto kFields =
      std::tuple_cat(std::tuple{field(Role::input, "grad_out", &Args::grad_out),
                                field(Role::input, "y", &Args::y)},
                     kCombineFields,
                     std::tuple{field(Role::option, "num_rows", &Args::num_rows),
                                field(Role::output, "grad_y", &Args::grad_y),
                                field(Role::output, "grad_weights", &Args::grad_weights)});
  static constexpr auto kVariants = variants_of<Problem>(
      "a warp for a slot, and a scatter if token_of_row is absent", "a slot at a time");

  static void outputs(const Args& args, Outputs& out) {
    const Tensor weights = args.weights.value_or(args.row_of_slot);
    out.add_if(out.wants({"y"}), "grad_y", {out.of(args.num_rows), out.of(args.grad_out)[-1]},
               args.grad_out.dtype);
    out.add_if(args.weights && out.wants({"weights"}), "grad_weights", out.of(weights),
               out.any_float(weights.dtype));
  }

  static Problem check(const Check& check, const Args& args) {
    SlotChecker checker(check, "row_of_slot", args.row_of_slot, Slots::last_axis);
    const int rows = checker.count("num_rows", args.num_rows);
    check.that(args.y || !args.grad_weights, "y", "expected it for grad_weights, got none");
    return {.tokens = checker.tokens(),
            .k = checker.k(),
            .rows = rows,
            .columns = checker.columns("grad_out", args.grad_out),
            .grad_out = checker.token_rows("grad_out", args.grad_out),
            .y = checker.named_rows("y", args.y, rows),
            .row_of_slot = checker.indices(),
            .weights = checker.per_slot("weights", args.weights, kFloatTypes),
            .token_of_row = check_token_of_row(check, args, rows),
            .grad_y = checker.matrix("grad_y", args.grad_y, rows),
            .grad_weights = checker.flat("grad_weights", args.grad_weights),
            .scatters = args.grad_y && !args.token_of_row};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_maps(check, args, args.num_rows, context);
  }

  static std::size_t workspace_size(const Problem& p) { return routing::workspace_size(p); }
};

}  // namespace
}  // namespace routing

MERGANSER_OPERATOR_WITH_WORKSPACE(sort_by_expert, routing::SortByExpert);
MERGANSER_OPERATOR(gather_rows, routing::GatherRows);
MERGANSER_OPERATOR_WITH_WORKSPACE(scatter_rows, routing::ScatterRows);
MERGANSER_OPERATOR(combine_rows, routing::CombineRows);
MERGANSER_OPERATOR_WITH_WORKSPACE(combine_rows_backward, routing::CombineRowsBackward);

}  // namespace merganser
