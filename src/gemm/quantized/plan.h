#pragma once

#include "gemm/gemv/problem.h"
#include "gemm/grouped/plan.h"
#include "gemm/quantized/problem.h"
#include "gemm/quantized/rounding.h"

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
    plain_.fusion.affine.column_scale = weight.tensor_scale;
  }

  // Rounds the rows first, in the plan's workspace. `name` is the weight's.
  void round_to(const Check& check, std::string_view name, std::optional<Precision> precision,
                auto& plan) {
    if (!precision) return;
    check_float8_weight(check, name);
    const Product& p = plain_.grouped.product;
    set_rounding(plan.scratch(p.m, p.k, p.a.dtype), plan.scratch(p.m, DType::float32));
  }

  Multiplication& invariant(bool batch_invariant) {
    plain_.grouped.product.batch_invariant = batch_invariant;
    return *this;
  }

  // The step without its weight, for further settings.
  grouped::Multiplication* operator->() { return &plain_; }

  [[nodiscard]] static std::size_t workspace_size() { return grouped::kMultiplyWorkspace; }

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    if (!packed_) return plain_.refusal<kTier>();
    if (kTier != Tier::cpu && rounding_ && rounding_->rows > 0 && !rounding_->in.rows_aligned(16))
      return "needs the rows of x to be contiguous, and aligned to 16 bytes";
    return quantized::refusal<kTier>(product(kTier), plain_.fusion);
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if (!packed_) return plain_.run<kTier>(context);
    const QuantizedProduct own = product(kTier);
    if (std::optional<RowRounding> rounding = rounding_) {
      rounding->values.dtype = own.grouped.product.a.dtype;
      if constexpr (kTier == Tier::cpu) {
        rounding->run_on_cpu();
      } else {
        rounding->launch(context);
      }
    }
    if constexpr (kTier == Tier::sm90) {
      if (const std::optional<gemv::Gemv> few = as_gemv(own)) return gemv::run(*few, context);
    }
    quantized::multiply<kTier>(own, plain_.fusion, context);
    plain_.check_indices<kTier>(context);
  }

 private:
  void check_float8_weight(const Check& check, std::string_view name) const;
  void set_rounding(const Tensor& values, const Tensor& scales);
  // Of the rows as they are rounded, if they are.
  [[nodiscard]] QuantizedProduct product(Tier tier) const;
  [[nodiscard]] std::optional<gemv::Gemv> as_gemv(const QuantizedProduct& product) const;

  grouped::Multiplication plain_;
  std::optional<PackedWeight> packed_;
  bool transposed_;
  std::optional<RowRounding> rounding_{};
};

}  // namespace merganser::matmul::quantized
