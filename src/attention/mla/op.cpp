#include <array>
#include <cstddef>
#include <tuple>

#include "attention/mla/problem.h"
#include "attention/paged/checks.h"
#include "attention/paged/scheduler.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {
namespace attention::mla {
namespace {

Refusal gpu_refusal(const Problem& problem) {
  if ((problem.key_size != kLatentKeySize && problem.key_size != kLatentValueSize) ||
      problem.value_size != kLatentValueSize) {
    return concat("needs D = ", kLatentKeySize, " or ", kLatentValueSize,
                  " and value_dim = ", kLatentValueSize, ", got ", problem.key_size, " and ",
                  problem.value_size);
  }
  return paged::gpu_refusal(problem, "cache", "cache");
}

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
      field(Role::input, "sinks", &Args::sinks),
      field(Role::input, "device_kv_scale", &Args::device_kv_scale),
      field(Role::option, "kv_scale", &Args::kv_scale),
      field(Role::option, "window", &Args::window),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm90",
       .tier = Tier::sm90,
       .summary = "wgmma, with keys by TMA or gathered one by one; D = 576 or 512, value_dim = 512",
       .refusal = gpu_refusal,
       .launch = MERGANSER_IF_SM90(paged::unless_empty<sm90::run>)},
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary =
           "mma.sync, with the keys divided evenly on the device; D = 576 or 512, value_dim = 512",
       .refusal = gpu_refusal,
       .launch = MERGANSER_IF_SM80(paged::unless_empty<sm80::run>)},
      paged::kCpuVariant,
  });

  static void outputs(const Args& args, Outputs& out) {
    paged::attended_outputs(args.q, out.of(args.value_dim), out);
  }

  static Problem check(const Check& check, const Args& args) {
    paged::check_queries(check, args.q);
    const std::int64_t size = args.q.shape[3];
    check_scale(check, "kv_scale", args.kv_scale, args.device_kv_scale);
    check_latent_cache(check, args.cache, {"q", &args.q, false}, "kv_scale",
                       args.kv_scale != 1 || args.device_kv_scale);
    check.that(args.value_dim > 0 && args.value_dim <= size, "value_dim", "expected 1 to ", size,
               ", got ", args.value_dim);
    check.that(args.scale.has_value(), "scale", "expected a number, got none");

    const Tensor keys = with_one_head(args.cache);
    Tensor values = keys;
    values.shape[3] = args.value_dim;
    return paged::check_problem(check,
                                {.q = args.q,
                                 .k_cache = keys,
                                 .page_table = args.page_table,
                                 .kv_lens = args.kv_lens,
                                 .cu_seqlens_q = args.cu_seqlens_q,
                                 .sinks = args.sinks,
                                 .out = args.out,
                                 .lse = args.lse,
                                 .scale = args.scale,
                                 .window = args.window,
                                 .k_scale = args.kv_scale,
                                 .v_scale = args.kv_scale,
                                 .batch_invariant = args.batch_invariant,
                                 .device_k_scale = args.device_kv_scale,
                                 .device_v_scale = args.device_kv_scale},
                                values, "cache");
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    const Problem problem = MlaAttention::check(check, args);
    check_tables(check, problem, Tables::of(args), problem.window, context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return paged::workspace_size(problem);
  }
};

}  // namespace
}  // namespace attention::mla

MERGANSER_OPERATOR_WITH_WORKSPACE(mla_attention, attention::mla::MlaAttention);

}  // namespace merganser
