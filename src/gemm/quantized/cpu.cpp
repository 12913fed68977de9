#include "gemm/dense/cpu.h"

#include <algorithm>

#include "gemm/formats/elements.h"
#include "gemm/grouped/cpu.h"
#include "gemm/quantized/problem.h"

// The CPU's grouped product, whose main loop decodes the weight as it packs its panels.
namespace merganser::matmul::quantized {
namespace {

void read_row(const PackedWeight& weight, Index first, std::span<float> values) {
  constexpr std::size_t kRun = 16;  // which divides every group
  for (std::size_t run = 0; run < values.size(); run += kRun) {
    const ScaleGroup group(weight, first.at_column(first.column + run));
    for (std::size_t i = run; i < std::min(run + kRun, values.size()); ++i)
      values[i] = group[first.at_column(first.column + i)];
  }
}

void read_column(const PackedWeight& weight, Index element, std::span<float> values) {
  for (float& value : values) {
    value = ScaleGroup(weight, element)[element];
    ++element.row;
  }
}

}  // namespace

template <>
Refusal refusal<Tier::cpu>(const QuantizedProduct& product, const Fusion& fusion) {
  return grouped::refusal<Tier::cpu>(product.grouped, fusion);
}

template <>
void multiply<Tier::cpu>(const QuantizedProduct& product, const Fusion& fusion,
                         const Context& /*context*/) {
  grouped::multiply_each(product.grouped, fusion, [&](int group, const auto& p, const auto& f) {
    multiply_on_cpu(p, f, [&](int row, int first, std::span<float> values) {
      if (product.transposed) return read_column(product.weight, {group, first, row}, values);
      read_row(product.weight, {group, row, first}, values);
    });
  });
}

}  // namespace merganser::matmul::quantized
