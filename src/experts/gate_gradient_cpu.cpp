#include "core/parallel.h"
#include "core/scalar.h"
#include "experts/gate_gradient.h"
#include "gemm/cpu/activations.h"

namespace merganser::experts {

void GateGradient::run_on_cpu() const {
  parallel_for(slots, 40.0 * slots * width, [&](std::int64_t slot) {
    const std::int64_t row = row_of_slot ? load_index(row_of_slot, slot) : slot;
    const float weight = weights ? cpu::load(weights, slot) : 1;
    double dot = 0;
    for (int i = 0; row >= 0 && i < width; ++i) {
      const cpu::Point first = cpu::gate_function(activation, cpu::load(gate, row, i));
      const cpu::Point second = cpu::up_function(activation, up ? cpu::load(up, row, i) : 1);
      const float hidden = first.value * second.value;
      const float unweighted = g ? cpu::load(g, row, i) : 0;
      dot += unweighted * hidden;
      if (grad_gate) cpu::store(first.pass(weight * unweighted * second.value), grad_gate, row, i);
      if (grad_up) cpu::store(weight * unweighted * first.value * second.slope, grad_up, row, i);
      if (weighted_hidden) cpu::store(weight * hidden, weighted_hidden, row, i);
    }
    if (grad_weights) cpu::store(static_cast<float>(dot), grad_weights, slot);
  });
}

}  // namespace merganser::experts
