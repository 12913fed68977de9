#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

namespace merganser {

struct RotaryEmbeddingArgs {
  Tensor x;    ///< [B, T, H, D], with an even D
  Tensor cos;  ///< broadcasts to [B, T, R / 2], or is [P, R / 2] beside positions; any float
  Tensor sin;  ///< as cos
  Tensor out;  ///< as x
  bool inverse = false;
  std::optional<std::string_view> implementation{};
  /// Broadcasts to [B, T]: each token's row of the tables. One outside them turns into NaN.
  std::optional<Tensor> positions{};
  bool interleaved = false;  ///< pair i is channels 2 i and 2 i + 1, and not i and i + R / 2
  std::int64_t offset = 0;   ///< the first of the R channels that turn
};

/// Turns pair i of each head by angle i of its token, or with `inverse` back. The other channels
/// are copied.
MERGANSER_API void rotary_embedding(const RotaryEmbeddingArgs& args, const Context& context);

}  // namespace merganser
