#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "merganser/context.h"
#include "merganser/export.h"
#include "merganser/tensor.h"

namespace merganser {

/// Two names for x * sigmoid(x).
enum class ConvActivation : std::uint8_t { silu, swish };

/// B batches of T tokens with D channels; W taps, from 2 to 4; N sequences. A state holds the
/// W - 1 tokens before a sequence's next one, oldest first.
struct CausalConv1dCommon {
  Tensor x;                      ///< [B, T, D]
  Tensor weight;                 ///< [D, W]; the last tap meets the current token
  std::optional<Tensor> bias{};  ///< [D]

  std::optional<ConvActivation> activation{};
  std::optional<std::string_view> implementation{};  ///< a variant's name; the fastest if absent
};

struct CausalConv1dArgs : CausalConv1dCommon {
  std::optional<Tensor> initial_state{};  ///< [N, W - 1, D]; zero if absent
  std::optional<Tensor> cu_seqlens{};     ///< [N + 1] boundaries of packed sequences; B must be 1

  Tensor out;          ///< like x
  Tensor final_state;  ///< [N, W - 1, D], the dtype of x
};

/// A causal convolution of each channel by itself, computed in float32:
///   out[t] = activation(bias + sum over w of weight[:, w] * x[t - (W - 1) + w])
MERGANSER_API void causal_conv1d(const CausalConv1dArgs& args, const Context& context);

struct CausalConv1dBackwardArgs : CausalConv1dCommon {
  std::optional<Tensor> initial_state{};
  std::optional<Tensor> cu_seqlens{};
  Tensor grad_out;                           ///< like x
  std::optional<Tensor> grad_final_state{};  ///< [N, W - 1, D]; zero if absent

  Tensor grad_x;                               ///< like x
  Tensor grad_weight;                          ///< [D, W]
  std::optional<Tensor> grad_bias{};           ///< [D], if wanted
  std::optional<Tensor> grad_initial_state{};  ///< [N, W - 1, D], if wanted
};

MERGANSER_API void causal_conv1d_backward(const CausalConv1dBackwardArgs& args,
                                          const Context& context);

/// Bytes of workspace that the backward pass needs on a GPU. It reads shapes, never data.
MERGANSER_API std::size_t causal_conv1d_backward_workspace_size(
    const CausalConv1dBackwardArgs& args);

/// Slots are named as in PrefillArgs, and a state is the first W - 1 columns of one.
struct CausalConv1dPrefillArgs : CausalConv1dCommon {
  Tensor state;                           ///< [slots, W - 1 + drafts, D], any strides; updated
  std::optional<Tensor> cu_seqlens{};     ///< [N + 1] boundaries of packed sequences; B must be 1
  std::optional<Tensor> state_indices{};  ///< [N], where each sequence starts; slot n if absent
  std::optional<Tensor> write_indices{};  ///< [N], for its last state; state_indices if absent
  /// [N] each: the slot for the state after so many of a sequence's tokens, if it has as many.
  std::optional<Tensor> checkpoint_indices{}, checkpoint_offsets{};
  std::optional<std::int64_t> null_slot{};

  Tensor out;  ///< like x
};

/// `causal_conv1d` for a server, with its bits, on a pool of states that is updated in place.
MERGANSER_API void causal_conv1d_prefill(const CausalConv1dPrefillArgs& args,
                                         const Context& context);

struct CausalConv1dDecodeArgs : CausalConv1dCommon {
  Tensor state;  ///< [slots, W - 1 + drafts, D], updated in place
  /// [B] distinct slots; row b has slot b if absent. A row whose index is outside the pool, or is
  /// `null_slot`, is padding: it touches no state, and its output is zero. Rows that share a slot
  /// give NaN, and leave it there.
  std::optional<Tensor> state_indices{};
  std::optional<std::int64_t> null_slot{};

  Tensor out;  ///< like x

  /// [B], for speculative decoding: how many of the last step's tokens count, from 1 to drafts + 1,
  /// or the row gives NaN. With a of them, the history is columns a - 1 to a + W - 3, and the call
  /// stores it less its first column, and then all T inputs. If absent, the state is the first
  /// W - 1 columns.
  std::optional<Tensor> num_accepted{};
  /// [N + 1] boundaries of rows of different lengths, packed along T; B must be 1, and the indices
  /// and counts are then [N]. An empty row is padding, and tokens of no row give zeros. A row with
  /// more tokens than the pool has room for gives NaN.
  std::optional<Tensor> cu_seqlens{};
};

/// Continues each row's sequence by a few tokens, with the bits that `causal_conv1d` gives.
MERGANSER_API void causal_conv1d_decode(const CausalConv1dDecodeArgs& args, const Context& context);

}  // namespace merganser
