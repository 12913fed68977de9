#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <variant>
#include <vector>

#include "core/operator.h"
#include "experts/gate_gradient.h"
#include "experts/steps.h"
#include "gemm/dense/plan.h"

// Each operator is a list of steps that is the same on every tier, and follows from shapes alone.
namespace merganser::experts {

class Plan {
 public:
  using Step = std::variant<Multiplication, Summation, Quantization, GateGradient,
                            matmul::GradientPass, Routing<routing::ExpertSortProblem>,
                            Routing<routing::CombineProblem>, Routing<routing::ScatterProblem>>;

  // With no workspace it only measures. Its scratch tensors then have no memory, but an address, so
  // that a refusal does not take them for absent operands.
  explicit Plan(std::byte* workspace = nullptr)
      : workspace_(workspace != nullptr ? workspace : &nowhere_) {}

  void add(const Step& step) {
    if (std::holds_alternative<Multiplication>(step))
      shared_size_ = std::max(shared_size_, kMultiplyWorkspace);
    steps_.push_back(step);
  }
  template <typename Problem>
  void add_routing(const Problem& problem) {
    if constexpr (requires { routing::workspace_size(problem); })
      shared_size_ = std::max(shared_size_, routing::workspace_size(problem));
    add(Routing<Problem>{problem});
  }

  Tensor scratch(std::int64_t size, DType dtype) { return scratch({1, {size}}, dtype); }
  Tensor scratch(std::int64_t rows, std::int64_t columns, DType dtype) {
    return scratch({2, {rows, columns}}, dtype);
  }
  // Scratch is a stack. Once the last step that uses them is added, the tensors made since a mark
  // can be released, and later ones take their memory.
  [[nodiscard]] std::size_t mark() const { return scratch_end_; }
  void release(std::size_t mark) { scratch_end_ = mark; }

  // The scratch tensors, and then room that the steps use in turn.
  [[nodiscard]] std::size_t workspace_size() const { return scratch_size_ + shared_size_; }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    for (const Step& step : steps_) {
      const auto* product = std::get_if<Multiplication>(&step);
      if (Refusal refusal = product ? product->refusal<kTier>() : Refusal()) return refusal;
    }
    return {};
  }

  template <Tier kTier>
  void run(Context context) const {
    context.workspace = workspace_ + scratch_size_;
    context.workspace_size = shared_size_;
    for (const Step& step : steps_)
      std::visit([&](const auto& each) { each.template run<kTier>(context); }, step);
  }

 private:
  Tensor scratch(const matmul::Shape& shape, DType dtype) {
    matmul::Plan layout(workspace_ + scratch_end_);
    const Tensor tensor = layout.scratch(shape, dtype);
    scratch_end_ += layout.workspace_size();
    scratch_size_ = std::max(scratch_size_, scratch_end_);
    return tensor;
  }

  alignas(128) static inline std::byte nowhere_{};

  std::byte* workspace_;
  std::size_t scratch_end_ = 0;
  std::size_t scratch_size_ = 0;
  std::size_t shared_size_ = 0;
  std::vector<Step> steps_;
};

struct PlannedProblem {
  // It checks the arguments and adds the steps: once to measure, and again with the workspace.
  std::function<void(Plan&)> lower;
  Plan measured{};
};

template <Tier kTier>
Refusal refusal_of(const PlannedProblem& problem) {
  return problem.measured.refusal<kTier>();
}

template <Tier kTier>
void run(const PlannedProblem& problem, const Context& context) {
  std::vector<std::byte> own(kTier == Tier::cpu ? problem.measured.workspace_size() : 0);
  Plan plan(kTier == Tier::cpu ? own.data() : static_cast<std::byte*>(context.workspace));
  problem.lower(plan);
  plan.run<kTier>(context);
}

// What the definitions share. `Definition` adds kName, kFields and lower(check, args, plan).
template <typename Definition, typename Arguments>
struct PlannedDefinition {
  using Args = Arguments;
  using Problem = PlannedProblem;

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm90", Tier::sm90, "persistent TMA and wgmma, with tiles dealt on the device",
       refusal_of<Tier::sm90>, MERGANSER_IF_SM90(run<Tier::sm90>)},
      {"sm80", Tier::sm80, "mma.sync, for any strides", refusal_of<Tier::sm80>,
       MERGANSER_IF_SM80(run<Tier::sm80>)},
      {"cpu", Tier::cpu, "a dense product for each group", refusal_of<Tier::cpu>, run<Tier::cpu>},
  });

  static Problem check(const Args& args) {
    Problem problem{
        [&args](Plan& plan) { Definition::lower(Check(Definition::kName), args, plan); }};
    problem.lower(problem.measured);
    return problem;
  }

  static std::size_t workspace_size(const Problem& p) { return p.measured.workspace_size(); }

 private:
  friend Definition;
  PlannedDefinition() = default;
};

}  // namespace merganser::experts
