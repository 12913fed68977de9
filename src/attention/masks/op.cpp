#include "attention/common/checks.h"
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

  static Problem check(const Args& args) {
    const Check check(kName);
    const Tensor& mask = args.mask;
    check.rank("mask", mask, 4, "MB, MH, queries or 1, keys or 1");
    check.dtype("mask", mask, DType::float8_e4m3fn);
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
    check.shape("lists", args.lists,
                {mask.shape[0], mask.shape[1], query_blocks + key_blocks, BlockMask::kListWords},
                "MB, MH, QB + KB, 3");
    check.shape("entries", args.entries, {p.shape.entry_count, 2}, "2 P QB KB, 2");
    check.shape("bitmaps", args.bitmaps, {p.shape.bitmap_count, 2, kMaskBlock, kBitmapRowWords},
                "blocks of mask, 2, 128, 4");
    check_contiguous_int32(check, "lists", args.lists);
    check_contiguous_int32(check, "entries", args.entries);
    check_contiguous_int32(check, "bitmaps", args.bitmaps);
    return p;
  }

  static std::size_t workspace_size(const Problem& p) { return masks::workspace_size(p); }
};

const Registration kCompileMask(Contract<CompileMask>::describe);

}  // namespace
}  // namespace attention::masks

void compile_mask(const CompileMaskArgs& args, const Context& context) {
  Contract<attention::masks::CompileMask>::run(args, context);
}

std::size_t compile_mask_workspace_size(const CompileMaskArgs& args) {
  return Contract<attention::masks::CompileMask>::workspace_size(args);
}

}  // namespace merganser
