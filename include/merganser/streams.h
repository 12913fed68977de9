#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// Residual connections of several streams, in bfloat16, float16 or float32. The leading axes count
// tokens, and must merge into one. Operands with no axis D are contiguous.
namespace merganser {

/// What both passes of the read take.
struct HyperConnectionCommon {
  Tensor streams;     ///< [..., 4, D]
  Tensor weight;      ///< [24, 4 D], float32
  Tensor scale;       ///< [3], any float
  Tensor bias;        ///< [24], any float
  Tensor statistics;  ///< [..., 25], float32. The forward pass writes it for the backward pass.

  double eps = 1e-6;
  std::optional<double> norm_eps{};  ///< that of the streams' norm; eps if absent
  std::int64_t iterations = 20;      ///< of Sinkhorn's algorithm, from 1 to 128
  std::optional<std::string_view> implementation{};
};

struct HyperConnectionReadArgs : HyperConnectionCommon {
  Tensor x;     ///< [..., D], the dtype of streams
  Tensor post;  ///< [..., 4], float32
  Tensor mix;   ///< [..., 4, 4], float32
};

struct HyperConnectionReadBackwardArgs : HyperConnectionCommon {
  Tensor grad_x;
  std::optional<Tensor> grad_post{};  ///< zeros if absent
  std::optional<Tensor> grad_mix{};

  Tensor grad_streams;
  Tensor grad_weight;
  Tensor grad_scale;
  Tensor grad_bias;
};

/// DeepSeek-V4's manifold-constrained hyper-connection, before a layer: the layer's input, and
/// the coefficients for hyper_connection_write.
MERGANSER_API void hyper_connection_read(const HyperConnectionReadArgs& args,
                                         const Context& context);
MERGANSER_API std::size_t hyper_connection_read_workspace_size(const HyperConnectionReadArgs& args);
MERGANSER_API void hyper_connection_read_backward(const HyperConnectionReadBackwardArgs& args,
                                                  const Context& context);
MERGANSER_API std::size_t hyper_connection_read_backward_workspace_size(
    const HyperConnectionReadBackwardArgs& args);

struct HyperConnectionWriteCommon {
  Tensor streams;  ///< [..., 4, D]
  Tensor y;        ///< [..., D], the dtype of streams
  Tensor post;     ///< [..., 4], float32
  Tensor mix;      ///< [..., 4, 4], float32
  std::optional<std::string_view> implementation{};
};

struct HyperConnectionWriteArgs : HyperConnectionWriteCommon {
  Tensor out;  ///< as streams
};

struct HyperConnectionWriteBackwardArgs : HyperConnectionWriteCommon {
  Tensor grad_out;

  Tensor grad_streams;
  Tensor grad_y;
  Tensor grad_post;
  Tensor grad_mix;
};

/// out[k] = post[k] y + the sum over j of mix[j, k] streams[j]. Neither needs a workspace.
MERGANSER_API void hyper_connection_write(const HyperConnectionWriteArgs& args,
                                          const Context& context);
MERGANSER_API void hyper_connection_write_backward(const HyperConnectionWriteBackwardArgs& args,
                                                   const Context& context);

/// On a GPU, S is at most 256 and D at most 8192.
struct AttentionResidualCommon {
  Tensor sources;  ///< [..., S, D]
  Tensor weight;   ///< [D], any float
  double eps = 1e-6;
  std::optional<std::string_view> implementation{};
};

struct AttentionResidualArgs : AttentionResidualCommon {
  Tensor x;  ///< [..., D], the dtype of sources
};

struct AttentionResidualBackwardArgs : AttentionResidualCommon {
  Tensor grad_x;

  Tensor grad_sources;
  Tensor grad_weight;
};

/// The sources' sum, weighted by the softmax of the products of `weight` with their RMS norms.
MERGANSER_API void attention_residual(const AttentionResidualArgs& args, const Context& context);
MERGANSER_API void attention_residual_backward(const AttentionResidualBackwardArgs& args,
                                               const Context& context);
MERGANSER_API std::size_t attention_residual_backward_workspace_size(
    const AttentionResidualBackwardArgs& args);

}  // namespace merganser
