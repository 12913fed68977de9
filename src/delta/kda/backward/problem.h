#pragma once

#include <cstddef>

#include "delta/kda/schedule.h"

// On a GPU, the backward pass walks each sequence twice, forwards for the states and backwards for
// their gradients. Each walk leaves a record of every chunk, and from the two records all chunks
// then find their gradients side by side. docs/kda-kernel.md has the equations.
namespace merganser::delta {

// `out` and `final_state` are absent.
struct KdaBackwardProblem : KdaProblem {
  View<4> grad_out, grad_final_state;
  View<4> grad_q, grad_k, grad_v, grad_g, grad_initial_state;
  View<3> grad_beta;
  View<1> grad_a_log;
  View<2> grad_dt_bias;
};

// One of the two walks. The backward one is the same recurrence transposed, so it takes the
// gradients of the output and the final state where the forward one takes v and the initial state.
struct Walk {
  KdaProblem problem;
  Schedule schedule;
};

struct BackwardWorkspace {
  Walk forwards, backwards;
  float* gate_sums;
};

// Shares of the gradients of a_log and dt_bias: [slots, heads, 2, width]. For KDA, the last axis is
// the key channel.
struct GateSums {
  const float* data = nullptr;
  std::int64_t slots = 0;
  int width = kWarpSize;
};

std::size_t workspace_size(const KdaBackwardProblem& problem);
BackwardWorkspace carve_workspace(const KdaBackwardProblem& problem, void* workspace);

using WalksLauncher = void (*)(const BackwardWorkspace&, const Context&);
using GradientsLauncher = GateSums (*)(const KdaBackwardProblem&, const BackwardWorkspace&,
                                       const Context&);
void run_backward(const KdaBackwardProblem& problem, WalksLauncher launch_walks,
                  GradientsLauncher launch_gradients, const Context& context);

GateSums launch_chunk_gradients(const KdaBackwardProblem& problem,
                                const BackwardWorkspace& workspace, const Context& context);
// For the gated delta rule on Hopper.
GateSums launch_span_gradients(const KdaBackwardProblem& problem,
                               const BackwardWorkspace& workspace, const Context& context);
// Adds up the sums, and zeroes the gradients of rows that lie outside every packed sequence.
void launch_finish(const KdaBackwardProblem& problem, GateSums gate_sums, const Context& context);

void kda_backward_cpu(const KdaBackwardProblem& problem, const Context& context);
void kda_backward_sm80(const KdaBackwardProblem& problem, const Context& context);
void kda_backward_sm90(const KdaBackwardProblem& problem, const Context& context);

}  // namespace merganser::delta
