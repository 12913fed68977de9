#include "attention/common/band.h"
#include "attention/masks/problem.h"
#include "core/operator.h"
#include "merganser/attention.h"

namespace merganser {
namespace attention::masks {
namespace {

struct CompileMask {
  using Args = CompileMaskArgs;
  using Problem = masks::Problem;

  static constexpr std::string_view kName = "compile_mask";
  static constexpr std::tuple kFields{
      field(Role::input, "mask", &Args::mask),
      field(Role::option, "queries", &Args::queries),
      field(Role::option, "keys", &Args::keys),
      field(Role::option, "implementation", &Args::implementation),
      field(Role::output, "lists", &Args::lists),
      field(Role::output, "entries", &Args::entries),
      field(Role::output, "bitmaps", &Args::bitmaps),
  };

  static constexpr auto kVariants = std::to_array<Variant<Problem>>({
      {"sm80", Tier::sm80, "bitmaps by ballots, then lists, then a counting sort", nullptr,
       MERGANSER_IF_SM80(sm80::run)},
      {"cpu", Tier::cpu, "a block at a time", nullptr, run_on_cpu},
  });

  static void outputs(const Args& args, Outputs& out) {
    const Sizes mask = out.of(args.mask);
    const Size planes = mask[0] * mask[1];
    const Size query_blocks = out.of(args.queries).blocks_of(kMaskBlock);
    const Size key_blocks = out.of(args.keys).blocks_of(kMaskBlock);
    const Size bitmaps = planes * mask[2].blocks_of(kMaskBlock) * mask[3].blocks_of(kMaskBlock);
    out.add("lists", {mask[0], mask[1], query_blocks + key_blocks, BlockMask::kListWords},
            DType::int32);
    out.add("entries", {planes * query_blocks * key_blocks * 2, 2}, DType::int32);
    out.add("bitmaps", {bitmaps, 2, kMaskBlock, kBitmapRowWords}, DType::int32);
  }

  static Problem check(const Check& check, const Args& args) {
    const Tensor& mask = args.mask;
    check.rank("mask", mask, 4, "MB, MH, queries or 1, keys or 1");
    // JAX programs that release 0.1.0 exported pass their booleans as float8.
    if (mask.dtype != DType::float8_e4m3fn) check.dtype("mask", mask, DType::boolean);
    const auto blocks = [&](std::string_view name, std::int64_t length, std::int64_t given) {
      check.that(0 <= length && length <= kMaxTokens, name, "expected a number from 0 to ",
                 kMaxTokens, ", got ", length);
      check.that(given == 1 || given == length, "mask", "expected 1 or ", length, " ", name,
                 ", got ", given);
      return ceil_div(static_cast<int>(length), kMaskBlock);
    };
    const int query_blocks = blocks("queries", args.queries, mask.shape[2]);
    const int key_blocks = blocks("keys", args.keys, mask.shape[3]);
    const double most_entries = 2.0 * static_cast<double>(mask.shape[0]) *
                                static_cast<double>(mask.shape[1]) * std::max(query_blocks, 1) *
                                std::max(key_blocks, 1);
    check.that(most_entries <= kMaxTokens, "mask", "expected at most ", kMaxTokens / 2,
               " blocks, got ", most_entries / 2);

    Problem p{.mask = View<4>(mask),
              .rows = static_cast<int>(mask.shape[2]),
              .columns = static_cast<int>(mask.shape[3]),
              .shape = {.batches = static_cast<int>(mask.shape[0]),
                        .heads = static_cast<int>(mask.shape[1]),
                        .query_blocks = query_blocks,
                        .key_blocks = key_blocks},
              .lists = static_cast<std::int32_t*>(args.lists.data),
              .entries = static_cast<std::int32_t*>(args.entries.data),
              .bitmaps = static_cast<std::uint32_t*>(args.bitmaps.data)};
    p.shape.entry_count = 2 * p.planes() * query_blocks * key_blocks;
    p.shape.bitmap_count = p.planes() * p.row_blocks() * p.column_blocks();
    check.contiguous("lists", args.lists);
    check.contiguous("entries", args.entries);
    check.contiguous("bitmaps", args.bitmaps);
    return p;
  }

  static std::size_t workspace_size(const Problem& p) { return masks::workspace_size(p); }
};

}  // namespace
}  // namespace attention::masks

MERGANSER_OPERATOR_WITH_WORKSPACE(compile_mask, attention::masks::CompileMask);

}  // namespace merganser
