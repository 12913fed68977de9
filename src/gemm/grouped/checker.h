#pragma once

#include <optional>
#include <string_view>

#include "gemm/common/checker.h"
#include "gemm/common/options.h"
#include "gemm/grouped/plan.h"
#include "merganser/experts.h"

// The checks that the grouped operators share.
namespace merganser::matmul::grouped {

inline constexpr std::array kScaledTypes{DType::float8_e4m3fn};

struct GroupedRows {
  Groups groups;
  Rows rows;
};

GroupedRows check_grouped_rows(const Check& check, const GroupedRowsArgs& args);
// It acts only under MERGANSER_CHECK=1.
void check_sizes_and_indices(const Check& check, const GroupedRowsArgs& args,
                             const Context& context);

// [M, N], before any gate.
Sizes product_sizes(const auto& args, const Outputs& out) {
  return {out.of(args.row_indices.value_or(args.x))[0],
          out.of(args.weight)[args.transpose_weight ? 1 : 2]};
}

// What the forward and the backward pass both know once the inputs are checked.
struct Layer {
  ProductChecker product;
  Groups groups;
  Rows rows;
  Activation activation;
  std::optional<GateLayout> gate_layout;
  float gate_limit;
  std::int64_t columns;  // of the result

  [[nodiscard]] Shape shape(std::int64_t width) const { return {2, {groups.rows, width}}; }
  // That of the forward pass.
  [[nodiscard]] Fusion fusion(const std::optional<Tensor>& bias, const Tensor& out,
                              const std::optional<Tensor>& pre_activation) const;
};

Layer check_layer(const Check& check, const GroupedGemmCommon& args,
                  std::span<const DType> dtypes = kFloatTypes);

inline constexpr std::tuple kCommonFields{
    field(Role::input, "x", &GroupedGemmCommon::x),
    field(Role::input, "weight", &GroupedGemmCommon::weight),
    field(Role::input, "group_sizes", &GroupedGemmCommon::group_sizes),
    field(Role::input, "bias", &GroupedGemmCommon::bias),
    field(Role::input, "row_indices", &GroupedGemmCommon::row_indices),
    field(Role::option, "activation", &GroupedGemmCommon::activation),
    field(Role::option, "gate_layout", &GroupedGemmCommon::gate_layout),
    field(Role::option, "gate_limit", &GroupedGemmCommon::gate_limit),
    field(Role::option, "transpose_weight", &GroupedGemmCommon::transpose_weight),
    field(Role::option, "implementation", &GroupedGemmCommon::implementation),
    field(Role::option, "batch_invariant", &GroupedGemmCommon::batch_invariant),
};

void check_extents(const Check& check, std::string_view name, const Tensor& tensor);

inline std::int64_t blocks_in(std::int64_t size) {
  return ceil_div<std::int64_t>(size, kScaleBlock);
}

// One scale for each 128 x 128 of a stack of matrices. `axes` spells their shape.
void check_block_scales(const Check& check, std::string_view name, const Tensor& scales,
                        const Tensor& weight, std::string_view axes);
// With concatenated gates, no block of scales may cover both gates and ups.
void check_scaled_halves(const Check& check, std::string_view name, std::int64_t half);

}  // namespace merganser::matmul::grouped
