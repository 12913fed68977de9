#include "core/operator.h"
#include "device/cluster_limit.h"
#include "merganser/select.h"
#include "routing/select/checker.h"
#include "routing/select/plan.h"

namespace merganser {
namespace selection {
namespace {

template <Tier kTier>
void run_on_gpu(const TopKProblem& p, const Context& context) {
  if (p.x.shape.empty() || p.k == 0) return;
  if (p.x.shape.columns <= kMaxShortColumns && p.k <= kWarpSize)
    return launch_short_rows(p, context);
  const int multiprocessors = device_info(context.device).multiprocessors;
  LongRowPlan plan = plan_long_rows(p, multiprocessors, kTier == Tier::sm90 ? kMaxTeamBlocks : 1);
  if (plan.blocks > device::kSureClusterBlocks) {
    const int most = device::max_cluster_blocks(context);
    if (plan.blocks > most) plan = plan_long_rows(p, multiprocessors, most);
  }
  // Hopper adds only clusters, so a team of one block runs the portable kernel there too.
  (plan.blocks > 1 ? launch_long_rows<kTier> : launch_long_rows<Tier::sm80>)(p, plan, context);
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
      {"cpu", Tier::cpu, "a row at a time", no_refusal, run_on_cpu},
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    const SelectChecker checker(check, "x", args.x, args.k);
    return {.x = checker.matrix("x", args.x),
            .values = checker.places("values", args.values, args.x.dtype),
            .indices = checker.places("indices", args.indices, DType::int32),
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
      {"cpu", Tier::cpu, "a row at a time", no_refusal, run_on_cpu},
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    check.that(args.columns == last_size(args.grad_x), "columns",
               "expected the last axis of grad_x, which is ", last_size(args.grad_x), ", got ",
               args.columns);
    const SelectChecker checker(check, "grad_x", args.grad_x, last_size(args.grad_values));
    const DType dtype = args.grad_x.dtype;
    return {.grad_x = checker.matrix("grad_x", args.grad_x),
            .grad_values = checker.places("grad_values", args.grad_values, dtype),
            .indices = checker.places("indices", args.indices, DType::int32),
            .values = args.values ? checker.places("values", *args.values, dtype) : Places(),
            .k = checker.k()};
  }

  static void check_contents(const Args& args, const Context& context) {
    check_chosen(Check(kName), "indices", args.indices, args.columns, context);
  }
};

const Registration kForward(Contract<TopK>::describe);
const Registration kBackward(Contract<TopKBackward>::describe);

}  // namespace
}  // namespace selection

void top_k(const TopKArgs& args, const Context& context) {
  Contract<selection::TopK>::run(args, context);
}

void top_k_backward(const TopKBackwardArgs& args, const Context& context) {
  Contract<selection::TopKBackward>::run(args, context);
}

}  // namespace merganser
