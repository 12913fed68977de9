#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "attention/dense/problem.h"
#include "core/operator.h"
#include "merganser/attention.h"

// What the definitions of attention and attention_backward share.
namespace merganser::attention::dense {

inline constexpr std::tuple kCommonFields{
    field(Role::input, "q", &AttentionCommon::q),
    field(Role::input, "k", &AttentionCommon::k),
    field(Role::input, "v", &AttentionCommon::v),
    field(Role::input, "bias", &AttentionCommon::bias),
    field(Role::input, "sinks", &AttentionCommon::sinks),
    field(Role::input, "cu_seqlens_q", &AttentionCommon::cu_seqlens_q),
    field(Role::input, "cu_seqlens_k", &AttentionCommon::cu_seqlens_k),
    field(Role::input, "segment_ids_q", &AttentionCommon::segment_ids_q),
    field(Role::input, "segment_ids_k", &AttentionCommon::segment_ids_k),
    field(Role::input, "mask_lists", &AttentionCommon::mask_lists),
    field(Role::input, "mask_entries", &AttentionCommon::mask_entries),
    field(Role::input, "mask_bitmaps", &AttentionCommon::mask_bitmaps),
    field(Role::option, "scale", &AttentionCommon::scale),
    field(Role::option, "softcap", &AttentionCommon::softcap),
    field(Role::option, "causal", &AttentionCommon::causal),
    field(Role::option, "window_left", &AttentionCommon::window_left),
    field(Role::option, "window_right", &AttentionCommon::window_right),
    field(Role::option, "implementation", &AttentionCommon::implementation),
};

Inputs checked_inputs(const Check& check, const AttentionCommon& args);
void forward_outputs(const AttentionCommon& args, Outputs& out);

// Kernels see it as [B, H, Tq].
View<3> view_of_lse(const std::optional<Tensor>& lse);

// As [B, H, Tq, Tk], with missing axes in front.
View<4> broadcast(const Tensor& tensor);

// Under MERGANSER_CHECK=1: the boundaries and the block mask.
void check_contents(const Check& check, const AttentionCommon& args, const Context& context);

using NamedView = std::pair<std::string_view, const View<4>&>;

// What every GPU tier needs: a 16-bit dtype, head sizes that are multiples of 8 up to kMaxHeadSize,
// and rows that are contiguous and aligned to 16 bytes. The front ends copy inputs that are not.
Refusal tensor_core_refusal(const Inputs& inputs, std::initializer_list<NamedView> others);

}  // namespace merganser::attention::dense
