#include "gemm/epilogue/custom.h"

#include "gemm/common/checker.h"

namespace merganser::matmul {
namespace {

constexpr std::string_view kName = "gemm_with_epilogue";
constexpr int kMaxRank = 4;

template <Tier kTier>
Variant<Product> variant_for(std::string_view name) {
  return {name, kTier, "", [](const Product& product) { return refusal<kTier>(product, {}); },
          nullptr};
}

}  // namespace

Matrix matrix_of(const Tensor& tensor) {
  const Check check("matrix_of");
  check.that(tensor.rank <= kMaxRank, "tensor", "expected at most 4 axes, got ", tensor.rank);
  check.dtype("tensor", tensor, kFloatTypes);
  check.that(tensor.device.type == DeviceType::cuda, "tensor", "expected it on a GPU, got ",
             tensor.device);
  Matrix matrix;
  matrix.data = tensor.data;
  matrix.dtype = tensor.dtype;
  for (int axis = 0; axis < tensor.rank; ++axis)
    matrix.stride[kMaxRank - tensor.rank + axis] =
        tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  return matrix;
}

CustomProduct check_custom_product(const Tensor& a, const Tensor& b, const Tensor& out,
                                   std::span<const Tier> tiers, const Context& context) {
  const Check check(kName);
  if (a.rank < 2) check.rank("a", a, 2, "..., M, K");
  if (b.rank < 2) check.rank("b", b, 2, "..., K, N");
  const ProductChecker checker(check, {"a", a}, {"b", b});
  checker.matrices("out", out, checker.shape(checker.n()));
  checker.distinct("out", out);
  check.that(out.rank >= 2 && out.rank <= kMaxRank, "out", "expected 2 to 4 axes, got ", out.rank);
  check.memory(std::to_array<Operand>({{"a", &a, false}, {"b", &b, false}, {"out", &out, true}}),
               context.device);

  const auto batches = [&](int from_end) {
    return out.rank >= from_end ? out.shape[out.rank - from_end] : 1;
  };
  checker.extent("out", "batches", batches(4) * batches(3));
  check.that(context.device.type == DeviceType::cuda, "context", "expected a GPU, got ",
             context.device);
  const Product product{.batches = {static_cast<int>(batches(4)), static_cast<int>(batches(3))},
                        .m = static_cast<int>(checker.m()),
                        .n = static_cast<int>(checker.n()),
                        .k = static_cast<int>(checker.k()),
                        .a = matrix_of(checker.a()),
                        .b = matrix_of(checker.b())};
  std::vector<Variant<Product>> variants;
  for (const Tier tier : tiers)
    variants.push_back(tier == Tier::sm90 ? variant_for<Tier::sm90>("sm90")
                                          : variant_for<Tier::sm80>("sm80"));
  return {product, matrix_of(out),
          select_variant<Product>(kName, variants, {}, product, device_info(context.device)).tier};
}

}  // namespace merganser::matmul
