#pragma once

#include "gemm/grouped/plan.h"
#include "gemm/quantized/problem.h"

// A grouped product as a step of a StepPlan, with a weight that may be quantised.
namespace merganser::matmul::quantized {

struct Weight {
  Tensor values;  // [..., N, K]. If it is packed, they have no memory and the dtype of x.
  std::optional<PackedWeight> packed{};
  Matrix tensor_scale{};  // with a stride for each matrix alone
  bool is_transposed = false;

  [[nodiscard]] Weight transposed() const {
    return {matmul::transposed(values), packed, tensor_scale, !is_transposed};
  }
};

class Multiplication {
 public:
  // As grouped::Multiplication::ragged_m.
  Multiplication(const grouped::Groups& groups, const grouped::Rows& rows, const Weight& weight,
                 const Fusion& fusion)
      : plain_(grouped::Multiplication::ragged_m(groups, rows, weight.values, fusion)),
        packed_(weight.packed),
        transposed_(weight.is_transposed) {
    if (!packed_) return;
    plain_.grouped.product.b = {};
    plain_.fusion.affine.row_scale = weight.tensor_scale;
  }

  // The step without its weight, for further settings.
  grouped::Multiplication* operator->() { return &plain_; }

  [[nodiscard]] static std::size_t workspace_size() { return grouped::kMultiplyWorkspace; }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    if (!packed_) return plain_.refusal<kTier>();
    return quantized::refusal<kTier>({plain_.grouped, *packed_, transposed_}, plain_.fusion);
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if (!packed_) return plain_.run<kTier>(context);
    quantized::multiply<kTier>({plain_.grouped, *packed_, transposed_}, plain_.fusion, context);
    plain_.check_indices<kTier>(context);
  }

 private:
  grouped::Multiplication plain_;
  std::optional<PackedWeight> packed_;
  bool transposed_;
};

}  // namespace merganser::matmul::quantized
