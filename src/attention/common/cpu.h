#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/common/batch.h"
#include "core/scalar.h"

// What the CPU tiers of paged attention, append and merge share.
namespace merganser::attention {

// A mean of vectors that are weighted by the exponentials of their logits.
class WeightedMean {
 public:
  explicit WeightedMean(int size) : sum_(size) {}

  void add(double logit, std::span<const float> values) {
    if (logit == -INFINITY) return;
    const double peak = std::max(peak_, logit);
    const double old_factor = std::exp(peak_ - peak);
    const double factor = std::exp(logit - peak);
    peak_ = peak;
    weight_ = weight_ * old_factor + factor;
    for (std::size_t i = 0; i < sum_.size(); ++i)
      sum_[i] = sum_[i] * old_factor + values[i] * factor;
  }

  void store(float scale, const View<4>& out, const View<3>& lse, std::int64_t batch,
             std::int64_t token, std::int64_t head) const {
    const double factor = weight_ == 0 ? 0 : scale / weight_;
    for (std::size_t i = 0; i < sum_.size(); ++i)
      cpu::store(static_cast<float>(sum_[i] * factor), out, batch, token, head, i);
    if (lse) cpu::store(static_cast<float>(peak_ + std::log(weight_)), lse, batch, token, head);
  }

 private:
  double peak_ = -INFINITY;
  double weight_ = 0;
  std::vector<double> sum_;
};

template <typename... Index>
void load_row(std::span<float> row, const View<4>& view, Index... index) {
  for (std::size_t i = 0; i < row.size(); ++i) row[i] = cpu::load(view, index..., i);
}

inline bool boundaries_in_order(const Batch& batch) {
  for (int entry = 0; entry < batch.entries(); ++entry) {
    if (!batch.in_order(entry)) return false;
  }
  return true;
}

}  // namespace merganser::attention
