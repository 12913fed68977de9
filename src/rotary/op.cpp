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
  constexpr double kMaxElements = 0x1p34;  // so that an int counts the threads
  if (Refusal refusal = slice_refusal(problem.rotation)) return refusal;
  if (!problem.x.rows_aligned(kBytes) || !problem.out.rows_aligned(kBytes))
    return concat("needs contiguous rows that are aligned to ", kBytes, " bytes");
  if (1.0 * problem.rows() * problem.rotation.size > kMaxElements)
    return "needs at most 2^34 elements";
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
      field(Role::input, "positions", &Args::positions),
      field(Role::option, "interleaved", &Args::interleaved),
      field(Role::option, "offset", &Args::offset),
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
    Rotation rotation = check_rotation(check, "x", args.x, RotationArgs::of(args));
    rotation.direction = args.inverse ? -1.0F : 1.0F;
    return {.x = View<4>(args.x),
            .out = View<4>(args.out),
            .rotation = rotation,
            .batches = args.x.shape[0],
            .tokens = args.x.shape[1],
            .heads = args.x.shape[2]};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_positions(check, RotationArgs::of(args), context);
  }
};

}  // namespace
}  // namespace rotary

MERGANSER_OPERATOR(rotary_embedding, rotary::RotaryEmbedding);

}  // namespace merganser
