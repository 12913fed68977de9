#pragma once

#include <algorithm>

#include "core/view.h"
#include "merganser/context.h"

namespace merganser::rowwise::residual {

// On a GPU, a block takes a token, and a thread the same columns of each of its sources.
inline constexpr int kVectors = 2;  // of a thread
inline constexpr int kMaxThreads = 512;
inline constexpr int kMaxColumns = kMaxThreads * kVectors * kVectorWidth;
inline constexpr int kMaxSources = 256;

struct Inputs {
  View<3> sources;  // [T, S, D]
  View<1> weight;
  int tokens, count, columns;
  float eps;

  [[nodiscard]] int threads() const {
    return ceil_div(columns, kWarpSize * kVectors * kVectorWidth) * kWarpSize;
  }
};

struct Problem : Inputs {
  View<2> x;
};

struct BackwardProblem : Inputs {
  View<2> grad_x;
  View<3> grad_sources;
  View<1> grad_weight;

  // Each of these blocks leaves a partial sum of the weight's gradient in the workspace.
  [[nodiscard]] int blocks(int multiprocessors = kMostMultiprocessors) const {
    const int resident = std::max(kMaxThreads / threads(), 1);
    return std::min(tokens, std::min(multiprocessors, kMostMultiprocessors) * resident);
  }

  static constexpr int kMostMultiprocessors = 192;
};

void forward_on_cpu(const Problem& problem, const Context& context);
void forward_on_gpu(const Problem& problem, const Context& context);
void backward_on_cpu(const BackwardProblem& problem, const Context& context);
void backward_on_gpu(const BackwardProblem& problem, const Context& context);

}  // namespace merganser::rowwise::residual
