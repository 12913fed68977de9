"""Paged attention for TokenSpeed's registry, which leaves to its own kernels any call that the
signatures and traits here do not match."""

from typing import Any

import torch
from tokenspeed_kernel.platform import ArchVersion, current_platform

import merganser.torch as mg
from merganser.integrations._plugins import decline, say
from merganser.integrations.tokenspeed._registry import add

_HOPPER = ArchVersion(9, 0)


def _attend(q: torch.Tensor, call: dict[str, Any], boundaries: Any = None) -> torch.Tensor:
    lengths = call["cache_seqlens"]
    out = mg.paged_attention(
        q,
        call["k_cache"],
        call["v_cache"],
        call["page_table"][: len(lengths)],
        lengths,
        cu_seqlens_q=boundaries,
        scale=call["softmax_scale"],
        window=call["window_left"] if call["window_left"] >= 0 else None,
        softcap=call["logit_cap"] or None,
        sinks=call["sinks"],
    )
    return out.flatten(0, 1)


def _mha_decode_with_kvcache(**call: Any) -> torch.Tensor:
    return _attend(call["q"].unflatten(0, (-1, call["max_seqlen_q"])), call)


def _mha_extend_with_kvcache(**call: Any) -> torch.Tensor:
    return _attend(call["q"][None], call, call["cu_seqlens_q"])


def register() -> None:
    if current_platform().arch_version != _HOPPER:
        decline("tokenspeed-kernel", "the plug-in's are for Hopper", "attention")
        return
    operands = "q", "k_cache", "v_cache"
    for kernel in (_mha_decode_with_kvcache, _mha_extend_with_kvcache):
        add(kernel, operands, head_dim=range(8, 257, 8), return_lse=[False], is_causal=[True])
    say("tokenspeed-kernel has Merganser's kernels for causal attention to a 16-bit cache")
