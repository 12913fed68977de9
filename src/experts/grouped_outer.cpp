#include "experts/checks.h"
#include "experts/plan.h"

namespace merganser {
namespace experts {
namespace {

struct GroupedOuter : PlannedDefinition<GroupedOuter, GroupedOuterArgs> {
  static constexpr std::string_view kName = "grouped_outer";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "y", &Args::y),
      field(Role::input, "group_sizes", &Args::group_sizes),
      field(Role::input, "row_indices", &Args::row_indices),
      field(Role::option, "tiling", &Args::tiling),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };

  static void check_contents(const Args& args, const Context& context) {
    check_sizes_and_indices(Check(kName), args, context);
  }

  static void lower(const Check& check, const Args& args, Plan& plan) {
    const auto [groups, rows] = check_grouped_rows(check, args);
    check.rank("y", args.y, 2, "M, N");
    check.shape("y", args.y, {groups.rows, args.y.shape[1]}, "M, N");
    Tensor gathered = args.x;  // only its shape counts
    gathered.shape[0] = groups.rows;
    const matmul::ProductChecker product(check, {"x", gathered, true}, {"y", args.y});
    product.output("out", args.out, {3, {groups.count, product.m(), product.n()}});
    plan.add(Multiplication::of_depth(groups, rows, {args.y}, args.out).tiled(check, args.tiling));
  }
};

const Registration kGroupedOuter(Contract<GroupedOuter>::describe);

}  // namespace
}  // namespace experts

std::size_t grouped_outer_workspace_size(const GroupedOuterArgs& args) {
  return Contract<experts::GroupedOuter>::workspace_size(args);
}

void grouped_outer(const GroupedOuterArgs& args, const Context& context) {
  Contract<experts::GroupedOuter>::run(args, context);
}

}  // namespace merganser
