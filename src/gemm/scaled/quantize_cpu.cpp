#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/scaled/quantize.h"
#include "gemm/scaled/quantizer.h"

namespace merganser::fp8 {
namespace {

// Equal rectangles that cover x. Each has a scale of its own, unless one serves the whole tensor.
class Regions {
 public:
  explicit Regions(const QuantizeProblem& p)
      : p_(p),
        height_(p.granularity == Granularity::block ? kScaleBlock : 1),
        width_(width_for(p)),
        down_(ceil_div<std::int64_t>(p.rows, height_)),
        across_(p.granularity == Granularity::row ? 1 : ceil_div<std::int64_t>(p.columns, width_)) {
  }

  [[nodiscard]] std::int64_t count() const { return p_.batches * down_ * across_; }

  [[nodiscard]] std::uint32_t amax(std::int64_t index) const {
    std::uint32_t result = 0;
    for_each_element(index, [&](auto... at) {
      result = std::max(result, magnitude_bits(cpu::load(p_.x, at...)));
    });
    return result;
  }

  void write_values(std::int64_t index, const Quantizer& quantizer) const {
    for_each_element(index, [&](auto... at) {
      *p_.values.at<std::uint8_t>(at...) = quantizer.value(cpu::load(p_.x, at...));
    });
  }

  void write_scale(std::int64_t index, const Quantizer& quantizer) const {
    *p_.scales.at<float>(index / across_ / down_, index / across_ % down_, index % across_) =
        quantizer.scale();
  }

 private:
  static int width_for(const QuantizeProblem& p) {
    constexpr int kShareOfOneThread = 1 << 14;
    if (p.granularity == Granularity::tensor) return kShareOfOneThread;
    return p.granularity == Granularity::row ? p.columns : kScaleBlock;
  }

  // Calls visit(batch, row, column).
  void for_each_element(std::int64_t index, const auto& visit) const {
    const std::int64_t batch = index / across_ / down_;
    const std::int64_t top = index / across_ % down_ * height_;
    const std::int64_t left = index % across_ * width_;
    const auto bottom = std::min<std::int64_t>(top + height_, p_.rows);
    const auto right = std::min<std::int64_t>(left + width_, p_.columns);
    for (std::int64_t row = top; row < bottom; ++row) {
      for (std::int64_t column = left; column < right; ++column) visit(batch, row, column);
    }
  }

  const QuantizeProblem& p_;
  int height_;
  int width_;
  std::int64_t down_;
  std::int64_t across_;
};

}  // namespace

void run_on_cpu(const QuantizeProblem& p, const Context& /*context*/) {
  const Regions regions(p);
  const double cost = 20.0 * p.batches * p.rows * p.columns;
  if (p.granularity != Granularity::tensor) {
    parallel_for(regions.count(), cost, [&](std::int64_t index) {
      const Quantizer quantizer(regions.amax(index));
      regions.write_scale(index, quantizer);
      regions.write_values(index, quantizer);
    });
    return;
  }
  std::vector<std::uint32_t> amax(regions.count());
  parallel_for(regions.count(), cost,
               [&](std::int64_t index) { amax[index] = regions.amax(index); });
  const Quantizer quantizer(amax.empty() ? 0 : std::ranges::max(amax));
  *p.scales.at<float>(0) = quantizer.scale();
  parallel_for(regions.count(), cost,
               [&](std::int64_t index) { regions.write_values(index, quantizer); });
}

}  // namespace merganser::fp8
