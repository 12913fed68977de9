#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <tuple>
#include <utility>

#include "attention/latent/hopper.h"
#include "attention/paged/checks.h"
#include "attention/paged/schedule.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {

namespace attention::paged {
namespace {

// Of arguments whose q and caches have been checked.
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
  check.shape("out", args.out, {shape[0], shape[1], heads, value_size}, "B, Tq, H, DV");
  check.dtype("out", args.out, args.q.dtype);
  if (args.lse) {
    check.shape("lse", *args.lse, {shape[0], shape[1], heads}, "B, Tq, H");
    check.dtype("lse", *args.lse, DType::float32);
  }
  if (args.sinks) {
    check.shape("sinks", *args.sinks, {heads}, "H");
    check.dtype("sinks", *args.sinks, kFloatTypes);
  }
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
  problem.softcap = args.softcap ? check_positive(check, "softcap", *args.softcap) : 0;
  problem.set_scale(
      check_finite(check, "scale", scale * check_positive(check, "k_scale", args.k_scale)));
  problem.v_scale = check_positive(check, "v_scale", args.v_scale);
  problem.batch_invariant = args.batch_invariant;
  return problem;
}

void check_queries(const Check& check, const Tensor& q) {
  check.rank("q", q, 4, "B, Tq, H, D");
  check.dtype("q", q, kFloatTypes);
}

// Leaves only the keys in a k_cache that holds both.
Tensor split_off_values(const Check& check, PagedAttentionArgs& args) {
  Tensor& keys = args.k_cache;
  constexpr std::string_view kAxes = "pages, page_size, HK, 2, D";
  check.rank("k_cache", keys, 5, kAxes);
  check.shape("k_cache", keys, {keys.shape[0], keys.shape[1], keys.shape[2], 2, args.q.shape[3]},
              kAxes);
  const std::int64_t distance = std::exchange(keys.strides[3], keys.strides[4]);
  keys.shape[3] = keys.shape[4];
  keys.rank = 4;
  Tensor values = keys;
  if (keys.data != nullptr)
    values.data = static_cast<std::byte*>(keys.data) + distance * size_of(keys.dtype);
  return values;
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

Refusal paged_refusal(const Problem& problem) {
  const int size = std::max(problem.key_size, problem.value_size);
  if (size > kMaxHeadSize) return concat("needs head sizes up to ", kMaxHeadSize, ", got ", size);
  return gpu_refusal(problem, "k_cache", "v_cache");
}

// The Hopper kernel widens float8 in shared memory, which pays only if many rows use the result.
// Under batch_invariant, the choice may not depend on the batch.
Refusal hopper_refusal(const Problem& problem) {
  constexpr int kFewRows = 16;
  const int rows =
      problem.tokens * problem.group / (problem.packed ? std::max(problem.requests, 1) : 1);
  if (problem.k_cache.dtype == DType::float8_e4m3fn && !problem.batch_invariant &&
      rows <= kFewRows) {
    return concat("needs more than ", kFewRows,
                  " rows for each key head of a mean request with a float8 cache, got ", rows);
  }
  return paged_refusal(problem);
}

Refusal latent_refusal(const Problem& problem) {
  if (problem.key_size != kLatentKeySize || problem.value_size != kLatentValueSize) {
    return concat("needs D = ", kLatentKeySize, " and value_dim = ", kLatentValueSize, ", got ",
                  problem.key_size, " and ", problem.value_size);
  }
  return gpu_refusal(problem, "cache", "cache");
}

template <void (*kLaunch)(const Problem&, const Context&)>
void unless_empty(const Problem& problem, const Context& context) {
  if (!problem.empty()) kLaunch(problem, context);
}

constexpr Variant<Problem> kCpuVariant{
    .name = "cpu",
    .tier = Tier::cpu,
    .summary = "each query against its keys; any dtype, size and strides",
    .refusal = [](const Problem&) { return Refusal(); },
    .launch = unless_empty<attend_cpu>};

struct PagedAttention {
  using Args = PagedAttentionArgs;
  using Problem = paged::Problem;

  static constexpr std::string_view kName = "paged_attention";

  static constexpr std::tuple kFields{
      field(Role::input, "q", &Args::q),
      field(Role::input, "k_cache", &Args::k_cache),
      field(Role::input, "v_cache", &Args::v_cache),
      field(Role::input, "page_table", &Args::page_table),
      field(Role::input, "kv_lens", &Args::kv_lens),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::input, "sinks", &Args::sinks),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "window", &Args::window),
      field(Role::option, "window_right", &Args::window_right),
      field(Role::option, "softcap", &Args::softcap),
      field(Role::option, "k_scale", &Args::k_scale),
      field(Role::option, "v_scale", &Args::v_scale),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
      field(Role::output, "lse", &Args::lse),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm90",
       .tier = Tier::sm90,
       .summary = "wgmma on tiles of 128 rows, fed by a warpgroup; head sizes up to 256",
       .refusal = hopper_refusal,
       .launch = MERGANSER_IF_SM90(unless_empty<attend_sm90>)},
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "mma.sync, with the keys divided evenly on the device; head sizes up to 256",
       .refusal = paged_refusal,
       .launch = MERGANSER_IF_SM80(unless_empty<attend_sm80>)},
      kCpuVariant,
  });

  static Problem check(const Args& given) {
    const Check check(kName);
    check_queries(check, given.q);
    Args args = given;
    const Tensor values = args.v_cache ? *args.v_cache : split_off_values(check, args);
    check_caches(check, args.k_cache, values, args.q.dtype, args.q.shape[3]);
    return check_problem(check, args, values, "k_cache");
  }

  static void check_contents(const Args& args, const Context& context) {
    const Problem problem = check(args);
    check_tables(Check(kName), problem, Tables::of(args), problem.window, context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return paged::workspace_size(problem);
  }
};

struct MlaAttention {
  using Args = MlaAttentionArgs;
  using Problem = paged::Problem;

  static constexpr std::string_view kName = "mla_attention";

  static constexpr std::tuple kFields{
      field(Role::input, "q", &Args::q),
      field(Role::input, "cache", &Args::cache),
      field(Role::input, "page_table", &Args::page_table),
      field(Role::input, "kv_lens", &Args::kv_lens),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "value_dim", &Args::value_dim),
      field(Role::option, "batch_invariant", &Args::batch_invariant),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "out", &Args::out),
      field(Role::output, "lse", &Args::lse),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm90",
       .tier = Tier::sm90,
       .summary = "TMA and wgmma; D = 576, value_dim = 512, pages of a multiple of 8 slots",
       .refusal =
           [](const Problem& problem) {
             const Refusal refusal = latent_refusal(problem);
             return refusal ? refusal : latent::hopper_refusal(problem);
           },
       .launch = MERGANSER_IF_SM90(unless_empty<latent::attend_sm90>)},
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "mma.sync, with the keys divided evenly on the device; D = 576, value_dim = 512",
       .refusal = latent_refusal,
       .launch = MERGANSER_IF_SM80(unless_empty<attend_latent_sm80>)},
      kCpuVariant,
  });

  static Problem check(const Args& args) {
    const Check check(kName);
    check_queries(check, args.q);
    const std::int64_t size = args.q.shape[3];
    check_latent_cache(check, args.cache, size);
    check.dtype("cache", args.cache, args.q.dtype);
    check.that(args.value_dim > 0 && args.value_dim <= size, "value_dim", "expected 1 to ", size,
               ", got ", args.value_dim);
    check.that(args.scale.has_value(), "scale", "expected a number, got none");

    const Tensor keys = with_one_head(args.cache);
    Tensor values = keys;
    values.shape[3] = args.value_dim;
    return check_problem(check,
                         {.q = args.q,
                          .k_cache = keys,
                          .page_table = args.page_table,
                          .kv_lens = args.kv_lens,
                          .cu_seqlens_q = args.cu_seqlens_q,
                          .out = args.out,
                          .lse = args.lse,
                          .scale = args.scale,
                          .batch_invariant = args.batch_invariant},
                         values, "cache");
  }

  static void check_contents(const Args& args, const Context& context) {
    check_tables(Check(kName), check(args), Tables::of(args), kMaxCount, context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return paged::workspace_size(problem);
  }
};

const Registration kPaged(Contract<PagedAttention>::describe);
const Registration kLatent(Contract<MlaAttention>::describe);

}  // namespace
}  // namespace attention::paged

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  Contract<attention::paged::PagedAttention>::run(args, context);
}

std::size_t paged_attention_workspace_size(const PagedAttentionArgs& args) {
  return Contract<attention::paged::PagedAttention>::workspace_size(args);
}

void mla_attention(const MlaAttentionArgs& args, const Context& context) {
  Contract<attention::paged::MlaAttention>::run(args, context);
}

std::size_t mla_attention_workspace_size(const MlaAttentionArgs& args) {
  return Contract<attention::paged::MlaAttention>::workspace_size(args);
}

}  // namespace merganser
