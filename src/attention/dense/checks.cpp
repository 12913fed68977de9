#include "attention/dense/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "attention/common/checks.h"
#include "core/contents.h"

namespace merganser::attention::dense {
namespace {

constexpr int kMinBlockRows = 16;

int count(const Check& check, std::string_view name, std::string_view what, std::int64_t size,
          int lowest) {
  check.that(lowest <= size && size <= kMaxTokens, name, "expected ", what, " from ", lowest,
             " to ", kMaxTokens, ", got ", size);
  return static_cast<int>(size);
}

View<4> checked_bias(const Check& check, const Tensor& bias, const Inputs& inputs) {
  const std::array<std::int64_t, 4> whole{inputs.masks.batches, inputs.heads, inputs.masks.queries,
                                          inputs.masks.keys};
  const std::span shape(bias.shape.data(), bias.rank);
  const auto fits = [](std::int64_t size, std::int64_t all) { return size == 1 || size == all; };
  check.that(bias.rank <= 4 && std::ranges::equal(shape, std::span(whole).last(bias.rank), fits),
             "bias", "expected a shape that broadcasts to [B, H, Tq, Tk] = [", join(whole),
             "], got [", join(shape), "]");
  check.dtype("bias", bias, kFloatTypes);
  return broadcast(bias);
}

Scoring checked_scoring(const Check& check, const AttentionCommon& args, const Inputs& inputs) {
  Scoring scoring;
  const double scale = args.scale.value_or(1 / std::sqrt(inputs.head_size));
  constexpr double kLargest = std::numeric_limits<float>::max() / 2;  // times log2(e), it is finite
  check.that(std::abs(scale) <= kLargest, "scale", "expected a finite float32, got ", scale);
  scoring.scale = static_cast<float>(scale);
  scoring.score = check_score(check, args);
  if (args.bias) scoring.bias = checked_bias(check, *args.bias, inputs);
  check.operand("sinks", args.sinks, {inputs.heads}, "H", kFloatTypes);
  scoring.sinks = View<1>(args.sinks);
  return scoring;
}

Window checked_window(const Check& check, const AttentionCommon& args) {
  const auto reach = [&](std::optional<std::int64_t> given) {
    const std::int64_t keys = given.value_or(Window::kUnbounded);
    check.that(keys >= 0, "window", "expected ends that are not negative, got ", keys);
    return static_cast<int>(std::min<std::int64_t>(keys, Window::kUnbounded));
  };
  const int right = reach(args.window_right);
  return {.left = reach(args.window_left), .right = args.causal ? 0 : right};
}

// The keys' half of a pair of index tensors, which defaults to the queries'.
Tensor of_keys(const Check& check, std::string_view name, const Tensor& of_queries,
               const std::optional<Tensor>& given, const Masks& masks) {
  check.that(given || masks.queries == masks.keys, name,
             "expected one for the keys, since Tq = ", masks.queries, " and Tk = ", masks.keys,
             " differ, got none");
  return given ? *given : of_queries;
}

void add_boundaries(const Check& check, const AttentionCommon& args, Masks& masks) {
  if (!args.cu_seqlens_q) {
    check.that(!args.cu_seqlens_k, "cu_seqlens_q", "expected it with cu_seqlens_k, got none");
    return;
  }
  const Tensor& queries = *args.cu_seqlens_q;
  check.rank("cu_seqlens_q", queries, 1, "N + 1");
  check.dtype("cu_seqlens_q", queries, kIndexTypes);
  check.that(masks.batches == 1, "cu_seqlens_q", "expected B = 1 with it, got ", masks.batches);
  masks.packed_sequences = count(check, "cu_seqlens_q", "boundaries", queries.shape[0], 1) + 1;
  const Tensor keys = of_keys(check, "cu_seqlens_k", queries, args.cu_seqlens_k, masks);
  check.operand("cu_seqlens_k", keys, {queries.shape[0]}, "N + 1", kIndexTypes);
  masks.cu_seqlens_q = View<1>(queries);
  masks.cu_seqlens_k = View<1>(keys);
}

void add_segments(const Check& check, const AttentionCommon& args, Masks& masks) {
  constexpr std::string_view kName = "segment_ids";
  if (!args.segment_ids_q) {
    check.that(!args.segment_ids_k, kName, "expected the queries' with the keys', got none");
    return;
  }
  const Tensor& queries = *args.segment_ids_q;
  check.operand(kName, queries, {masks.batches, masks.queries}, "B, Tq", kIndexTypes);
  const Tensor keys = of_keys(check, kName, queries, args.segment_ids_k, masks);
  check.operand(kName, keys, {masks.batches, masks.keys}, "B, Tk", kIndexTypes);
  masks.query_segments = View<2>(queries);
  masks.key_segments = View<2>(keys);
}

BlockMask checked_blocks(const Check& check, const AttentionCommon& args, const Inputs& inputs) {
  if (!args.mask_lists && !args.mask_entries && !args.mask_bitmaps) return {};
  if (!args.mask_lists || !args.mask_entries || !args.mask_bitmaps)
    check.fail("mask", "expected its lists, entries and bitmaps, got only some");
  const Tensor& lists = *args.mask_lists;
  const Tensor& entries = *args.mask_entries;
  const Tensor& bitmaps = *args.mask_bitmaps;
  const int query_blocks = ceil_div(inputs.masks.queries, kMaskBlock);
  const int key_blocks = ceil_div(inputs.masks.keys, kMaskBlock);

  check.rank("mask_lists", lists, 4, "B or 1, H or 1, blocks, 3");
  const std::int64_t batches = lists.shape[0];
  const std::int64_t heads = lists.shape[1];
  check.that(batches == 1 || batches == inputs.masks.batches, "mask",
             "expected 1 or B = ", inputs.masks.batches, " batches, got ", batches);
  check.that(heads == 1 || heads == inputs.heads, "mask", "expected 1 or H = ", inputs.heads,
             " heads, got ", heads);
  check.shape("mask_lists", lists,
              {batches, heads, query_blocks + key_blocks, BlockMask::kListWords},
              "B or 1, H or 1, blocks, 3");
  check.shape("mask_entries", entries, {entries.shape[0], 2}, "N, 2");
  check.shape("mask_bitmaps", bitmaps, {bitmaps.shape[0], 2, kMaskBlock, kBitmapRowWords},
              "M, 2, 128, 4");
  for (const auto& [name, tensor] :
       {std::pair{"mask_lists", &lists}, {"mask_entries", &entries}, {"mask_bitmaps", &bitmaps}}) {
    check.dtype(name, *tensor, DType::int32);
    check.contiguous(name, *tensor);
  }
  const int entry_count = count(check, "mask_entries", "entries", entries.shape[0], 0);
  // With no blocks on one side, an entry could name nothing.
  if (lists.numel() == 0 || query_blocks == 0 || key_blocks == 0) return {};
  return {.lists = static_cast<const std::int32_t*>(lists.data),
          .entries = static_cast<const std::int32_t*>(entries.data),
          .bitmaps = static_cast<const std::uint32_t*>(bitmaps.data),
          .batches = static_cast<int>(batches),
          .heads = static_cast<int>(heads),
          .query_blocks = query_blocks,
          .key_blocks = key_blocks,
          .entry_count = entry_count,
          .bitmap_count = count(check, "mask_bitmaps", "bitmaps", bitmaps.shape[0], 0)};
}

void check_row_blocks(const Check& check, const Inputs& inputs) {
  const Masks& masks = inputs.masks;
  const int longest = std::max(masks.queries, masks.keys);
  const double row_blocks =
      (1.0 * masks.batches * ceil_div(longest, kMinBlockRows) + masks.packed_sequences) *
      inputs.heads;
  check.that(row_blocks <= kMaxRowBlocks, "q", "expected at most ", kMaxRowBlocks, " strips of ",
             kMinBlockRows, " tokens in all heads, got ", row_blocks);
}

void check_mask_contents(const Check& check, const AttentionCommon& args, const Context& context) {
  if (!args.mask_lists || !args.mask_entries || !args.mask_bitmaps) return;
  const std::vector<std::int64_t> lists = entries_to_check(*args.mask_lists, context);
  const std::vector<std::int64_t> entries = entries_to_check(*args.mask_entries, context);
  const std::int64_t query_blocks = ceil_div<std::int64_t>(args.q.shape[1], kMaskBlock);
  const std::int64_t all_blocks = args.mask_lists->shape[2];
  for (std::int64_t list = 0; list * BlockMask::kListWords < std::ssize(lists); ++list) {
    const std::int64_t start = lists[list * BlockMask::kListWords];
    const std::int64_t end = start + lists[list * BlockMask::kListWords + 1];
    check.that(0 <= start && start <= end && 2 * end <= std::ssize(entries), "mask_lists",
               "expected list ", list, " within the entries, got [", start, ", ", end, ")");
    const std::int64_t others =
        list % all_blocks < query_blocks ? all_blocks - query_blocks : query_blocks;
    for (std::int64_t i = start, lowest = 0; i < end; lowest = entries[2 * i++] + 1) {
      check.that(lowest <= entries[2 * i] && entries[2 * i] < others &&
                     entries[2 * i + 1] < args.mask_bitmaps->shape[0],
                 "mask_entries", "expected entry ", i, " to name a block in [", lowest, ", ",
                 others, ") and one of the bitmaps, got (", entries[2 * i], ", ",
                 entries[2 * i + 1], ")");
    }
  }
}

}  // namespace

View<4> broadcast(const Tensor& tensor) {
  Tensor padded = tensor;
  const int missing = 4 - tensor.rank;
  for (int axis = 0; axis < 4; ++axis) {
    padded.shape[axis] = axis < missing ? 1 : tensor.shape[axis - missing];
    padded.strides[axis] = axis < missing ? 0 : tensor.strides[axis - missing];
  }
  return tensor.numel() > 0 ? View<4>(padded) : View<4>();
}

Inputs checked_inputs(const Check& check, const AttentionCommon& args) {
  const Tensor& q = args.q;
  const Tensor& k = args.k;
  const Tensor& v = args.v;
  check.rank("q", q, 4, "B, Tq, H, D");
  check.dtype("q", q, kFloatTypes);
  check.rank("k", k, 4, "B, Tk, HK, D");
  check.shape("k", k, {q.shape[0], k.shape[1], k.shape[2], q.shape[3]}, "B, Tk, HK, D");
  check.dtype("k", k, q.dtype);
  check.rank("v", v, 4, "B, Tk, HK, DV");
  check.shape("v", v, {k.shape[0], k.shape[1], k.shape[2], v.shape[3]}, "B, Tk, HK, DV");
  check.dtype("v", v, q.dtype);

  Inputs inputs;
  inputs.q = View<4>(q);
  inputs.k = View<4>(k);
  inputs.v = View<4>(v);
  inputs.heads = count(check, "q", "heads", q.shape[2], 1);
  inputs.kv_heads = count(check, "k", "heads", k.shape[2], 1);
  check.that(inputs.heads % inputs.kv_heads == 0, "k",
             "expected a number of heads that divides H = ", inputs.heads, ", got ",
             inputs.kv_heads);
  inputs.head_size = count(check, "q", "a head size", q.shape[3], 1);
  inputs.value_size = count(check, "v", "a head size", v.shape[3], 1);

  Masks& masks = inputs.masks;
  masks.batches = count(check, "q", "batches", q.shape[0], 0);
  masks.queries = count(check, "q", "tokens", q.shape[1], 0);
  masks.keys = count(check, "k", "tokens", k.shape[1], 0);
  masks.window = checked_window(check, args);
  add_boundaries(check, args, masks);
  add_segments(check, args, masks);
  masks.blocks = checked_blocks(check, args, inputs);
  check_row_blocks(check, inputs);
  inputs.scoring = checked_scoring(check, args, inputs);
  // A kernel reads the nearest entry of these for a position outside them, and there is none.
  if (masks.queries == 0 || masks.keys == 0) {
    masks.query_segments = masks.key_segments = {};
    inputs.scoring.bias = {};
  }
  return inputs;
}

void forward_outputs(const AttentionCommon& args, Outputs& out) {
  const Sizes q = out.of(args.q);
  out.add("out", q.with_last(out.of(args.v)[-1]), args.q.dtype, "B, Tq, H, DV");
  out.add_if(out.asks("return_lse") || out.wants({"q", "k", "v", "bias", "sinks"}), "lse",
             q.leading(), DType::float32);
}

View<3> view_of_lse(const std::optional<Tensor>& lse) {
  View<3> view(lse);
  std::swap(view.stride[1], view.stride[2]);
  return view;
}

void check_contents(const Check& check, const AttentionCommon& args, const Context& context) {
  if (args.cu_seqlens_q)
    check.boundaries("cu_seqlens_q", *args.cu_seqlens_q, args.q.shape[1], context);
  if (args.cu_seqlens_k)
    check.boundaries("cu_seqlens_k", *args.cu_seqlens_k, args.k.shape[1], context);
  check_mask_contents(check, args, context);
}

Refusal tensor_core_refusal(const Inputs& inputs, std::initializer_list<NamedView> others) {
  if (size_of(inputs.q.dtype) != 2)
    return concat("needs bfloat16 or float16, got ", inputs.q.dtype);
  for (const int size : {inputs.head_size, inputs.value_size}) {
    if (size % kVectorWidth != 0 || size > kMaxHeadSize) {
      return concat("needs head sizes that are multiples of ", kVectorWidth, " up to ",
                    kMaxHeadSize, ", got ", size);
    }
  }
  const std::initializer_list<NamedView> own{{"q", inputs.q}, {"k", inputs.k}, {"v", inputs.v}};
  for (const auto& operands : {own, others}) {
    for (const auto& [name, view] : operands) {
      if (view && !view.rows_aligned(16))
        return concat("needs rows of ", name, " that are contiguous and aligned to 16 bytes");
    }
  }
  return {};
}

}  // namespace merganser::attention::dense
