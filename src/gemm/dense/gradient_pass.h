#pragma once

#include <algorithm>
#include <optional>

#include "core/divisor.h"
#include "core/variant.h"
#include "core/view.h"
#include "gemm/common/gating.h"
#include "merganser/gemm.h"

namespace merganser::matmul {

// What a backward pass does before its products, in one sweep over memory. With z the
// pre-activation, and each operand but grad_out optional:
//
//   grad_z = grad_out activation'(z) + grad_pre_activation
//   grad_acc = row_scale column_scale grad_z,  grad_c = beta grad_z
//   grad_bias = the sum of the rows of grad_z
struct GradientPass {
  using Rows = View<3>;  // [batch, row, column]

  int rows = 0;  // of all batches
  Divisor by_batch_rows{};
  int columns = 0;  // of grad_out. With a gate, the others have twice as many.
  Activation activation = Activation::identity;
  bool gated = false;
  GateLayout layout = GateLayout::concat;
  GateClamp clamp{};
  float beta = 1;

  Rows grad_out{};
  Rows pre_activation{};
  Rows grad_pre_activation{};
  Rows row_scale{};
  Rows column_scale{};

  Rows grad_acc{};
  Rows grad_c{};
  Rows grad_bias{};
  Rows partial_sums{};  // in the workspace: a row of float32 for each group, if there are several

  [[nodiscard]] int z_columns() const { return gated ? 2 * columns : columns; }

  // A GPU's blocks each sum one group of the rows. The shape alone fixes the order of additions.
  [[nodiscard]] int groups() const {
    constexpr int kFewestRows = 64;
    constexpr int kMostGroups = 1024;
    constexpr int kColumnsThatFillACard = 1 << 20;
    const int enough = std::min(kColumnsThatFillACard / std::max(columns, 1), kMostGroups);
    return std::max(std::min(rows / kFewestRows, enough), 1);
  }

  template <Tier kTier>
  void run(const Context& context) const {
    if constexpr (kTier == Tier::cpu) {
      run_on_cpu();
    } else {
      launch(context);
    }
  }

 private:
  void run_on_cpu() const;
  void launch(const Context& context) const;
};

}  // namespace merganser::matmul
