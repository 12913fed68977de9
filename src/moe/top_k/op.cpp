#include <cmath>

#include "core/contents.h"
#include "core/operator.h"
#include "core/row_index.h"
#include "device/cluster_limit.h"
#include "merganser/select.h"
#include "moe/top_k/checker.h"
#include "moe/top_k/config.h"

namespace merganser {

template <>
inline constexpr auto kEnumNames<Scoring> =
    std::to_array<std::string_view>({"softmax", "sigmoid", "sqrt_softplus"});

namespace topk {
namespace {

template <Tier kTier>
void run_on_gpu(const TopKProblem& p, const Context& context) {
  if (p.x.shape.empty() || p.k == 0) return;
  if (p.x.shape.columns <= kMaxShortColumns && p.k <= kWarpSize)
    return launch_short_rows(p, context);
  const int multiprocessors = device_info(context.device).multiprocessors;
  LongRowConfig config =
      choose_config(p, multiprocessors, kTier == Tier::sm90 ? kMaxClusterBlocks : 1);
  if (config.blocks > device::kSureClusterBlocks) {
    const int most = device::max_cluster_blocks(context);
    if (config.blocks > most) config = choose_config(p, multiprocessors, most);
  }
  // Hopper adds only clusters, so a group of one block runs the portable kernel there too.
  (config.blocks > 1 ? launch_long_rows<kTier> : launch_long_rows<Tier::sm80>)(p, config, context);
  if ((p.sorted && p.k > 1) || p.softmax) launch_finish(p, context);
}

struct TopK {
  using Args = TopKArgs;
  using Problem = TopKProblem;

  static constexpr std::string_view kName = "top_k";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::option, "k", &Args::k),
      field(Role::option, "sorted", &Args::sorted),
      field(Role::option, "softmax", &Args::softmax),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "values", &Args::values),
      field(Role::output, "indices", &Args::indices),
  };

  static Refusal refusal(const Problem& p) { return unless_contiguous_rows({p.x}); }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "up to 8 blocks to a row", refusal,
       MERGANSER_IF_SM90(run_on_gpu<Tier::sm90>)},
      {"sm80", Tier::sm80, "a warp or a block to a row", refusal,
       MERGANSER_IF_SM80(run_on_gpu<Tier::sm80>)},
      {"cpu", Tier::cpu, "a row at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes chosen = out.of(args.x).with_last(out.of(args.k));
    out.add("values", chosen, args.x.dtype);
    out.add("indices", chosen, DType::int32);
  }

  static Problem check(const Check& check, const Args& args) {
    const TopKChecker checker(check, "x", args.x, args.k);
    return {.x = checker.matrix("x", args.x),
            .values = checker.slots("values", args.values),
            .indices = checker.slots("indices", args.indices),
            .k = checker.k(),
            .sorted = args.sorted,
            .softmax = args.softmax};
  }
};

struct TopKBackward {
  using Args = TopKBackwardArgs;
  using Problem = TopKBackwardProblem;

  static constexpr std::string_view kName = "top_k_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "grad_values", &Args::grad_values),
      field(Role::input, "indices", &Args::indices),
      field(Role::input, "values", &Args::values),
      field(Role::option, "columns", &Args::columns),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_x", &Args::grad_x),
  };

  static Refusal refusal(const Problem& p) { return unless_contiguous_rows({p.grad_x}); }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a warp to a stretch of a row", refusal,
       MERGANSER_IF_SM80(launch_top_k_backward)},
      {"cpu", Tier::cpu, "a row at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.add("grad_x", out.of(args.grad_values).with_last(out.of(args.columns)),
            args.grad_values.dtype);
  }

  static Problem check(const Check& check, const Args& args) {
    check.that(args.columns >= 0, "columns", "expected at least 0, got ", args.columns);
    check.dtype("grad_values", args.grad_values, kFloatTypes);
    const TopKChecker checker(check, "grad_x", args.grad_x, last_size(args.grad_values));
    const DType dtype = args.grad_x.dtype;
    return {.grad_x = checker.view("grad_x", args.grad_x),
            .grad_values = checker.slots("grad_values", args.grad_values, dtype),
            .indices = checker.slots("indices", args.indices, DType::int32),
            .values = args.values ? checker.slots("values", *args.values, dtype) : SlotMatrix(),
            .k = checker.k()};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_chosen(check, "indices", args.indices, args.columns, context);
  }
};

Weighting weighting_of(const Check& check, const auto& args) {
  const auto scale = static_cast<float>(args.scale);
  check.that(std::isfinite(scale), "scale", "expected a finite number, got ", args.scale);
  return {.scoring = args.scoring, .renormalize = args.renormalize, .scale = scale};
}

ExpertTable check_table(const Check& check, const RouteArgs& args) {
  check.that(args.table.has_value() == args.token_ids.has_value(), "token_ids",
             "expected it exactly when table is given");
  if (!args.table || !args.token_ids) return {};
  check.that(!args.bias, "bias", "expected none beside a table");
  check.that(args.groups == 1, "groups", "expected 1 beside a table, got ", args.groups);
  check.rank("table", *args.table, 2, "V, k");
  const std::int64_t rows = args.table->shape[0];
  check.operand("table", args.table, {rows, args.k}, "V, k", kIndexTypes);
  const rowwise::RowChecker tokens(check, "logits", args.logits);
  return {.entries = View<2>(args.table),
          .token_ids = tokens.per_row("token_ids", *args.token_ids, kIndexTypes),
          .rows = rows};
}

struct Route {
  using Args = RouteArgs;
  using Problem = RouteProblem;

  static constexpr std::string_view kName = "route";
  static constexpr std::tuple kFields{
      field(Role::input, "logits", &Args::logits),
      field(Role::input, "bias", &Args::bias),
      field(Role::input, "table", &Args::table),
      field(Role::input, "token_ids", &Args::token_ids),
      field(Role::option, "k", &Args::k),
      field(Role::option, "scoring", &Args::scoring),
      field(Role::option, "groups", &Args::groups),
      field(Role::option, "top_groups", &Args::top_groups),
      field(Role::option, "renormalize", &Args::renormalize),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "weights", &Args::weights),
      field(Role::output, "expert_ids", &Args::expert_ids),
  };

  static Refusal refusal(const Problem& p) {
    if (p.logits.shape.columns > kMaxShortColumns)
      return concat("needs at most ", kMaxShortColumns, " experts, got ", p.logits.shape.columns);
    if (p.top_groups < p.groups && p.groups > kWarpSize)
      return concat("needs at most ", kWarpSize, " groups, got ", p.groups);
    return unless_contiguous_rows({p.logits, p.bias});
  }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a warp to a token", refusal, MERGANSER_IF_SM80(launch_route)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes chosen = out.of(args.logits).with_last(out.of(args.k));
    out.add("weights", chosen, DType::float32);
    out.add("expert_ids", chosen, DType::int32);
  }

  static Problem check(const Check& check, const Args& args) {
    const TopKChecker checker(check, "logits", args.logits, args.k);
    const std::int64_t experts = last_size(args.logits);
    check.that(args.groups > 0 && experts % args.groups == 0, "groups",
               "expected a divisor of the ", experts, " experts, got ", args.groups);
    check.that(args.top_groups > 0 && args.top_groups <= args.groups, "top_groups",
               "expected a number from 1 to ", args.groups, ", got ", args.top_groups);
    const std::int64_t group_size = experts / args.groups;
    check.that(args.k <= args.top_groups * group_size, "k", "expected at most the ",
               args.top_groups * group_size, " experts of top_groups, got ", args.k);
    return {.logits = checker.matrix("logits", args.logits),
            .bias = args.bias ? checker.vector("bias", *args.bias) : Matrix(),
            .weights = checker.slots("weights", args.weights),
            .expert_ids = checker.slots("expert_ids", args.expert_ids),
            .k = checker.k(),
            .groups = static_cast<int>(args.groups),
            .top_groups = static_cast<int>(args.top_groups),
            .group_size = static_cast<int>(group_size),
            .weighting = weighting_of(check, args),
            .table = check_table(check, args)};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    if (!args.table || !args.token_ids) return;
    const std::vector<std::int64_t> ids = entries_to_check(*args.token_ids, context);
    const std::vector<std::int64_t> entries = entries_to_check(*args.table, context);
    const std::int64_t rows = args.table->shape[0];
    const std::int64_t experts = last_size(args.logits);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      check.that(ids[i] >= 0 && ids[i] < rows, "token_ids", "expected entry ", i, " in [0, ", rows,
                 "), got ", ids[i]);
      for (const std::int64_t entry : std::span(entries).subspan(ids[i] * args.k, args.k)) {
        check.that(entry >= 0 && entry < experts, "table", "expected entries in [0, ", experts,
                   "), got ", entry, " in row ", ids[i]);
      }
    }
  }
};

struct RouteBackward {
  using Args = RouteBackwardArgs;
  using Problem = RouteBackwardProblem;

  static constexpr std::string_view kName = "route_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "logits", &Args::logits),
      field(Role::input, "expert_ids", &Args::expert_ids),
      field(Role::input, "grad_weights", &Args::grad_weights),
      field(Role::option, "scoring", &Args::scoring),
      field(Role::option, "renormalize", &Args::renormalize),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "repeats", &Args::repeats),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_logits", &Args::grad_logits),
  };

  static Refusal refusal(const Problem& p) {
    return unless_contiguous_rows({p.logits, p.grad_logits});
  }

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a warp to a token", refusal, MERGANSER_IF_SM80(launch_route_backward)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) { out.like("grad_logits", args.logits); }

  static Problem check(const Check& check, const Args& args) {
    const TopKChecker checker(check, "logits", args.logits, last_size(args.expert_ids));
    return {.logits = checker.matrix("logits", args.logits),
            .grad_logits = checker.view("grad_logits", args.grad_logits),
            .expert_ids = checker.slots("expert_ids", args.expert_ids, DType::int32),
            .grad_weights = checker.slots("grad_weights", args.grad_weights, DType::float32),
            .k = checker.k(),
            .weighting = weighting_of(check, args),
            .repeats = args.repeats};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    if (args.repeats)
      return check_below(check, "expert_ids", args.expert_ids, last_size(args.logits), context);
    check_chosen(check, "expert_ids", args.expert_ids, last_size(args.logits), context);
  }
};

}  // namespace
}  // namespace topk

MERGANSER_OPERATOR(top_k, topk::TopK);
MERGANSER_OPERATOR(top_k_backward, topk::TopKBackward);
MERGANSER_OPERATOR(route, topk::Route);
MERGANSER_OPERATOR(route_backward, topk::RouteBackward);

}  // namespace merganser
