#pragma once

#include <string_view>

#include "core/variant.h"
#include "merganser/tensor.h"

// What batch_invariant changes. Within a variant, every tile adds a row's terms in the same order,
// so tiles may follow the batch. Under the option, these do not:
//
//   the variant                 InvariantRows
//   the splits of K             none, or with a quantised weight one count for every batch
//   the GEMV kernel             it is not used, for no tile has its order
//   float8 activations (W4A8)   few tokens multiply in float8 too
namespace merganser::matmul {

// A step of a plan that only refuses, so that the weight and the rows' length alone choose the
// variant. A lone row has no stride, and would suit TMA where several do not.
class InvariantRows {
 public:
  // For a tensor of the caller's, as [..., K]. Scratch tensors are always aligned.
  InvariantRows(std::string_view name, const Tensor& rows) : name_(name), rows_(rows) {}

  template <Tier kTier>
  [[nodiscard]] Refusal refusal() const {
    return kTier == Tier::cpu ? Refusal() : gpu_refusal(kTier != Tier::sm80);
  }
  template <Tier>
  void run(const Context& /*context*/) const {}

 private:
  [[nodiscard]] MERGANSER_API Refusal gpu_refusal(bool uses_tma) const;

  std::string_view name_;
  Tensor rows_;
};

}  // namespace merganser::matmul
