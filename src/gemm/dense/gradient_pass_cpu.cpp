#include <array>

#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/common/gating.h"
#include "gemm/dense/gradient_pass.h"
#include "gemm/epilogue/activations_cpu.h"

namespace merganser::matmul {

void GradientPass::run_on_cpu() const {
  // A thread takes some columns of every row, so that no sum is shared.
  constexpr int kWidth = 64;
  parallel_for(ceil_div(columns, kWidth), 20.0 * rows * z_columns(), [&](std::int64_t block) {
    const int first = static_cast<int>(block * kWidth);
    const int count = std::min(kWidth, columns - first);
    const auto sources = [&](int i) {
      return gated ? gated_columns(layout, first + i, columns) : GatedColumns{first + i, 0};
    };
    std::array<double, kWidth> gate_sums{};
    std::array<double, kWidth> up_sums{};

    for (int index = 0; index < rows; ++index) {
      const unsigned batch = by_batch_rows.quotient(index);
      const unsigned row = by_batch_rows.remainder(index);
      const auto load = [&](const Rows& from, std::int64_t column, float absent = 0) {
        return from ? cpu::load(from, batch, row, column) : absent;
      };
      const auto pass_on = [&](float gradient, std::int64_t column) {
        gradient += load(grad_pre_activation, column);
        const float scale = load(row_scale, column, 1) * load(column_scale, column, 1);
        if (grad_acc) cpu::store(scale * gradient, grad_acc, batch, row, column);
        if (grad_c) cpu::store(beta * gradient, grad_c, batch, row, column);
        return gradient;
      };
      for (int i = 0; i < count; ++i) {
        const GatedColumns from = sources(i);
        const float gradient = load(grad_out, first + i);
        const float z = load(pre_activation, from.gate);
        if (gated) {
          const cpu::GatedDual dual =
              cpu::gated_function(activation, clamp, z, load(pre_activation, from.up));
          gate_sums[i] += pass_on(dual.to_gate(gradient), from.gate);
          up_sums[i] += pass_on(dual.to_up(gradient), from.up);
        } else {
          gate_sums[i] += pass_on(cpu::gate_function(activation, z).pass(gradient), from.gate);
        }
      }
    }

    for (int i = 0; grad_bias && i < count; ++i) {
      cpu::store(static_cast<float>(gate_sums[i]), grad_bias, 0, 0, sources(i).gate);
      if (gated) cpu::store(static_cast<float>(up_sums[i]), grad_bias, 0, 0, sources(i).up);
    }
  });
}

}  // namespace merganser::matmul
