#include <algorithm>
#include <vector>

#include "gemm/epilogue/activations_cpu.h"
#include "rowwise/common/cpu_rows.h"
#include "rowwise/gate/problem.h"

namespace merganser::rowwise {
namespace {

cpu::GatedDual gated(const GateInputs& p, RowIndex at, int column) {
  return cpu::gated_function(p.activation, p.clamp, cpu::load(p.gate, at.outer, at.head, column),
                             cpu::load(p.up, at.outer, at.head, column));
}

void quantize(const std::vector<float>& row, const Quantized& to, RowIndex at) {
  const std::size_t width = to.groups ? Quantized::kGroup : row.size();
  for (std::size_t first = 0; first < row.size(); first += width) {
    const std::size_t end = std::min(first + width, row.size());
    std::uint32_t amax = 0;
    for (std::size_t i = first; i < end; ++i) amax = std::max(amax, fp8::magnitude_bits(row[i]));
    const fp8::Quantizer quantizer = to.quantizer(amax);
    *to.scales.at<float>(at.outer, at.head, first / width) = quantizer.scale();
    for (std::size_t i = first; i < end; ++i)
      *to.values.at<std::uint8_t>(at.outer, at.head, i) =
          quantizer.value(to.static_scale != nullptr ? quantizer.saturated(row[i]) : row[i]);
  }
}

}  // namespace

void gate_on_cpu(const GateProblem& p, const Context& /*context*/) {
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    std::vector<float> y(p.shape.columns);
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      for (int i = 0; i < p.shape.columns; ++i) {
        y[i] = p.up ? cpu::rounded(gated(p, at, i).value(), p.gate.dtype)
                    : cpu::load(p.gate, at.outer, at.head, i);
        if (p.out) cpu::store(y[i], p.out, at.outer, at.head, i);
      }
      if (!p.out) quantize(y, p.quantized, at);
    }
  });
}

void gate_backward_on_cpu(const GateBackwardProblem& p, const Context& /*context*/) {
  for_each_batch(p.shape, [&](std::int64_t /*batch*/, int first, int end) {
    for (int row = first; row < end; ++row) {
      const RowIndex at = p.shape.index(row);
      for (int i = 0; i < p.shape.columns; ++i) {
        const cpu::GatedDual dual = gated(p, at, i);
        const float gradient = cpu::load(p.grad_out, at.outer, at.head, i);
        cpu::store(dual.to_gate(gradient), p.grad_gate, at.outer, at.head, i);
        cpu::store(dual.to_up(gradient), p.grad_up, at.outer, at.head, i);
      }
    }
  });
}

}  // namespace merganser::rowwise
