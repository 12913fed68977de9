#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

namespace merganser {

/// B batches of Tq queries and Tk keys; H query heads, of which each H / HK in a row share a head
/// of keys and values. A query sees the keys that all of the masks below allow.
///
/// A GPU needs a 16-bit dtype, head sizes that are multiples of 8 up to 256, and rows that are
/// contiguous and aligned to 16 bytes.
struct AttentionCommon {
  Tensor q;  ///< [B, Tq, H, D]
  Tensor k;  ///< [B, Tk, HK, D]
  Tensor v;  ///< [B, Tk, HK, DV]

  std::optional<double> scale{};    ///< D^-0.5 if absent
  std::optional<Tensor> bias{};     ///< broadcasts to [B, H, Tq, Tk]; added after the scale
  std::optional<double> softcap{};  ///< x becomes softcap tanh(x / softcap), after the bias
  std::optional<Tensor> sinks{};    ///< [H]: one more logit in each row, whose value is zero

  /// A sequence's last query lies at its last key. The window's ends are inclusive.
  bool causal = false;
  std::optional<std::int64_t> window_left{};
  std::optional<std::int64_t> window_right{};

  /// [N + 1] boundaries of packed sequences; B must be 1. Rows outside them are ignored, and give
  /// zeros. If Tq = Tk, the keys' boundaries and segments default to the queries'.
  std::optional<Tensor> cu_seqlens_q{};
  std::optional<Tensor> cu_seqlens_k{};
  std::optional<Tensor> segment_ids_q{};  ///< [B, Tq]; equal ids see each other
  std::optional<Tensor> segment_ids_k{};  ///< [B, Tk]

  /// A block mask, from `compile_mask`: all three or none.
  std::optional<Tensor> mask_lists{};
  std::optional<Tensor> mask_entries{};
  std::optional<Tensor> mask_bitmaps{};

  std::optional<std::string_view> implementation{};  ///< a variant's name; the fastest if absent
};

struct AttentionArgs : AttentionCommon {
  Tensor out;  ///< [B, Tq, H, DV], the dtype of q; zeros for a query that sees no key
  /// [B, Tq, H], float32: the natural log of each row's sum of exponentials, sink included
  std::optional<Tensor> lse{};
};

// It is called as merganser::attention. Inside the library, that also names the family's namespace,
// which Clang could not reopen if this one were inline.
namespace api {
/// softmax(softcap(scale q k^T + bias)) v, in memory that is linear in the lengths.
MERGANSER_API void attention(const AttentionArgs& args, const Context& context);
}  // namespace api
using namespace api;

/// Bytes of workspace that the call needs on a GPU. It reads shapes, never data.
MERGANSER_API std::size_t attention_workspace_size(const AttentionArgs& args);

struct AttentionBackwardArgs : AttentionCommon {
  Tensor out;
  Tensor lse;
  Tensor grad_out;
  std::optional<Tensor> grad_lse{};  ///< zero if absent
  /// If false, grad_q may be summed in any order, which is faster and varies in its last bit.
  bool deterministic = true;

  Tensor grad_q;
  Tensor grad_k;
  Tensor grad_v;
  std::optional<Tensor> grad_bias{};   ///< like bias, if wanted
  std::optional<Tensor> grad_sinks{};  ///< like sinks, if wanted
};

MERGANSER_API void attention_backward(const AttentionBackwardArgs& args, const Context& context);
MERGANSER_API std::size_t attention_backward_workspace_size(const AttentionBackwardArgs& args);

/// With P = MB MH planes, QB = ceil(queries / 128) and KB = ceil(keys / 128). The outputs are int32
/// and contiguous; docs/masks.md gives their format.
struct CompileMaskArgs {
  Tensor mask;  ///< [MB, MH, queries or 1, keys or 1] in DType::boolean
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::optional<std::string_view> implementation{};

  Tensor lists;    ///< [MB, MH, QB + KB, 3]
  Tensor entries;  ///< [2 P QB KB, 2]
  Tensor bitmaps;  ///< [P ceil(mask.shape[2] / 128) ceil(mask.shape[3] / 128), 2, 128, 4]
};

/// Sorts the blocks of a boolean mask into empty, full and partial ones, for `attention`.
MERGANSER_API void compile_mask(const CompileMaskArgs& args, const Context& context);
MERGANSER_API std::size_t compile_mask_workspace_size(const CompileMaskArgs& args);

}  // namespace merganser
