#include <array>
#include <tuple>

#include "attention/append/problem.h"
#include "attention/common/checks.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {

namespace attention::append {
namespace {

Refusal transfer_refusal(const Transfer& transfer) {
  const auto vector_bytes = [](const View<4>& view) {
    return std::min(kVectorWidth * size_of(view.dtype), 16);
  };
  if (transfer.size % kVectorWidth != 0)
    return concat("needs head sizes that are multiples of ", kVectorWidth, ", got ", transfer.size);
  const auto& [tokens, cache, size, scale] = transfer;
  Refusal refusal = row_refusal("the new tokens", tokens, size, vector_bytes(tokens));
  return refusal ? refusal : row_refusal("the cache", cache, size, vector_bytes(cache));
}

constexpr auto kAppendVariants = std::to_array<Variant<AppendProblem>>({
    {.name = "sm80",
     .tier = Tier::sm80,
     .summary = "a thread block for a few tokens; head sizes that are multiples of 8",
     .refusal =
         [](const AppendProblem& problem) {
           Refusal refusal = transfer_refusal(problem.keys);
           return refusal ? refusal : transfer_refusal(problem.values);
         },
     .launch = MERGANSER_IF_SM80(sm80::run)},
    {.name = "cpu",
     .tier = Tier::cpu,
     .summary = "element by element; any dtype, size and strides",
     .refusal = nullptr,
     .launch = run_on_cpu},
});

Transfer transfer(const Tensor& tokens, const Tensor& cache, float scale) {
  return {View<4>(tokens), View<4>(cache), static_cast<int>(cache.shape[3]), scale};
}

struct AppendToCache {
  using Args = AppendToCacheArgs;
  using Problem = AppendProblem;

  static constexpr std::string_view kName = "append_to_cache";
  static constexpr auto kVariants = kAppendVariants;

  static constexpr std::tuple kFields{
      field(Role::input, "k", &Args::k),
      field(Role::input, "v", &Args::v),
      field(Role::updated, "k_cache", &Args::k_cache),
      field(Role::updated, "v_cache", &Args::v_cache),
      field(Role::input, "page_table", &Args::page_table),
      field(Role::input, "kv_lens", &Args::kv_lens),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::option, "k_scale", &Args::k_scale),
      field(Role::option, "v_scale", &Args::v_scale),
      field(Role::option, "implementation", &Args::implementation),
  };

  static Problem check(const Check& check, const Args& args) {
    check.rank("k", args.k, 4, "B, Tq, HK, D");
    check.dtype("k", args.k, kFloatTypes);
    const auto& shape = args.k.shape;
    check_caches(check, args.k_cache, args.v_cache, args.k.dtype, shape[3]);
    const std::int64_t heads = args.k_cache.shape[2];
    check.shape("k", args.k, {shape[0], shape[1], heads, shape[3]}, "B, Tq, HK, D");
    check.shape("v", args.v, {shape[0], shape[1], heads, args.v_cache.shape[3]}, "B, Tq, HK, DV");
    check.dtype("v", args.v, args.k.dtype);
    return {check_batch(check, {"k", &args.k, false}, {"k_cache", &args.k_cache, true},
                        Tables::of(args)),
            transfer(args.k, args.k_cache, check_positive(check, "k_scale", args.k_scale)),
            transfer(args.v, args.v_cache, check_positive(check, "v_scale", args.v_scale)),
            static_cast<int>(heads)};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_appended_slots(check, AppendToCache::check(check, args), Tables::of(args), context);
  }
};

struct AppendToLatentCache {
  using Args = AppendToLatentCacheArgs;
  using Problem = AppendProblem;

  static constexpr std::string_view kName = "append_to_latent_cache";
  static constexpr auto kVariants = kAppendVariants;

  static constexpr std::tuple kFields{
      field(Role::input, "latent", &Args::latent),
      field(Role::updated, "cache", &Args::cache),
      field(Role::input, "page_table", &Args::page_table),
      field(Role::input, "kv_lens", &Args::kv_lens),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::option, "implementation", &Args::implementation),
  };

  static Problem check(const Check& check, const Args& args) {
    check.rank("latent", args.latent, 3, "B, Tq, D");
    check.dtype("latent", args.latent, kFloatTypes);
    check_latent_cache(check, args.cache, args.latent.shape[2]);
    check.dtype("cache", args.cache, std::array{args.latent.dtype, DType::float8_e4m3fn});
    const Tensor latent = with_one_head(args.latent);
    const Tensor cache = with_one_head(args.cache);
    return {
        check_batch(check, {"latent", &latent, false}, {"cache", &cache, true}, Tables::of(args)),
        transfer(latent, cache, 1), Transfer(), 1};
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_appended_slots(check, AppendToLatentCache::check(check, args), Tables::of(args), context);
  }
};

}  // namespace
}  // namespace attention::append

MERGANSER_OPERATOR(append_to_cache, attention::append::AppendToCache);
MERGANSER_OPERATOR(append_to_latent_cache, attention::append::AppendToLatentCache);

}  // namespace merganser
