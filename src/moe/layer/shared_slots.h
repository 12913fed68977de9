#pragma once

#include "gemm/formats/elements.h"

namespace merganser::moe_layer {

// Gives each token a slot for each shared expert, after its routed ones, or takes the gradients of
// their weights apart again. All three are [tokens, slots].
struct SharedSlots {
  int tokens;
  int routed;
  int shared;
  matmul::Matrix of_routed, of_shared, of_all;

  // Only for joining.
  int experts = 0;
  View<1> expert_ids{};
  std::int32_t* all_ids = nullptr;

  [[nodiscard]] MERGANSER_HOST_DEVICE int slots() const { return tokens * (routed + shared); }

  MERGANSER_HOST_DEVICE void operator()(int slot) const {
    using namespace matmul::quantized;
    const Index all{0, slot / (routed + shared), slot % (routed + shared)};
    const bool is_routed = all.column < routed;
    const Index own = all.at_column(is_routed ? all.column : all.column - routed);
    const matmul::Matrix& part = is_routed ? of_routed : of_shared;
    if (all_ids == nullptr) {
      if (part) store_real(load_real(of_all, all), part, own);
      return;
    }
    store_real(load_real(part, own), of_all, all);
    const std::int64_t id = is_routed ? load_index(expert_ids, own.row * routed + own.column)
                                      : experts - shared + own.column;
    all_ids[slot] = id < 0 ? -1 : id > experts ? experts : static_cast<std::int32_t>(id);
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      for (int slot = 0; slot < slots(); ++slot) (*this)(slot);
    } else {
      launch(context);
    }
  }

 private:
  void launch(const Context& context) const;
};

}  // namespace merganser::moe_layer
