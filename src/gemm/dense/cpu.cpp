#include "gemm/dense/cpu.h"

#include <algorithm>

#include "core/parallel.h"
#include "core/scalar.h"
#include "gemm/common/gating.h"
#include "gemm/common/product.h"
#include "gemm/epilogue/activations_cpu.h"

// The plainest statement of what a Fusion means.
namespace merganser::matmul {
namespace {

// One row of one batch, in whichever matrix.
struct Row {
  const int (&batch)[2];
  int row;

  [[nodiscard]] float load(const Matrix& matrix, std::int64_t column, float absent = 0) const {
    return matrix ? cpu::load(matrix, batch[0], batch[1], row, column) : absent;
  }
  void store(float value, const Matrix& matrix, std::int64_t column) const {
    if (matrix) cpu::store(value, matrix, batch[0], batch[1], row, column);
  }
};

float apply(const Affine& affine, float acc, Row at, int column) {
  float z = acc * affine.alpha * at.load(affine.row_scale, column, 1) *
            at.load(affine.column_scale, column, 1);
  if (affine.c) z += affine.beta * at.load(affine.c, column);
  return z + at.load(affine.bias, column);
}

void activate(const Fusion& f, float z, Row at, int column) {
  at.store(z, f.pre_activation, column);
  at.store(cpu::gate_function(f.activation, z).value, f.out, column);
}

void gate(const Fusion& f, const GateClamp& clamp, float gate, float up, Row at, int column,
          GatedColumns from) {
  at.store(cpu::gated_function(f.activation, clamp, gate, up).value(), f.out, column);
  clamp.round_away(gate, up);
  at.store(gate, f.pre_activation, from.gate);
  at.store(up, f.pre_activation, from.up);
}

void differentiate(const Fusion& f, float gradient, Row at, int column) {
  const cpu::Dual dual = cpu::gate_function(f.activation, at.load(f.pre_activation, column));
  at.store(dual.pass(gradient), f.out, column);
  at.store(dual.value, f.activated, column);
}

void differentiate_gated(const Fusion& f, const GateClamp& clamp, float gradient, Row at,
                         int column, GatedColumns from) {
  const cpu::GatedDual dual =
      cpu::gated_function(f.activation, clamp, at.load(f.pre_activation, from.gate),
                          at.load(f.pre_activation, from.up));
  at.store(dual.to_gate(gradient), f.out, from.gate);
  at.store(dual.to_up(gradient), f.out, from.up);
  at.store(dual.value(), f.activated, column);
}

// Whether two columns make one result. A block then lists each gate's column and its up's in turn.
bool pairs_columns(const Fusion& f) { return f.gating && !f.backward; }

void finish(const Product& p, const Fusion& f, const cpu::Block& block, const cpu::Accumulator& acc,
            int first_result) {
  const GateClamp clamp = f.clamp();
  const std::vector<int>& columns = block.columns;
  for (std::size_t i = 0; i < block.rows.size(); ++i) {
    const Row at{block.batch, block.rows[i]};
    const auto z = [&](std::size_t j) { return apply(f.affine, acc(i, j), at, columns[j]); };
    int column = first_result;
    for (std::size_t j = 0; j < columns.size(); j += pairs_columns(f) ? 2 : 1, ++column) {
      if (pairs_columns(f)) {
        gate(f, clamp, z(j), z(j + 1), at, column, {columns[j], columns[j + 1]});
      } else if (f.gating) {
        differentiate_gated(f, clamp, z(j), at, column, gated_columns(*f.gating, column, p.n));
      } else if (f.backward) {
        differentiate(f, z(j), at, column);
      } else {
        activate(f, z(j), at, column);
      }
    }
  }
}

}  // namespace

template <>
Refusal refusal<Tier::cpu>(const Product& /*product*/, const Fusion& /*fusion*/) {
  return {};
}

template <>
void multiply<Tier::cpu>(const Product& p, const Fusion& f, const Context& /*context*/) {
  multiply_on_cpu(p, f, {});
}

void multiply_on_cpu(const Product& p, const Fusion& f, const cpu::RowReader& read_b) {
  if (p.empty()) return;
  const int columns_per_result = pairs_columns(f) ? 2 : 1;
  const int results = p.n / columns_per_result;
  const int block_results = cpu::kBlockColumns / columns_per_result;
  const std::int64_t across = ceil_div(results, block_results);
  const std::int64_t per_batch = across * ceil_div(p.m, cpu::kBlockRows);
  const std::int64_t batches = std::int64_t{p.batches[0]} * p.batches[1];
  // Packing and the epilogue take an element at a time, and the products a vector.
  const double cost = 1.0 * batches * p.n * (p.m * (p.k / 8.0 + 20) + p.k);

  parallel_for(batches * per_batch, cost, [&](std::int64_t index) {
    const auto batch = static_cast<int>(index / per_batch);
    const auto first_row = static_cast<int>(index % per_batch / across * cpu::kBlockRows);
    const auto first_result = static_cast<int>(index % across * block_results);
    cpu::Block block{.batch = {batch / p.batches[1], batch % p.batches[1]}};
    for (int row = first_row; row < std::min(p.m, first_row + cpu::kBlockRows); ++row)
      block.rows.push_back(row);
    for (int j = first_result; j < std::min(results, first_result + block_results); ++j) {
      if (f.gating && !f.backward) {
        const auto [gate, up] = gated_columns(*f.gating, j, results);
        block.columns.insert(block.columns.end(), {static_cast<int>(gate), static_cast<int>(up)});
      } else {
        block.columns.push_back(j);
      }
    }
    finish(p, f, block, cpu::Accumulator(p, block, read_b), first_result);
  });
}

}  // namespace merganser::matmul
