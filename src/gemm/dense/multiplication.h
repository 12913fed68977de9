#pragma once

#include <array>
#include <optional>
#include <vector>

#include "gemm/common/product.h"

namespace merganser::matmul {

// A Product and its Fusion, as checked tensors. Each is [..., rows, columns], and broadcasts along
// the axes that it lacks.
struct Operands {
  Tensor a;  // [..., M, K]
  Tensor b;  // [..., N, K]
  std::optional<Tensor> a_block_scale{};
  std::optional<Tensor> b_block_scale{};
  std::optional<Tensor> c{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> row_scale{};
  std::optional<Tensor> column_scale{};
  std::optional<Tensor> pre_activation{};
  std::optional<Tensor> activated{};
  Tensor out;

  double alpha = 1;
  double beta = 1;
  Activation activation = Activation::identity;
  std::optional<GateLayout> gating{};
  float gate_limit = kNoGateLimit;
  bool backward = false;
  Tiling tiling{};
  bool batch_invariant = false;
};

// Any number of batch axes, in the fewest launches. Neighbouring axes merge where every operand's
// strides allow, and into M where they share b. The host loops over any but the two longest.
class Multiplication {
 public:
  explicit Multiplication(const Operands& operands);

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    if ((kTier == Tier::cpu || kTier == Tier::sm100) && first_.product.tiling.rows != 0)
      return "takes no tiling";
    for (std::int64_t i = 0; i < launches(); ++i) {
      const Launch each = launch(i);
      if (Refusal refusal = matmul::refusal<kTier>(each.product, each.fusion)) return refusal;
    }
    return {};
  }

  template <Tier kTier>
  void run(const Context& context) const {
    for (std::int64_t i = 0; i < launches(); ++i) {
      const Launch each = launch(i);
      if (!each.product.empty()) multiply<kTier>(each.product, each.fusion, context);
    }
  }

  static constexpr int kMatrices = 11;

  struct Launch {
    Product product;
    Fusion fusion;

    std::array<Matrix*, kMatrices> matrices();
  };
  struct Axis {
    std::int64_t size;
    std::array<std::int64_t, kMatrices> strides;
  };

  [[nodiscard]] std::int64_t launches() const;
  [[nodiscard]] Launch launch(std::int64_t index) const;

 private:
  Launch first_;
  std::vector<Axis> loops_;
};

}  // namespace merganser::matmul
