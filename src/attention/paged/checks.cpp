#include "attention/paged/checks.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace merganser::attention::paged {

Problem check_problem(const Check& check, const PagedAttentionArgs& args, const Tensor& v_cache,
                      std::string_view cache_name) {
  const auto& shape = args.q.shape;
  const std::int64_t heads = shape[2];
  const std::int64_t key_heads = args.k_cache.shape[2];
  const std::int64_t value_size = v_cache.shape[3];
  check.that(key_heads > 0 ? heads % key_heads == 0 : heads == 0, "q", "expected a multiple of ",
             cache_name, "'s ", key_heads, " heads, got ", heads);
  Problem problem;
  static_cast<Batch&>(problem) = check_batch(check, {"q", &args.q, false},
                                             {cache_name, &args.k_cache, false}, Tables::of(args));
  check.operand("sinks", args.sinks, {heads}, "H", kFloatTypes);
  const std::int64_t window = args.window.value_or(kMaxCount);
  check.that(window >= 0, "window", "expected at least 0, got ", window);
  const std::int64_t window_right = args.window_right.value_or(0);
  check.that(window_right >= 0, "window", "expected a right side of at least 0, got ",
             window_right);

  problem.q = View<4>(args.q);
  problem.k_cache = View<4>(args.k_cache);
  problem.v_cache = View<4>(v_cache);
  problem.sinks = View<1>(args.sinks);
  problem.out = View<4>(args.out);
  problem.lse = View<3>(args.lse);
  problem.heads = static_cast<int>(heads);
  problem.key_heads = static_cast<int>(key_heads);
  problem.group = static_cast<int>(heads / std::max<std::int64_t>(key_heads, 1));
  problem.key_size = static_cast<int>(shape[3]);
  problem.value_size = static_cast<int>(value_size);
  problem.window = static_cast<int>(std::min<std::int64_t>(window, kMaxCount));
  problem.window_right = static_cast<int>(std::min<std::int64_t>(window_right, kMaxCount));
  problem.by_group = Divisor(problem.group);
  const double scale = args.scale.value_or(1 / std::sqrt(problem.key_size));
  problem.score = check_score(check, args);
  problem.k_scale = check_scale(check, "k_scale", args.k_scale, args.device_k_scale);
  problem.set_scale(check_finite(check, "scale", scale * std::exchange(problem.k_scale.fixed, 1)));
  problem.v_scale = check_scale(check, "v_scale", args.v_scale, args.device_v_scale);
  problem.batch_invariant = args.batch_invariant;
  return problem;
}

void attended_outputs(const Tensor& q, const Size& value_size, Outputs& out) {
  out.add("out", out.of(q).with_last(value_size), q.dtype, "B, Tq, H, DV");
  out.add_if(out.asks("return_lse"), "lse", out.of(q).leading(), DType::float32);
}

void check_queries(const Check& check, const Tensor& q) {
  check.rank("q", q, 4, "B, Tq, H, D");
  check.dtype("q", q, kFloatTypes);
}

Refusal gpu_refusal(const Problem& problem, std::string_view keys, std::string_view values) {
  constexpr int kBytes = 16;
  if (size_of(problem.q.dtype) != 2)
    return concat("needs bfloat16 or float16, got ", problem.q.dtype);
  for (const Refusal& refusal : {row_refusal("q", problem.q, problem.key_size, kBytes),
                                 row_refusal(keys, problem.k_cache, problem.key_size, kBytes),
                                 row_refusal(values, problem.v_cache, problem.value_size, kBytes),
                                 row_refusal("out", problem.out, problem.value_size, kBytes)}) {
    if (refusal) return refusal;
  }
  return {};
}

}  // namespace merganser::attention::paged
