#include "core/tuning.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "autotune/session.h"
#include "autotune/snapshot.h"
#include "core/operator.h"
#include "core/shape_class.h"

namespace merganser {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Optional;
using ::testing::Pair;

// An operator with several variants on the CPU, whose times are made up: state += x, out = state.
struct ToyArgs {
  Tensor x;
  Tensor state;
  Tensor out;
  double alpha = 1;
  bool batch_invariant = false;
  std::optional<std::string_view> unroll{};
  std::optional<std::string_view> depth{};
  std::optional<std::string_view> implementation{};
};

struct ToyProblem : ToyArgs {};

struct Ran {
  std::string variant;
  double microseconds;
};
thread_local Ran last_run;

enum class Flaw : std::uint8_t { none, wrong_state, writes_nothing };

void run_toy(const ToyArgs& args, std::string_view name, double microseconds, Flaw flaw) {
  auto* state = static_cast<float*>(args.state.data);
  for (std::int64_t i = 0; i < args.x.numel(); ++i) {
    state[i] += static_cast<float*>(args.x.data)[i];
    if (flaw != Flaw::writes_nothing) static_cast<float*>(args.out.data)[i] = state[i];
  }
  if (flaw == Flaw::wrong_state) state[0] = -1000;
  last_run = {concat(name, args.unroll.value_or("")), microseconds};
}

Refusal without_unrolling(const ToyProblem& args) {
  return args.unroll || args.depth ? Refusal("takes no unroll") : Refusal();
}

struct Toy {
  using Args = ToyArgs;
  using Problem = ToyProblem;

  static constexpr std::string_view kName = "toy";
  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::updated, "state", &Args::state),
      field(Role::option, "alpha", &Args::alpha),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::option, "unroll", &Args::unroll),
      field(Role::option, "depth", &Args::depth),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };
  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"usual", Tier::cpu, "", without_unrolling,
       [](const Problem& a, const Context&) { run_toy(a, "usual", 100, Flaw::none); }},
      {"hasty", Tier::cpu, "", without_unrolling,
       [](const Problem& a, const Context&) { run_toy(a, "hasty", 20, Flaw::wrong_state); }},
      {"idle", Tier::cpu, "", without_unrolling,
       [](const Problem& a, const Context&) { run_toy(a, "idle", 10, Flaw::writes_nothing); }},
      {"even", Tier::cpu, "",
       [](const Problem& a) { return a.x.numel() % 2 != 0 ? "needs an even size" : Refusal(); },
       [](const Problem& a, const Context&) {
         const bool gains = a.unroll == "4" && a.x.numel() > 2;
         run_toy(a, "even", (gains ? 50 : 99) - (a.depth == "3" && a.x.numel() == 16 ? 20 : 0),
                 Flaw::none);
       }},
  });

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static Problem check(const Check& check, const Args& args) {
    check.that(args.unroll.value_or("").size() < 2, "unroll", "expected a digit");
    return {args};
  }
};

std::vector<std::string> unrollings() { return {"2", "4", "8"}; }
std::vector<std::string> depths() { return {"1", "3"}; }

const Registration kToy(Contract<Toy>::describe);
const tuning::TunableRegistration kUnroll({"unroll", unrollings});
const tuning::TunableRegistration kDepth({"depth", depths});

Tensor view_of(std::vector<float>& values) {
  return {values.data(), DType::float32, Device::cpu(), {std::ssize(values)}};
}

struct ToyCall {
  std::vector<float> x, state, out;
  ToyArgs args{.x = view_of(x), .state = view_of(state), .out = view_of(out)};

  explicit ToyCall(int size) : x(size, 1), state(size, 5), out(size) {}

  [[nodiscard]] std::string run() const {
    Contract<Toy>::run(args, {});
    return last_run.variant;
  }
};

std::string toy_class(int size) {
  return concat("x=float32[", size, "] state=float32[", size, "] out=float32[", size, "]");
}

tuning::Entry toy_entry(std::string shape, tuning::Choice choice) {
  return {.card = "CPU", .op = "toy", .shape = std::move(shape), .choice = std::move(choice)};
}

autotune::Findings autotuned(const std::function<void()>& calls) {
  autotune::start([](Device) {
    return [](std::span<const autotune::Launch> launches, const Context&) {
      std::vector<double> times;
      for (const autotune::Launch& launch : launches) {
        launch();
        times.push_back(last_run.microseconds);
      }
      return times;
    };
  });
  calls();
  return autotune::finish();
}

class Tuning : public ::testing::Test {
 protected:
  void TearDown() override { tuning::apply({}); }

  static void apply(const std::vector<tuning::Entry>& entries) { tuning::apply(entries); }
};

TEST_F(Tuning, FindsTheFastestRightChoiceAndUpdatesTheStateOnce) {
  const ToyCall call(64);
  const autotune::Findings found = autotuned([&] { EXPECT_EQ(call.run(), "usual"); });
  EXPECT_THAT(call.state, Each(6));
  EXPECT_THAT(call.out, Each(6));
  ASSERT_EQ(found.entries.size(), 1);
  const tuning::Entry& entry = found.entries[0];
  EXPECT_EQ(entry.shape, toy_class(64));
  EXPECT_THAT(entry.choice, ElementsAre(Pair("implementation", "even"), Pair("unroll", "4")));
  EXPECT_EQ(entry.microseconds, 50);
  EXPECT_EQ(entry.untuned_microseconds, 100);
  EXPECT_THAT(found.warnings,
              ElementsAre(AllOf(HasSubstr("'implementation=idle', whose out has"),
                                HasSubstr("'implementation=hasty', whose state is off by"))));
  apply(found.entries);
  EXPECT_EQ(call.run(), "even4");
}

TEST_F(Tuning, CombinesTheBestValuesOfSeveralOptions) {
  const autotune::Findings found = autotuned([] { std::ignore = ToyCall(16).run(); });
  ASSERT_EQ(found.entries.size(), 1);
  EXPECT_THAT(found.entries[0].choice,
              ElementsAre(Pair("depth", "3"), Pair("implementation", "even"), Pair("unroll", "4")));
  EXPECT_EQ(found.entries[0].microseconds, 30);
}

TEST_F(Tuning, KeepsTheHeuristicsAgainstAGainWithinNoise) {
  const autotune::Findings found = autotuned([] { std::ignore = ToyCall(2).run(); });
  ASSERT_EQ(found.entries.size(), 1);
  EXPECT_THAT(found.entries[0].choice, IsEmpty());
}

TEST_F(Tuning, HoldsOneContestForAClassOnAnyThread) {
  const autotune::Findings found = autotuned([] {
    for (const int size : {62, 64, 66}) std::jthread([=] { std::ignore = ToyCall(size).run(); });
  });
  ASSERT_EQ(found.entries.size(), 2);
  EXPECT_EQ(found.entries[1].shape, toy_class(72));
}

TEST_F(Tuning, AppliesToItsClassAloneAndUntilItEnds) {
  EXPECT_EQ(ToyCall(64).run(), "usual");
  apply({toy_entry(toy_class(64), {{"implementation", "even"}})});
  EXPECT_EQ(ToyCall(62).run(), "even");
  EXPECT_EQ(ToyCall(60).run(), "usual");
  ToyCall scaled(64);
  scaled.args.alpha = 2;
  EXPECT_EQ(scaled.run(), "even");
  apply({});
  EXPECT_EQ(ToyCall(64).run(), "usual");
}

TEST_F(Tuning, LeavesAloneACallThatChoosesOrMustNotDependOnItsBatch) {
  apply({toy_entry("any", {{"implementation", "even"}, {"unroll", "4"}})});
  ToyCall named(64);
  named.args.implementation = "usual";
  ToyCall unrolled(64);
  unrolled.args.unroll = "2";
  ToyCall invariant(64);
  invariant.args.batch_invariant = true;
  const autotune::Findings found = autotuned([&] {
    EXPECT_EQ(named.run(), "usual");
    EXPECT_EQ(unrolled.run(), "even2");
    EXPECT_EQ(invariant.run(), "usual");
  });
  EXPECT_THAT(found.entries, IsEmpty());
}

TEST_F(Tuning, PrefersAClassToAnyShapeAndFallsBackFromThatQuietly) {
  apply({toy_entry(toy_class(8), {}), toy_entry("any", {{"implementation", "even"}})});
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(ToyCall(8).run(), "usual");
  EXPECT_EQ(ToyCall(10).run(), "even");
  EXPECT_EQ(ToyCall(9).run(), "usual");
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
}

TEST_F(Tuning, WarnsOnceOfAnEntryThatDoesNotFitACall) {
  apply({toy_entry(toy_class(64), {{"implementation", "even"}}),
         toy_entry(toy_class(8), {{"unroll", "many"}})});
  ::testing::internal::CaptureStderr();
  for (const int size : {63, 63, 8, 8}) EXPECT_EQ(ToyCall(size).run(), "usual");
  const std::string printed = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(printed, '\n'), 2);
  EXPECT_THAT(printed, AllOf(HasSubstr("even needs an even size"), HasSubstr("expected a digit")));
}

TEST_F(Tuning, SetsNoOptionThatChangesAResult) {
  const std::vector entries{toy_entry("any", {{"implementation", "even"}, {"alpha", "2"}})};
  EXPECT_THAT(tuning::warning_about(entries, "file"),
              Optional(HasSubstr("no tunable option 'alpha' of toy")));
  apply(entries);
  EXPECT_EQ(ToyCall(64).run(), "usual");
}

TEST_F(Tuning, EnablesAnOptInVariantOnItsCardAlone) {
  apply({{.card = "B200", .op = "gemm", .shape = "any", .choice = {{"implementation", "sm100"}}}});
  const auto is_enabled = [](std::string_view op, const char* card) {
    return tuning::is_enabled(find_operator(op), "sm100", {.device = Device::cuda(), .name = card});
  };
  EXPECT_TRUE(is_enabled("gemm", "B200"));
  EXPECT_FALSE(is_enabled("gemm", "B300"));
  EXPECT_FALSE(is_enabled("linear", "B200"));
}

TEST(ShapeClass, RoundsSizesUpToFourBits) {
  const std::map<std::int64_t, std::int64_t> classes{{0, 0},     {15, 15},     {17, 18},
                                                     {256, 256}, {257, 288},   {7168, 7168},
                                                     {31, 32},   {4090, 4096}, {11008, 11264}};
  for (const auto& [size, rounded] : classes) EXPECT_EQ(tuning::size_class(size), rounded);
}

TEST(ShapeClass, IsRefusedIfNoCallCouldHaveIt) {
  const Operator& toy = find_operator("toy");
  EXPECT_EQ(tuning::in_order(toy, " out=int32[] x=float16[0,18]:strided:unaligned"),
            "x=float16[0,18]:strided:unaligned out=int32[]");
  for (const char* shape :
       {"", "x", "y=int32[1]", "alpha=2", "x=bf16[1]", "x=int32[17]", "x=int32[1", "x=int32[1,]",
        "x=int32[1]:turned", "x=int32[1] x=int32[2]"})
    EXPECT_EQ(tuning::in_order(toy, shape), std::nullopt) << shape;
}

std::optional<std::string> fault_of(std::vector<float> values, const auto& change) {
  const autotune::Snapshot expected(view_of(values), {});
  change(values);
  return autotune::Snapshot(view_of(values), {}).fault(expected);
}

TEST(Snapshot, TellsRoundingFromAFewWrongElements) {
  std::vector<float> values(1 << 16, 1);
  values[7] = NAN;
  values[8] = -INFINITY;
  const auto round = [](std::vector<float>& all) {
    for (float& each : all) each *= 1.004F;
  };
  EXPECT_EQ(fault_of(values, round), std::nullopt);
  const auto lose_a_few = [&](std::vector<float>& all) {
    round(all);
    std::fill_n(&all[5000], 8, 0.0F);
  };
  EXPECT_THAT(fault_of(values, lose_a_few), Optional(HasSubstr("in places")));
  EXPECT_THAT(fault_of(values, [](auto& all) { all[8] = 0; }), Optional(HasSubstr("of -inf")));
}

}  // namespace
}  // namespace merganser
