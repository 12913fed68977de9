#include <array>
#include <tuple>

#include "attention/append/checks.h"
#include "attention/common/checks.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {

namespace attention::append {
namespace {

Refusal transfer_refusal(const Transfer& transfer) {
  Refusal refusal = vector_refusal("the new tokens", transfer.tokens, transfer.size);
  return refusal ? refusal : vector_refusal("the cache", transfer.cache, transfer.size);
}

constexpr auto kAppendVariants = std::to_array<Variant<GeneralProblem>>({
    {.name = "sm80",
     .tier = Tier::sm80,
     .summary = "a thread block for a few tokens; head sizes that are multiples of 8",
     .refusal =
         [](const GeneralProblem& problem) {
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

// In the public structs, a table that is left out is a Tensor that was never set.
template <typename Public>
struct WithOptionalTables : Public {
  std::optional<Tensor> table{}, lengths{};

  static WithOptionalTables of(const Public& args) {
    const auto if_set = [](const Tensor& tensor) {
      return tensor.rank == 0 && tensor.data == nullptr ? std::nullopt : std::optional(tensor);
    };
    return {args, if_set(args.page_table), if_set(args.kv_lens)};
  }
};

// Where the tokens go. `tokens` is [B, Tq, heads, size].
GeneralProblem check_places(const Check& check, const auto& args, const Operand& tokens,
                            const Operand& cache) {
  const auto& shape = tokens.tensor->shape;
  const auto heads = static_cast<int>(shape[2]);
  if (!args.slot_mapping) {
    if (!args.table) check.fail("page_table", "expected it or a slot_mapping, got neither");
    if (!args.lengths) check.fail("kv_lens", "expected it beside page_table, got none");
    const Tables tables{*args.table, *args.lengths, args.cu_seqlens_q};
    return {check_batch(check, tokens, cache, tables), heads};
  }
  check.that(!args.table, "page_table", "expected none beside slot_mapping");
  check.that(!args.lengths, "kv_lens", "expected none beside slot_mapping");
  check.that(!args.cu_seqlens_q, "cu_seqlens_q", "expected none beside slot_mapping");
  const SlotMapping mapping = check_slot_mapping(check, *args.slot_mapping, tokens, cache);
  return GeneralProblem({.page_table = View<2>(),
                         .kv_lens = View<1>(),
                         .cu_seqlens_q = View<1>(),
                         .requests = static_cast<int>(shape[0]),
                         .tokens = static_cast<int>(shape[1]),
                         .pages = static_cast<int>(cache.tensor->shape[0]),
                         .page_size = static_cast<int>(cache.tensor->shape[1]),
                         .max_keys = 0,
                         .by_page_size = mapping.by_page_size,
                         .packed = false},
                        heads, mapping);
}

void check_slots(const Check& check, const auto& args, const Batch& batch, const Tensor& cache,
                 const Context& context) {
  if (args.slot_mapping) return check_mapped_slots(check, *args.slot_mapping, cache, context);
  if (args.table && args.lengths)
    check_appended_slots(check, batch, {*args.table, *args.lengths, args.cu_seqlens_q}, context);
}

Transfer transfer(const Tensor& tokens, const Tensor& cache, const Scale& scale) {
  return {View<4>(tokens), View<4>(cache), static_cast<int>(tokens.shape[3]), scale.fixed};
}

struct AppendToCache {
  using Args = WithOptionalTables<AppendToCacheArgs>;
  using Problem = GeneralProblem;

  static constexpr std::string_view kName = "append_to_cache";
  static constexpr auto kVariants = kAppendVariants;

  static constexpr std::tuple kFields{
      field(Role::input, "k", &Args::k),
      field(Role::input, "v", &Args::v),
      field(Role::updated, "k_cache", &Args::k_cache),
      field(Role::updated, "v_cache", &Args::v_cache),
      field(Role::input, "page_table", &Args::table),
      field(Role::input, "kv_lens", &Args::lengths),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::input, "slot_mapping", &Args::slot_mapping),
      field(Role::input, "device_k_scale", &Args::device_k_scale),
      field(Role::input, "device_v_scale", &Args::device_v_scale),
      field(Role::option, "k_scale", &Args::k_scale),
      field(Role::option, "v_scale", &Args::v_scale),
      field(Role::option, "implementation", &Args::implementation),
  };

  static Problem check(const Check& check, const Args& args) {
    check_keys_and_values(check, args.k, args.v, args.k_cache, args.v_cache);
    Problem problem =
        check_places(check, args, {"k", &args.k, false}, {"k_cache", &args.k_cache, true});
    problem.scales[0] = check_scale(check, "k_scale", args.k_scale, args.device_k_scale);
    problem.scales[1] = check_scale(check, "v_scale", args.v_scale, args.device_v_scale);
    problem.keys = transfer(args.k, args.k_cache, problem.scales[0]);
    problem.values = transfer(args.v, args.v_cache, problem.scales[1]);
    return problem;
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_slots(check, args, AppendToCache::check(check, args), args.k_cache, context);
  }
};

struct AppendToLatentCache {
  using Args = WithOptionalTables<AppendToLatentCacheArgs>;
  using Problem = GeneralProblem;

  static constexpr std::string_view kName = "append_to_latent_cache";
  static constexpr auto kVariants = kAppendVariants;

  static constexpr std::tuple kFields{
      field(Role::input, "latent", &Args::latent),
      field(Role::updated, "cache", &Args::cache),
      field(Role::input, "page_table", &Args::table),
      field(Role::input, "kv_lens", &Args::lengths),
      field(Role::input, "cu_seqlens_q", &Args::cu_seqlens_q),
      field(Role::input, "slot_mapping", &Args::slot_mapping),
      field(Role::input, "device_scale", &Args::device_scale),
      field(Role::option, "scale", &Args::scale),
      field(Role::option, "implementation", &Args::implementation),
  };

  static Problem check(const Check& check, const Args& args) {
    check.rank("latent", args.latent, 3, "B, Tq, D");
    check.dtype("latent", args.latent, kFloatTypes);
    check_latent_cache(check, args.cache, {"latent", &args.latent, false}, "scale",
                       args.scale != 1 || args.device_scale);
    const Tensor latent = with_one_head(args.latent);
    const Tensor cache = with_one_head(args.cache);
    Problem problem =
        check_places(check, args, {"latent", &latent, false}, {"cache", &cache, true});
    problem.scales[0] = check_scale(check, "scale", args.scale, args.device_scale);
    problem.keys = transfer(latent, cache, problem.scales[0]);
    return problem;
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    check_slots(check, args, AppendToLatentCache::check(check, args), args.cache, context);
  }
};

const Registration kAppendToCache(Contract<AppendToCache>::describe);
const Registration kAppendToLatentCache(Contract<AppendToLatentCache>::describe);

}  // namespace
}  // namespace attention::append

void append_to_cache(const AppendToCacheArgs& args, const Context& context) {
  using Definition = attention::append::AppendToCache;
  Contract<Definition>::run(Definition::Args::of(args), context);
}

void append_to_latent_cache(const AppendToLatentCacheArgs& args, const Context& context) {
  using Definition = attention::append::AppendToLatentCache;
  Contract<Definition>::run(Definition::Args::of(args), context);
}

}  // namespace merganser
