#include "gemm/common/refusals.h"

namespace merganser::matmul {
namespace {

Refusal operand_refusal(std::string_view side, const Matrix& operand, int rows, int k) {
  const Major major = major_of(operand, rows, k);
  if (major != Major::neither && tma_can_address(as_stored(operand, major))) return {};
  return concat("needs the ", side,
                " operand to have one contiguous axis, and its address and other "
                "strides to be multiples of 16 bytes, got strides [",
                join(operand.stride), "] of ", operand.dtype, " at ", operand.data);
}

}  // namespace

Refusal dtype_refusal(const Product& p) {
  if (p.a.dtype == DType::float32) return "needs bfloat16 or float16 operands, got float32";
  if (p.a.dtype == DType::float8_e4m3fn && !p.empty() && p.k > 0 &&
      (major_of(p.a, p.m, p.k) != Major::k || major_of(p.b, p.n, p.k) != Major::k)) {
    return "needs float8 operands to be contiguous along K";
  }
  return {};
}

Refusal tma_refusal(const Product& p, const Fusion& fusion) {
  if (Refusal refusal = dtype_refusal(p)) return refusal;
  if (p.empty() || p.k == 0) return {};
  if (Refusal refusal = operand_refusal("left", p.a, p.m, p.k)) return refusal;
  if (fusion.pairs_halves() && major_of(p.b, p.n, p.k) == Major::mn && p.n % 16 != 0)
    return concat("needs concatenated halves that are contiguous to be multiples of 8 wide, got ",
                  p.n / 2);
  return operand_refusal("right", p.b, p.n, p.k);
}

}  // namespace merganser::matmul
