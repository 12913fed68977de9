#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "core/variant.h"
#include "core/workspace.h"

// An operator that is a list of steps, with tensors in the workspace between them. The list follows
// from shapes alone, and is the same on every tier. A step has:
//
//   template <Tier> void run(const Context&) const;
//   template <Tier> Refusal refusal() const;  // if it may refuse
//   std::size_t workspace_size() const;       // if it needs one while it runs
namespace merganser {

template <typename... Steps>
class StepPlan {
 public:
  // With no workspace it only measures. Its scratch tensors then have no memory, but an address, so
  // that a refusal does not take them for absent operands.
  explicit StepPlan(void* workspace = nullptr)
      : workspace_(workspace != nullptr ? static_cast<std::byte*>(workspace) : &nowhere_),
        carver_(workspace_) {}

  template <typename Step>
  void add(Step step) {
    if constexpr (requires { step.workspace_size(); })
      step_workspace_size_ = std::max(step_workspace_size_, step.workspace_size());
    steps_.emplace_back(std::move(step));
  }

  // Rows start at multiples of 16 bytes, so that TMA can read them. Whole cache lines serve it
  // best, where the padding is small beside a row.
  Tensor scratch(std::span<const std::int64_t> shape, DType dtype) {
    const std::size_t last = shape.size() - 1;
    const std::int64_t row_bytes = shape[last] * size_of(dtype);
    const std::int64_t unit = row_bytes > 8 * kLineBytes ? kLineBytes : 16;
    std::array<std::int64_t, Tensor::kMaxRank> padded{};
    std::ranges::copy(shape, padded.begin());
    padded[last] = ceil_div(row_bytes, unit) * unit / size_of(dtype);

    Tensor tensor(nullptr, dtype, {}, std::span(padded).first(shape.size()));
    tensor.data = carver_.take<std::byte>(tensor.numel() * size_of(dtype), kLineBytes);
    tensor.shape[last] = shape[last];
    return tensor;
  }
  Tensor scratch(std::int64_t size, DType dtype) { return scratch(std::array{size}, dtype); }
  Tensor scratch(std::int64_t rows, std::int64_t columns, DType dtype) {
    return scratch(std::array{rows, columns}, dtype);
  }

  // Once the last step that uses them is added, the tensors made since a mark can be released.
  [[nodiscard]] std::size_t mark() const { return carver_.mark(); }
  void release(std::size_t mark) { carver_.release(mark); }

  // The scratch tensors, and then room that the steps use in turn.
  [[nodiscard]] std::size_t workspace_size() const { return carver_.size() + step_workspace_size_; }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    const auto refusal_of = [](const auto& step) -> Refusal {
      if constexpr (requires { step.template refusal<kTier>(); }) {
        return step.template refusal<kTier>();
      } else {
        return {};
      }
    };
    for (const auto& step : steps_) {
      if (Refusal refusal = std::visit(refusal_of, step)) return refusal;
    }
    return {};
  }

  template <Tier kTier>
  void run(Context context) const {
    context.workspace = workspace_ + carver_.size();
    context.workspace_size = step_workspace_size_;
    for (const auto& step : steps_)
      std::visit([&](const auto& each) { each.template run<kTier>(context); }, step);
  }

 private:
  static constexpr std::int64_t kLineBytes = 128;
  alignas(kLineBytes) static inline std::byte nowhere_{};

  std::byte* workspace_;
  WorkspaceCarver carver_;
  std::size_t step_workspace_size_ = 0;
  std::vector<std::variant<Steps...>> steps_;
};

// The Problem of such an operator. `Definition::lower(check, args, plan)` checks the arguments and
// adds the steps: once to measure, and again once the workspace is known.
template <typename Plan>
class PlannedProblem {
 public:
  template <typename Definition, typename Args>
  static PlannedProblem of(const Check& check, const Args& args) {
    return PlannedProblem([&](Plan& plan) { Definition::lower(check, args, plan); });
  }

  [[nodiscard]] std::size_t workspace_size() const { return measured_.workspace_size(); }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return measured_.template refusal<kTier>();
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if (workspace_size() == 0) return measured_.template run<kTier>(context);
    std::vector<std::byte> own(kTier == Tier::cpu ? workspace_size() : 0);
    Plan placed(kTier == Tier::cpu ? own.data() : context.workspace);
    lower_(placed);
    placed.template run<kTier>(context);
  }

 private:
  explicit PlannedProblem(std::function<void(Plan&)> lower) : lower_(std::move(lower)) {
    lower_(measured_);
  }

  std::function<void(Plan&)> lower_;
  Plan measured_;
};

}  // namespace merganser
