#pragma once

#include <cstddef>
#include <functional>
#include <variant>
#include <vector>

#include "gemm/dense/checker.h"
#include "gemm/dense/gradient_pass.h"
#include "gemm/dense/multiplication.h"
#include "gemm/variants.h"

// Every dense operator is a short list of steps, with matrices in the workspace between them.
namespace merganser::matmul {

class Plan {
 public:
  using Step = std::variant<Multiplication, GradientPass>;

  // With no workspace it only measures, and its scratch tensors have no memory.
  explicit Plan(void* workspace = nullptr) : workspace_(static_cast<std::byte*>(workspace)) {}

  void add(Step step) { steps_.push_back(std::move(step)); }
  // Rows start at multiples of 16 bytes, so that TMA can read them.
  Tensor scratch(const Shape& shape, DType dtype);

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }

 private:
  std::byte* workspace_;
  std::size_t workspace_size_ = 0;
  std::vector<Step> steps_;
};

class DenseProblem {
 public:
  // `lower` checks the arguments and adds the steps. It runs again once the workspace is known.
  explicit DenseProblem(std::function<void(Plan&)> lower) : lower_(std::move(lower)) {
    lower_(measured_);
  }

  [[nodiscard]] std::size_t workspace_size() const { return measured_.workspace_size(); }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    const auto refusal_of_step = [](const auto& step) { return step.template refusal<kTier>(); };
    for (const Plan::Step& step : measured_.steps()) {
      if (Refusal refusal = std::visit(refusal_of_step, step)) return refusal;
    }
    return {};
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if (workspace_size() == 0) return run_steps<kTier>(measured_, context);
    std::vector<std::byte> own(kTier == Tier::cpu ? workspace_size() : 0);
    Plan placed(kTier == Tier::cpu ? own.data() : context.workspace);
    lower_(placed);
    run_steps<kTier>(placed, context);
  }

 private:
  template <Tier kTier>
  static void run_steps(const Plan& plan, const Context& context) {
    for (const Plan::Step& step : plan.steps())
      std::visit([&](const auto& each) { each.template run<kTier>(context); }, step);
  }

  std::function<void(Plan&)> lower_;
  Plan measured_;
};

// What their definitions share. `Definition` adds kName, kFields and lower(check, args, plan).
template <typename Definition, typename Arguments>
struct DenseDefinition {
  using Args = Arguments;
  using Problem = DenseProblem;

  static constexpr auto kVariants = product_variants<Problem>();

  static Problem check(const Args& args) {
    return Problem(
        [&args](Plan& plan) { Definition::lower(Check(Definition::kName), args, plan); });
  }

 private:
  friend Definition;
  DenseDefinition() = default;
};

}  // namespace merganser::matmul
