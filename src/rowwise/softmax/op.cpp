#include "core/operator.h"
#include "merganser/rowwise.h"
#include "rowwise/common/variants.h"
#include "rowwise/softmax/problem.h"

namespace merganser {
namespace rowwise {
namespace {

struct Softmax {
  using Args = SoftmaxArgs;
  using Problem = SoftmaxProblem;

  static constexpr std::string_view kName = "softmax";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };
  static constexpr auto kVariants = row_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "x", args.x);
    return {.shape = checker.shape(),
            .x = checker.rows("x", args.x),
            .out = checker.view("out", args.out)};
  }
};

struct SoftmaxBackward {
  using Args = SoftmaxBackwardArgs;
  using Problem = SoftmaxBackwardProblem;

  static constexpr std::string_view kName = "softmax_backward";
  static constexpr std::tuple kFields{
      field(Role::input, "out", &Args::out),
      field(Role::input, "grad_out", &Args::grad_out),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "grad_x", &Args::grad_x),
  };
  static constexpr auto kVariants = row_variants<Problem>();

  static void outputs(const Args& args, Outputs& out) { out.like("grad_x", args.out); }

  static Problem check(const Check& check, const Args& args) {
    const RowChecker checker(check, "out", args.out);
    check.dtype("out", args.out, kFloatTypes);
    check.dtype("grad_out", args.grad_out, args.out.dtype);
    return {.shape = checker.shape(),
            .out = checker.rows("out", args.out),
            .grad_out = checker.rows("grad_out", args.grad_out),
            .grad_x = checker.view("grad_x", args.grad_x)};
  }
};

}  // namespace
}  // namespace rowwise

MERGANSER_OPERATOR(softmax, rowwise::Softmax);
MERGANSER_OPERATOR(softmax_backward, rowwise::SoftmaxBackward);

}  // namespace merganser
