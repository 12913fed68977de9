#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/view.h"
#include "core/workspace.h"
#include "merganser/context.h"

namespace merganser::rowwise::hyper {

inline constexpr int kStreams = 4;
inline constexpr int kMixes = kStreams * kStreams;
// A token's logits are those of pre, of post and of mix, and each kind has a scale.
inline constexpr int kFirstPost = kStreams;
inline constexpr int kFirstMix = 2 * kStreams;
inline constexpr int kLogits = kFirstMix + kMixes;
inline constexpr int kScales = 3;
// Its sums are its products with the weight's rows, and then with itself. Its statistics are those
// products times its inverse RMS, and then that.
inline constexpr int kSums = kLogits + 1;
inline constexpr int kMaxIterations = 128;

inline constexpr int kSliceColumns = kWarpSize * kVectorWidth;
inline constexpr int kMaxClusterSlices = 16;

MERGANSER_HOST_DEVICE constexpr int scale_of(int logit) {
  return logit < kFirstMix ? logit / kStreams : kScales - 1;
}

struct ReadInputs {
  View<3> streams;  // [T, 4, D]
  View<3> weight;   // [24, 4, D]
  View<1> scale, bias;
  float* statistics;
  int tokens, columns, iterations;
  float eps, norm_eps;

  [[nodiscard]] MERGANSER_HOST_DEVICE int slices() const {
    return ceil_div(columns, kSliceColumns);
  }
};

struct ReadProblem : ReadInputs {
  View<2> x;
  float* post;
  float* mix;

  [[nodiscard]] std::size_t workspace_size() const {
    return sizeof(float) * tokens * std::max(slices(), kMaxClusterSlices) * kSums;
  }
};

// The sums over each slice of a token's columns, in the workspace.
struct PartialSums {
  float* data;
  int slices;

  [[nodiscard]] MERGANSER_HOST_DEVICE float* of(int token, int slice) const {
    return data + (std::int64_t{token} * slices + slice) * kSums;
  }
};

struct ReadBackwardProblem : ReadInputs {
  View<2> grad_x;
  const float* grad_post;  // optional, as is the next
  const float* grad_mix;
  View<3> grad_streams;
  View<2> grad_weight;
  View<1> grad_scale, grad_bias;
};

// The workspace of the backward pass. A split takes every n-th token.
struct BackwardBuffers {
  int splits;
  float* factors;      // [T, 32], of the streams' gradient and the weight's
  float* terms;        // [T, 32], of the bias's gradient and then the scale's
  float* weight_sums;  // [splits, 24, 4 D]
  float* term_sums;    // [splits, 32]
  std::size_t size;

  BackwardBuffers(const ReadInputs& p, void* workspace) {
    constexpr int kResidentBlocks = 528;  // of an H100
    constexpr int kLeastTokens = 16;
    splits = std::min(std::max(kResidentBlocks / (kStreams * p.slices() + 1), 1),
                      ceil_div(p.tokens, kLeastTokens));
    WorkspaceCarver carver(workspace);
    factors = carver.take<float>(std::size_t{kWarpSize} * p.tokens);
    terms = carver.take<float>(std::size_t{kWarpSize} * p.tokens);
    term_sums = carver.take<float>(std::size_t{kWarpSize} * splits);
    weight_sums = carver.take<float>(std::size_t{kLogits} * kStreams * p.columns * splits);
    size = carver.size();
  }
};

struct WriteInputs {
  View<3> streams;
  View<2> y;
  const float* post;
  const float* mix;
  int tokens, columns;
};

struct WriteProblem : WriteInputs {
  View<3> out;
};

struct WriteBackwardProblem : WriteInputs {
  View<3> grad_out, grad_streams;
  View<2> grad_y;
  float* grad_post;
  float* grad_mix;
};

void read_on_cpu(const ReadProblem& problem, const Context& context);
void read_on_gpu(const ReadProblem& problem, const Context& context);
void read_in_clusters(const ReadProblem& problem, const Context& context);
// From the partial sums to the results, which include x unless that is already written.
void finish_read(const ReadProblem& problem, const PartialSums& partials, bool with_x,
                 const Context& context);
void read_backward_on_cpu(const ReadBackwardProblem& problem, const Context& context);
void read_backward_on_gpu(const ReadBackwardProblem& problem, const Context& context);

void write_on_cpu(const WriteProblem& problem, const Context& context);
void write_on_gpu(const WriteProblem& problem, const Context& context);
void write_backward_on_cpu(const WriteBackwardProblem& problem, const Context& context);
void write_backward_on_gpu(const WriteBackwardProblem& problem, const Context& context);

}  // namespace merganser::rowwise::hyper
