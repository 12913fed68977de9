#include <array>
#include <tuple>

#include "core/operator.h"
#include "merganser/rotary.h"
#include "rotary/problem.h"

namespace merganser {
namespace rotary {
namespace {

Refusal vector_refusal(const Problem& problem) {
  constexpr int kBytes = 16;
  if (problem.pairs % kVectorWidth != 0) {
    return concat("needs a head size that is a multiple of ", 2 * kVectorWidth, ", got ",
                  2 * problem.pairs);
  }
  if (!problem.x.rows_aligned(kBytes) || !problem.out.rows_aligned(kBytes) ||
      !problem.cos.rows_aligned(kBytes) || !problem.sin.rows_aligned(kBytes)) {
    return concat("needs contiguous rows that are aligned to ", kBytes, " bytes");
  }
  return {};
}

struct RotaryEmbedding {
  using Args = RotaryEmbeddingArgs;
  using Problem = rotary::Problem;

  static constexpr std::string_view kName = "rotary_embedding";

  static constexpr std::tuple kFields{
      field(Role::input, "x", &Args::x),
      field(Role::input, "cos", &Args::cos),
      field(Role::input, "sin", &Args::sin),
      field(Role::option, "inverse", &Args::inverse),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "eight pairs for each thread; aligned heads of a multiple of 16",
       .refusal = vector_refusal,
       .launch = MERGANSER_IF_SM80(rotate_vectors)},
      {.name = "sm80_scalar",
       .tier = Tier::sm80,
       .summary = "one pair for each thread; any size and strides",
       .refusal = nullptr,
       .launch = MERGANSER_IF_SM80(rotate_scalars)},
      {.name = "cpu",
       .tier = Tier::cpu,
       .summary = "head by head; any size and strides",
       .refusal = nullptr,
       .launch = rotate_cpu},
  });

  static void outputs(const Args& args, Outputs& out) { out.like("out", args.x); }

  static Problem check(const Check& check, const Args& args) {
    check.rank("x", args.x, 4, "B, T, H, D");
    check.dtype("x", args.x, kFloatTypes);
    const auto& shape = args.x.shape;
    check.that(shape[3] % 2 == 0, "x", "expected an even head size, got ", shape[3]);
    const auto table = [&](std::string_view name, const Tensor& tensor) {
      check.shape(name, tensor, {shape[1], shape[3] / 2}, "T, D / 2");
      check.dtype(name, tensor, DType::float32);
      return View<2>(tensor);
    };
    return {.x = View<4>(args.x),
            .out = View<4>(args.out),
            .cos = table("cos", args.cos),
            .sin = table("sin", args.sin),
            .batches = shape[0],
            .tokens = shape[1],
            .heads = shape[2],
            .pairs = shape[3] / 2,
            .direction = args.inverse ? -1.0F : 1.0F};
  }
};

}  // namespace
}  // namespace rotary

MERGANSER_OPERATOR(rotary_embedding, rotary::RotaryEmbedding);

}  // namespace merganser
