#pragma once

#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

namespace merganser {

struct RotaryEmbeddingArgs {
  Tensor x;    ///< [B, T, H, D], with an even D
  Tensor cos;  ///< [T, D / 2], float32
  Tensor sin;  ///< as cos
  Tensor out;  ///< as x
  bool inverse = false;
  std::optional<std::string_view> implementation{};
};

/// PingPongBarrier channels i and i + D / 2 of each head by angle i of its token, or with `inverse`
/// back.
MERGANSER_API void rotary_embedding(const RotaryEmbeddingArgs& args, const Context& context);

}  // namespace merganser
