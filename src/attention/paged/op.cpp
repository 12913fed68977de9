#include <algorithm>
#include <array>
#include <cstddef>
#include <tuple>
#include <utility>

#include "attention/paged/checks.h"
#include "attention/paged/scheduler.h"
#include "attention/paged/sm90/short_plan.h"
#include "core/operator.h"
#include "merganser/paged.h"

namespace merganser {

namespace attention::paged {
namespace {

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

Refusal sm80_refusal(const Problem& problem) {
  const int size = std::max(problem.key_size, problem.value_size);
  if (size > kMaxHeadSize) return concat("needs head sizes up to ", kMaxHeadSize, ", got ", size);
  return gpu_refusal(problem, "k_cache", "v_cache");
}

// The wgmma kernel widens float8 in shared memory, which pays only if many rows use the result.
// Under batch_invariant, the choice may not depend on the batch.
Refusal sm90_refusal(const Problem& problem) {
  constexpr int kFewRows = 16;
  const int rows =
      problem.tokens * problem.group / (problem.packed ? std::max(problem.requests, 1) : 1);
  if (problem.k_cache.dtype == DType::float8_e4m3fn && !problem.batch_invariant &&
      rows <= kFewRows && !sm90::may_be_short(problem)) {
    return concat("needs more than ", kFewRows,
                  " rows for each key head of a mean request with a long float8 cache, got ", rows);
  }
  return sm80_refusal(problem);
}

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
      field(Role::input, "device_k_scale", &Args::device_k_scale),
      field(Role::input, "device_v_scale", &Args::device_v_scale),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {.name = "sm90",
       .tier = Tier::sm90,
       .summary =
           "wgmma on tiles of 128 rows, or a cluster for each short tile; head sizes up to 256",
       .refusal = sm90_refusal,
       .launch = MERGANSER_IF_SM90(unless_empty<sm90::run>)},
      {.name = "sm80",
       .tier = Tier::sm80,
       .summary = "mma.sync, with the keys divided evenly on the device; head sizes up to 256",
       .refusal = sm80_refusal,
       .launch = MERGANSER_IF_SM80(unless_empty<sm80::run>)},
      kCpuVariant,
  });

  static void outputs(const Args& args, Outputs& out) {
    attended_outputs(args.q, out.of(args.v_cache.value_or(args.k_cache))[-1], out);
  }

  static Problem check(const Check& check, const Args& given) {
    check_queries(check, given.q);
    Args args = given;
    const Tensor values = args.v_cache ? *args.v_cache : split_off_values(check, args);
    check_caches(check, args.k_cache, values, args.q.dtype, args.q.shape[3]);
    return check_problem(check, args, values, "k_cache");
  }

  static void check_contents(const Check& check, const Args& args, const Context& context) {
    const Problem problem = PagedAttention::check(check, args);
    check_tables(check, problem, Tables::of(args), problem.window, context);
  }

  static std::size_t workspace_size(const Problem& problem) {
    return paged::workspace_size(problem);
  }
};

}  // namespace
}  // namespace attention::paged

MERGANSER_OPERATOR_WITH_WORKSPACE(paged_attention, attention::paged::PagedAttention);

}  // namespace merganser
