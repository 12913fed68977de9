#pragma once

#include "gemm/formats/packed_weight.h"

// Products of matrices with a few vectors, whose time is that of reading the matrices. See
// docs/quantized-kernel.md.
namespace merganser::matmul::gemv {

// How the matrices are stored.
enum class Storage : std::uint8_t { plain, block_float8, packed };

// Each slot is a vector and the matrix that it meets. Slot s reads row s / repeats of `in`, and its
// weighted product adds to row s / terms of the outputs. One of those two counts is 1.
struct Gemv {
  Storage storage = Storage::packed;
  // Unless they are packed, `codes` are the matrices and `scales`, if any, those of 128 x 128
  // blocks.
  quantized::PackedWeight weight;
  View<2> in;

  Affine affine{};  // only its column_scale and bias, which are each slot's
  Activation activation = Activation::identity;
  std::optional<GateLayout> gating{};
  GateClamp clamp{};
  View<2> pre_activation{};
  View<2> out;

  int slots;
  int repeats = 1;
  int terms = 1;
  int experts = 1;
  // Of a token's repeats or terms, the last so many take the last experts, and have no ids.
  int shared = 0;
  View<1> expert_ids{};  // A negative one drops its slot, and one past `experts` gives NaN.
  View<1> weights{};
  View<1> shared_weights{};
  // Whether the kernel before is a Gemv, which wrote nothing of this one's but `in`.
  bool follows_gemv = false;

  [[nodiscard]] int bits() const {
    return storage == Storage::packed ? quantized::bits_of(weight.format)
                                      : 8 * size_of(weight.codes.dtype);
  }
  // Of one matrix.
  [[nodiscard]] double bytes() const { return bits() / 8.0 * weight.rows * weight.columns; }
  // How many matrices random slots name.
  [[nodiscard]] double expected_experts() const;
  // Whether `run` takes it.
  [[nodiscard]] bool fits() const;
};

// On Hopper.
void run(const Gemv& gemv, const Context& context);

}  // namespace merganser::matmul::gemv
