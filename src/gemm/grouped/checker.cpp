#include "gemm/grouped/checker.h"

#include "core/row_index.h"

namespace merganser::matmul::grouped {
namespace {

constexpr std::int64_t kMaxRowIndices = std::int64_t{1} << 30;

std::int64_t row_count(const GroupedRowsArgs& args) {
  return args.row_indices.value_or(args.x).shape[0];
}

}  // namespace

GroupedRows check_grouped_rows(const Check& check, const GroupedRowsArgs& args) {
  check.rank("x", args.x, 2, "M, K");
  check.rank("group_sizes", args.group_sizes, 1, "E");
  check.dtype("group_sizes", args.group_sizes, kIndexTypes);
  check_extents(check, "x", args.x);
  check_extents(check, "group_sizes", args.group_sizes);
  Rows rows{args.x};
  if (args.row_indices) {
    check.rank("row_indices", *args.row_indices, 1, "M");
    check.dtype("row_indices", *args.row_indices, kIndexTypes);
    check.that(row_count(args) <= kMaxRowIndices, "row_indices",
               "expected a size from 0 to 2^30, got ", row_count(args));
    rows.indices = View<1>(*args.row_indices);
  }
  return {.groups = {.count = static_cast<int>(args.group_sizes.shape[0]),
                     .rows = static_cast<int>(row_count(args)),
                     .sizes = View<1>(args.group_sizes)},
          .rows = rows};
}

void check_sizes_and_indices(const Check& check, const GroupedRowsArgs& args,
                             const Context& context) {
  const std::vector<std::int64_t> sizes = entries_to_check(args.group_sizes, context);
  std::int64_t left = row_count(args);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    check.that(sizes[i] >= 0 && sizes[i] <= left, "group_sizes", "expected entry ", i,
               " from 0 to ", left, ", which is what is left of ", row_count(args), " rows, got ",
               sizes[i]);
    left -= sizes[i];
  }
  if (args.row_indices)
    check_below(check, "row_indices", *args.row_indices, args.x.shape[0], context);
}

Layer check_layer(const Check& check, const GroupedGemmCommon& args,
                  std::span<const DType> dtypes) {
  const auto [groups, rows] = check_grouped_rows(check, args);
  check.rank("weight", args.weight, 3, args.transpose_weight ? "E, N, K" : "E, K, N");
  const ProductChecker product(check, {"x", args.x}, {"weight", args.weight, args.transpose_weight},
                               dtypes);
  check.shape("group_sizes", args.group_sizes, {args.weight.shape[0]}, "E");
  const Activation activation = args.activation.value_or(Activation::identity);
  const Layer layer{.product = product,
                    .groups = groups,
                    .rows = rows,
                    .activation = activation,
                    .gate_layout = args.gate_layout,
                    .gate_limit = check_gate_limit(check, args.gate_limit, activation,
                                                   args.gate_layout.has_value(), "a gate_layout"),
                    .columns = product.activated_columns(activation, args.gate_layout.has_value(),
                                                         "a gate_layout")};
  check.operand("bias", args.bias, {groups.count, product.n()}, "E, N", kFloatTypes);
  return layer;
}

Fusion Layer::fusion(const std::optional<Tensor>& bias, const Tensor& out,
                     const std::optional<Tensor>& pre_activation) const {
  product.distinct("out", out);
  product.distinct("pre_activation", pre_activation);
  return {.affine = {.bias = bias_of(bias)},
          .activation = activation,
          .gating = gate_layout,
          .gate_limit = gate_limit,
          .pre_activation = matrix_of(pre_activation),
          .out = matrix_of(out)};
}

void check_extents(const Check& check, std::string_view name, const Tensor& tensor) {
  constexpr int kMost = Product::kMaxExtent;
  for (const std::int64_t size : shape_of(tensor))
    check.that(size <= kMost, name, "expected sizes of at most ", kMost, ", got ", size);
}

void check_block_scales(const Check& check, std::string_view name, const Tensor& scales,
                        const Tensor& weight, std::string_view axes) {
  check.shape(name, scales,
              {weight.shape[0], blocks_in(weight.shape[1]), blocks_in(weight.shape[2])}, axes);
  check.dtype(name, scales, DType::float32);
}

void check_scaled_halves(const Check& check, std::string_view name, std::int64_t half) {
  check.that(half % kScaleBlock == 0, name, "expected a multiple of 128 gates in float8, got ",
             half);
}

}  // namespace merganser::matmul::grouped
