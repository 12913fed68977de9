#include "gemm/dense/sm100/config.h"

#include <array>

#include "gemm/common/refusals.h"

namespace merganser::matmul {
namespace {

using namespace sm100;

struct Named {
  std::string_view name;
  const Matrix& matrix;
};

// Those that the epilogue moves with TMA.
std::array<Named, 3> tiled_matrices(const Fusion& f) {
  return {{{"the output", f.out}, {"the pre-activation", f.pre_activation}, {"c", f.affine.c}}};
}

Refusal feature_refusal(const Product& p, const Fusion& f) {
  if (p.a.dtype != DType::bfloat16 && p.a.dtype != DType::float16)
    return concat("needs bfloat16 or float16 operands, got ", p.a.dtype);
  if (f.backward) return "cannot fuse an activation's derivative";
  if (f.gating) return "has no gated epilogue";
  if (f.affine.row_scale || f.affine.column_scale) return "has no row or column scales";
  if (p.tiling.rows != 0) return "has one tiling, and takes no other";
  return {};
}

Refusal size_refusal(const Product& p) {
  if (p.k == 0) return "needs K to be at least 1";

  // Batches and columns of tiles lie along the grid's two short axes.
  constexpr int kMaxBlocks = 65535;
  if (batch_count(p) > kMaxBlocks)
    return concat("takes at most ", kMaxBlocks, " batches, got ", batch_count(p));
  if (p.n > kMaxBlocks * kTileColumns)
    return concat("takes N up to ", kMaxBlocks * kTileColumns, ", got ", p.n);

  const auto ragged = [](std::string_view axis, int size) {
    return concat("needs ", axis, " to be a multiple of ", kAlignment,
                  " where a matrix is contiguous along it, got ", size);
  };
  const bool a_along_k = major_of(p.a, p.m, p.k) == Major::k;
  const bool b_along_k = major_of(p.b, p.n, p.k) == Major::k;
  if (!a_along_k && p.m % kAlignment != 0) return ragged("M", p.m);
  if (p.n % kAlignment != 0) return ragged("N", p.n);
  if ((a_along_k || b_along_k) && p.k % kAlignment != 0) return ragged("K", p.k);
  return {};
}

Refusal batch_refusal(const Named& named, const Product& p) {
  if (batch_stride(named.matrix, p)) return {};
  return concat("needs the batch axes of ", named.name, " to merge into one, got strides [",
                join(named.matrix.stride), "]");
}

// What all that the epilogue reads or writes must meet.
Refusal epilogue_refusal(const Named& named, const Product& p) {
  const auto& [name, matrix] = named;
  if (!matrix) return {};
  if (matrix.dtype != p.a.dtype)
    return concat("needs ", name, " in the operands' ", p.a.dtype, ", got ", matrix.dtype);
  if (matrix.stride[kColumnAxis] != 1) {
    return concat("needs ", name, " to be contiguous along N, got a stride of ",
                  matrix.stride[kColumnAxis]);
  }
  return batch_refusal(named, p);
}

Refusal alignment_refusal(const Named& named) {
  const auto& [name, matrix] = named;
  if (!matrix || tma_can_address(matrix)) return {};
  return concat("needs the address and strides of ", name,
                " to be multiples of 16 bytes, got strides [", join(matrix.stride), "] at ",
                matrix.data);
}

}  // namespace

template <>
Refusal refusal<Tier::sm100>(const Product& p, const Fusion& f) {
  if (Refusal refusal = feature_refusal(p, f)) return refusal;
  if (p.empty()) return {};
  if (Refusal refusal = tma_refusal(p)) return refusal;
  if (Refusal refusal = size_refusal(p)) return refusal;
  if (Refusal refusal = batch_refusal({"the left operand", p.a}, p)) return refusal;
  if (Refusal refusal = batch_refusal({"the right operand", p.b}, p)) return refusal;
  for (const Named& named : tiled_matrices(f)) {
    if (Refusal refusal = epilogue_refusal(named, p)) return refusal;
    if (Refusal refusal = alignment_refusal(named)) return refusal;
  }
  return epilogue_refusal({"the bias", f.affine.bias}, p);
}

}  // namespace merganser::matmul
