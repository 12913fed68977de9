#pragma once

#include "gemm/quantized/problem.h"

// The layer for a few tokens, in two launches and with no sort: a matrix-vector product for each
// slot. See docs/grouped-kernel.md.
namespace merganser::moe_layer {

// How the experts' matrices are stored.
enum class Storage : std::uint8_t { plain, block_float8, packed };

// One of the two products. A block has 16 of the matrices' rows and one row of `out`. In the first
// that is a slot's; in the second a token's, which adds up its slots in order.
struct SlotProduct {
  static constexpr int kRows = 16;
  static constexpr int kStepBytes = 128;  // of each row, which a warp takes at once

  Storage storage;
  // Unless they are packed, `codes` are the matrices and `scales`, if any, those of 128 x 128
  // blocks.
  matmul::quantized::PackedWeight weight;
  Divisor by_group_size;
  matmul::Affine affine;               // only its vectors count
  std::optional<GateLayout> gating{};  // These three are for the first.
  Activation activation = Activation::identity;
  matmul::GateClamp clamp{};
  View<2> in{};
  View<2> out{};

  int experts;
  int k;
  View<1> expert_ids;
  View<1> weights{};  // of the slots, in the second

  [[nodiscard]] MERGANSER_HOST_DEVICE bool is_first() const { return gating.has_value(); }
  // The vectors that a block multiplies.
  [[nodiscard]] MERGANSER_HOST_DEVICE int vectors() const { return is_first() ? 1 : k; }

  [[nodiscard]] int bits() const {
    return storage == Storage::packed ? matmul::quantized::bits_of(weight.format)
                                      : 8 * size_of(weight.codes.dtype);
  }
  // Of one matrix.
  [[nodiscard]] double bytes() const { return bits() / 8.0 * weight.rows * weight.columns; }
  // Of a row.
  [[nodiscard]] int steps() const { return ceil_div(weight.columns, kStepBytes * 8 / bits()); }
  // The vectors in 16 bits, and a scale for each step.
  [[nodiscard]] std::size_t shared_bytes() const {
    return std::size_t{1} * vectors() * steps() * (kStepBytes * 16 / bits() + sizeof(float));
  }
};

struct FewSlots {
  int tokens;
  SlotProduct products[2];

  // Whether the kernel takes it, and is then faster than sorting.
  [[nodiscard]] bool pays() const;
  void run(const Context& context) const;
};

}  // namespace merganser::moe_layer
