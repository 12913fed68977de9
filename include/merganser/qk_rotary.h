#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

// What lies between a layer's projections and its attention, in one launch. On a GPU, heads are a
// multiple of 16 wide and at most 512, and so is R; the offset is a multiple of 8; and rows are
// aligned to 16 bytes.
namespace merganser {

/// What both forms take. The tables, positions, interleaved and offset are rotary_embedding's.
struct RotaryEmbeddingQkCommon {
  Tensor q;  ///< [B, T, H, D]
  Tensor k;  ///< [B, T, HK, D], the dtype of q
  Tensor cos;
  Tensor sin;
  std::optional<Tensor> positions{};
  /// [D]. With one, each head is first normalised, as by rms_norm.
  std::optional<Tensor> q_weight{};
  std::optional<Tensor> k_weight{};
  Tensor q_out;  ///< as q

  bool interleaved = false;
  std::int64_t offset = 0;
  double eps = 1e-6;
  double weight_offset = 0;
  std::optional<std::string_view> implementation{};
};

struct RotaryEmbeddingQkArgs : RotaryEmbeddingQkCommon {
  Tensor k_out;  ///< as k
};

/// The keys go to their cache instead, and the values to theirs, as in append_to_cache.
struct RotaryEmbeddingAppendArgs : RotaryEmbeddingQkCommon {
  Tensor v;             ///< [B, T, HK, DV], the dtype of q
  Tensor k_cache;       ///< updated
  Tensor v_cache;       ///< updated
  Tensor slot_mapping;  ///< [B, T]
  std::optional<Tensor> device_k_scale{};
  std::optional<Tensor> device_v_scale{};

  double k_scale = 1;
  double v_scale = 1;
};

/// Neither needs a workspace.
MERGANSER_API void rotary_embedding_qk(const RotaryEmbeddingQkArgs& args, const Context& context);
MERGANSER_API void rotary_embedding_append(const RotaryEmbeddingAppendArgs& args,
                                           const Context& context);

}  // namespace merganser
