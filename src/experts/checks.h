#pragma once

#include <optional>
#include <string_view>

#include "core/check.h"
#include "experts/steps.h"
#include "merganser/experts.h"

// The checks that several of the experts' operators share.
namespace merganser::experts {

inline constexpr std::array kScaledTypes{DType::float8_e4m3fn};

struct GroupedRows {
  Groups groups;
  Rows rows;
};

GroupedRows check_grouped_rows(const Check& check, const GroupedRowsArgs& args);
// It acts only under MERGANSER_CHECK=1.
void check_sizes_and_indices(const Check& check, const GroupedRowsArgs& args,
                             const Context& context);

void check_extents(const Check& check, std::string_view name, const Tensor& tensor);

inline std::int64_t blocks_in(std::int64_t size) {
  return ceil_div<std::int64_t>(size, matmul::kScaleBlock);
}

// One scale for each 128 x 128 of a stack of matrices. `axes` spells their shape.
void check_block_scales(const Check& check, std::string_view name, const Tensor& scales,
                        const Tensor& weight, std::string_view axes);
// With concatenated gates, no block of scales may cover both gates and ups.
void check_scaled_halves(const Check& check, std::string_view name, std::int64_t half);

}  // namespace merganser::experts
