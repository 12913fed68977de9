#include <array>
#include <tuple>

#include "core/operator.h"
#include "core/option_checks.h"
#include "merganser/streams.h"
#include "rowwise/common/streams.h"
#include "rowwise/hyper_connection/problem.h"

namespace merganser {
namespace rowwise::hyper {
namespace {

StreamChecker checker_of(const Check& check, const Tensor& streams) {
  const StreamChecker checker(check, "streams", streams, "..., 4, D");
  check.that(checker.streams() == kStreams, "streams", "expected shape [..., 4, D], got ",
             checker.streams(), " streams");
  return checker;
}

void check_coefficients(const StreamChecker& checker, std::string_view prefix,
                        const std::optional<Tensor>& post, const std::optional<Tensor>& mix) {
  checker.operand(concat(prefix, "post"), post, {kStreams}, "..., 4", DType::float32);
  checker.operand(concat(prefix, "mix"), mix, {kStreams, kStreams}, "..., 4, 4", DType::float32);
}

constexpr std::tuple kReadFields{
    field(Role::input, "streams", &HyperConnectionCommon::streams),
    field(Role::input, "weight", &HyperConnectionCommon::weight),
    field(Role::input, "scale", &HyperConnectionCommon::scale),
    field(Role::input, "bias", &HyperConnectionCommon::bias),
    field(Role::option, "eps", &HyperConnectionCommon::eps),
    field(Role::option, "norm_eps", &HyperConnectionCommon::norm_eps),
    field(Role::option, "iterations", &HyperConnectionCommon::iterations),
    field(Role::option, "implementation", &HyperConnectionCommon::implementation),
};

ReadInputs check_read(const Check& check, const StreamChecker& checker,
                      const HyperConnectionCommon& args) {
  const std::int64_t columns = checker.columns();
  check.shape("weight", args.weight, {kLogits, kStreams * columns}, "24, 4 D");
  check.dtype("weight", args.weight, DType::float32);
  check.operand("scale", args.scale, {kScales}, "", kFloatTypes);
  check.operand("bias", args.bias, {kLogits}, "", kFloatTypes);
  checker.operand("statistics", args.statistics, {kSums}, "..., 25", DType::float32);
  check.that(args.iterations >= 1 && args.iterations <= kMaxIterations, "iterations",
             "expected a number from 1 to ", kMaxIterations, ", got ", args.iterations);
  const auto& strides = args.weight.strides;
  const Tensor weight(args.weight.data, DType::float32, args.weight.device,
                      {kLogits, kStreams, columns}, {strides[0], strides[1] * columns, strides[1]});
  return {.streams = checker.view<3>("streams", args.streams),
          .weight = View<3>(weight),
          .scale = View<1>(args.scale),
          .bias = View<1>(args.bias),
          .statistics = checker.floats("statistics", args.statistics),
          .tokens = checker.tokens(),
          .columns = checker.columns(),
          .iterations = static_cast<int>(args.iterations),
          .eps = check_not_negative(check, "eps", args.eps),
          .norm_eps = check_not_negative(check, "norm_eps", args.norm_eps.value_or(args.eps))};
}

struct Read {
  using Args = HyperConnectionReadArgs;
  using Problem = ReadProblem;

  static constexpr std::string_view kName = "hyper_connection_read";
  static constexpr auto kFields =
      std::tuple_cat(kReadFields, std::tuple{
                                      field(Role::output, "x", &Args::x),
                                      field(Role::output, "post", &Args::post),
                                      field(Role::output, "mix", &Args::mix),
                                      field(Role::output, "statistics", &Args::statistics),
                                  });
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "for many tokens in bfloat16, one pass by clusters that hold the weight",
       nullptr, MERGANSER_IF_SM90(read_in_clusters)},
      {"sm80", Tier::sm80, "a pass for the logits, and one for x", nullptr,
       MERGANSER_IF_SM80(read_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, read_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes streams = out.of(args.streams);
    out.add("x", streams.leading(2, {streams[-1]}), args.streams.dtype);
    out.add("post", streams.leading(2, {kStreams}), DType::float32);
    out.add("mix", streams.leading(2, {kStreams, kStreams}), DType::float32);
    out.add("statistics", streams.leading(2, {kSums}), DType::float32);
  }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker = checker_of(check, args.streams);
    return {check_read(check, checker, args), checker.view<2>("x", args.x),
            checker.floats("post", args.post), checker.floats("mix", args.mix)};
  }

  static std::size_t workspace_size(const Problem& problem) { return problem.workspace_size(); }
};

struct ReadBackward {
  using Args = HyperConnectionReadBackwardArgs;
  using Problem = ReadBackwardProblem;

  static constexpr std::string_view kName = "hyper_connection_read_backward";
  static constexpr auto kFields =
      std::tuple_cat(kReadFields, std::tuple{
                                      field(Role::input, "statistics", &Args::statistics),
                                      field(Role::input, "grad_x", &Args::grad_x),
                                      field(Role::input, "grad_post", &Args::grad_post),
                                      field(Role::input, "grad_mix", &Args::grad_mix),
                                      field(Role::output, "grad_streams", &Args::grad_streams),
                                      field(Role::output, "grad_weight", &Args::grad_weight),
                                      field(Role::output, "grad_scale", &Args::grad_scale),
                                      field(Role::output, "grad_bias", &Args::grad_bias),
                                  });
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a pass by tokens, and one by columns", nullptr,
       MERGANSER_IF_SM80(read_backward_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, read_backward_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.like("grad_streams", args.streams);
    out.like("grad_weight", args.weight);
    out.like("grad_scale", args.scale);
    out.like("grad_bias", args.bias);
  }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker = checker_of(check, args.streams);
    const ReadInputs inputs = check_read(check, checker, args);
    checker.operand("grad_x", args.grad_x, {checker.columns()}, "..., D", args.streams.dtype);
    check_coefficients(checker, "grad_", args.grad_post, args.grad_mix);
    return {inputs,
            checker.view<2>("grad_x", args.grad_x),
            checker.floats("grad_post", args.grad_post),
            checker.floats("grad_mix", args.grad_mix),
            checker.view<3>("grad_streams", args.grad_streams),
            View<2>(args.grad_weight),
            View<1>(args.grad_scale),
            View<1>(args.grad_bias)};
  }

  static std::size_t workspace_size(const Problem& problem) {
    return BackwardBuffers(problem, nullptr).size;
  }
};

constexpr std::tuple kWriteFields{
    field(Role::input, "streams", &HyperConnectionWriteCommon::streams),
    field(Role::input, "y", &HyperConnectionWriteCommon::y),
    field(Role::input, "post", &HyperConnectionWriteCommon::post),
    field(Role::input, "mix", &HyperConnectionWriteCommon::mix),
    field(Role::option, "implementation", &HyperConnectionWriteCommon::implementation),
};

WriteInputs check_write(const StreamChecker& checker, const HyperConnectionWriteCommon& args) {
  checker.operand("y", args.y, {checker.columns()}, "..., D", args.streams.dtype);
  check_coefficients(checker, "", args.post, args.mix);
  return {.streams = checker.view<3>("streams", args.streams),
          .y = checker.view<2>("y", args.y),
          .post = checker.floats("post", args.post),
          .mix = checker.floats("mix", args.mix),
          .tokens = checker.tokens(),
          .columns = checker.columns()};
}

struct Write {
  using Args = HyperConnectionWriteArgs;
  using Problem = WriteProblem;

  static constexpr std::string_view kName = "hyper_connection_write";
  static constexpr auto kFields =
      std::tuple_cat(kWriteFields, std::tuple{field(Role::output, "out", &Args::out)});
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "8 columns of every stream to a thread", nullptr,
       MERGANSER_IF_SM80(write_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, write_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.streams); }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker = checker_of(check, args.streams);
    return {check_write(checker, args), checker.view<3>("out", args.out)};
  }
};

struct WriteBackward {
  using Args = HyperConnectionWriteBackwardArgs;
  using Problem = WriteBackwardProblem;

  static constexpr std::string_view kName = "hyper_connection_write_backward";
  static constexpr auto kFields =
      std::tuple_cat(kWriteFields, std::tuple{
                                       field(Role::input, "grad_out", &Args::grad_out),
                                       field(Role::output, "grad_streams", &Args::grad_streams),
                                       field(Role::output, "grad_y", &Args::grad_y),
                                       field(Role::output, "grad_post", &Args::grad_post),
                                       field(Role::output, "grad_mix", &Args::grad_mix),
                                   });
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "a block to a token", nullptr, MERGANSER_IF_SM80(write_backward_on_gpu)},
      {"cpu", Tier::cpu, "a token at a time", nullptr, write_backward_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    out.like("grad_streams", args.streams);
    out.like("grad_y", args.y);
    out.like("grad_post", args.post);
    out.like("grad_mix", args.mix);
  }

  static Problem check(const Check& check, const Args& args) {
    const StreamChecker checker = checker_of(check, args.streams);
    const WriteInputs inputs = check_write(checker, args);
    checker.operand("grad_out", args.grad_out, {kStreams, checker.columns()}, "..., 4, D",
                    args.streams.dtype);
    return {inputs,
            checker.view<3>("grad_out", args.grad_out),
            checker.view<3>("grad_streams", args.grad_streams),
            checker.view<2>("grad_y", args.grad_y),
            checker.floats("grad_post", args.grad_post),
            checker.floats("grad_mix", args.grad_mix)};
  }
};

}  // namespace
}  // namespace rowwise::hyper

MERGANSER_OPERATOR_WITH_WORKSPACE(hyper_connection_read, rowwise::hyper::Read);
MERGANSER_OPERATOR_WITH_WORKSPACE(hyper_connection_read_backward, rowwise::hyper::ReadBackward);
MERGANSER_OPERATOR(hyper_connection_write, rowwise::hyper::Write);
MERGANSER_OPERATOR(hyper_connection_write_backward, rowwise::hyper::WriteBackward);

}  // namespace merganser
