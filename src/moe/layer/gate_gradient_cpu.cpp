#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/epilogue/activations_cpu.h"
#include "moe/layer/gate_gradient.h"
#include "moe/routing/problem.h"

namespace merganser::moe_layer {

void GateGradient::run_on_cpu() const {
  parallel_for(slots, 40.0 * slots * width, [&](std::int64_t index) {
    const auto slot = static_cast<int>(index);
    const int row = row_of_slot ? routing::named_row(slots, row_of_slot, slot) : slot;
    const float weight = weights ? cpu::load(weights, slot) : 1;
    double dot = routing::empty_sum(row);
    for (int i = 0; row >= 0 && i < width; ++i) {
      const cpu::GatedDual dual = cpu::gated_function(activation, clamp, cpu::load(gate, row, i),
                                                      up ? cpu::load(up, row, i) : 1);
      const float hidden = dual.value();
      const float unweighted = g ? cpu::load(g, row, i) : 0;
      dot += unweighted * hidden;
      if (grad_gate) cpu::store(dual.to_gate(weight * unweighted), grad_gate, row, i);
      if (grad_up) cpu::store(dual.to_up(weight * unweighted), grad_up, row, i);
      if (weighted_hidden) cpu::store(weight * hidden, weighted_hidden, row, i);
    }
    if (grad_weights) cpu::store(static_cast<float>(dot), grad_weights, slot);
  });
}

}  // namespace merganser::moe_layer
