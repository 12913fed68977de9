#pragma once

#include <cstdint>

#include "core/view.h"
#include "merganser/context.h"
#include "rotary/rotation.h"

namespace merganser::rotary {

// A checked call. Kernels take it by value.
struct Problem {
  View<4> x, out;  // [B, T, H, D]
  Rotation rotation;
  std::int64_t batches, tokens, heads;

  struct Row {
    std::int64_t batch, token, head;
  };

  [[nodiscard]] MERGANSER_HOST_DEVICE std::int64_t rows() const { return batches * tokens * heads; }
  [[nodiscard]] MERGANSER_HOST_DEVICE Row row(std::int64_t index) const {
    return {
        .batch = index / heads / tokens, .token = index / heads % tokens, .head = index % heads};
  }
};

void rotate_cpu(const Problem& problem, const Context& context);
void rotate_vectors(const Problem& problem, const Context& context);
void rotate_scalars(const Problem& problem, const Context& context);

}  // namespace merganser::rotary
