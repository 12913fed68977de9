#pragma once

#include <array>
#include <optional>

#include "core/variant.h"
#include "core/view.h"
#include "gemm/common/gating.h"
#include "merganser/gemm.h"

namespace merganser::moe_layer {

// The gates and the ups of a matrix. With no layout, it is all gates. Both are absent if it has no
// memory.
inline std::array<View<2>, 2> gates_and_ups(const Tensor& matrix,
                                            std::optional<GateLayout> layout) {
  View<2> gates(matrix);
  if (!gates || !layout) return {gates, {}};
  const bool interleaved = layout == GateLayout::interleaved;
  const std::int64_t to_ups = gates.offset(0, interleaved ? 1 : matrix.shape[1] / 2);
  if (interleaved) gates.stride[1] *= 2;
  View<2> ups = gates;
  ups.data = static_cast<std::byte*>(ups.data) + to_ups * size_of(ups.dtype);
  return {gates, ups};
}

// The one element-wise pass of moe_backward. A slot with the weight w adds w down h to its token,
// where h = gate(z) up(z). With g = down^T grad_out, which leaves w out:
//
//   grad_weights = the sum of g h,  (grad_gate, grad_up) = the gradient of z given w g,
//   weighted_hidden = w h, from which a product with grad_out makes the gradient of down.
//
// So neither the experts' outputs nor their gradients are needed, as in SonicMoE.
struct GateGradient {
  int slots = 0;
  int width = 0;
  Activation activation = Activation::identity;
  matmul::GateClamp clamp{};
  // As sort_by_expert gives it; if absent, the slot. The grad_weights of a dropped slot is 0, and
  // that of a bad one NaN.
  View<1> row_of_slot{};
  View<1> weights{};  // 1 if absent

  // Each is [slots, width] in one dtype, and only the rows that a slot names are touched.
  View<2> gate{};
  View<2> up{};               // 1 if absent
  View<2> g{};                // absent if only weighted_hidden is wanted
  View<2> grad_gate{};        // optional
  View<2> grad_up{};          // likewise
  View<2> weighted_hidden{};  // optional, and it may be g itself

  View<1> grad_weights{};  // optional

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      run_on_cpu();
    } else {
      launch(context);
    }
  }

 private:
  void run_on_cpu() const;
  void launch(const Context& context) const;
};

}  // namespace merganser::moe_layer
