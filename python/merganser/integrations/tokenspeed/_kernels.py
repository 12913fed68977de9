"""Kernels for TokenSpeed's registry, which calls them by keyword."""

import os
from typing import Any

from tokenspeed_kernel.ops.attention.gdn import GdnChunkPrefillResult
from tokenspeed_kernel.ops.attention.kda import KdaPrefillResult

import merganser.torch as mg
from merganser.integrations._plugins import say
from merganser.integrations._rule import raw_gates
from merganser.integrations.tokenspeed._registry import add

_KDA_OVERRIDE = "TOKENSPEED_KERNEL_OVERRIDE_ATTENTION_KDA_PAGED_PREFILL"


def _kda_paged_prefill(**call: Any) -> Any:
    """The GPU plans the call and skips padding, so the host's hints are not needed."""
    out, state = mg.kda(
        *(call[name] for name in ("q", "k", "v", "g_raw", "beta_logits")),
        initial_state=call["initial_state"],
        cu_seqlens=call["cu_seqlens"],
        **raw_gates(call["A_log"], call["dt_bias"], call["lower_bound"]),
    )
    return KdaPrefillResult(out, state)


def _gdn_chunk_prefill(**call: Any) -> Any:
    if call["output_h"]:  # Only an override leads here.
        raise NotImplementedError("[merganser_gdn_chunk_prefill] output_h: not supported")
    out, state = mg.gated_delta_rule(
        *(call[name] for name in ("q", "k", "v", "g", "beta")),
        scale=call["scale"],
        l2norm=call["qk_l2norm"],
        initial_state=call["initial_state"],
        state_layout="vk",
        cu_seqlens=call["cu_seqlens"],
    )
    return GdnChunkPrefillResult(out, state if call["output_final_state"] else None)


def _gdn_decode_step(**call: Any) -> Any:
    return mg.gated_delta_rule_decode(
        *(call[name] for name in ("q", "k", "v", "a", "b", "initial_state")),
        state_indices=call["initial_state_indices"],
        write_indices=call["output_state_indices"],
        scale=call["scale"],
        **raw_gates(call["A_log"], call["dt_bias"]) | {"l2norm": call["use_qk_l2norm"]},
    )


def register() -> None:
    operands = "q", "k", "v"
    add(_gdn_chunk_prefill, operands, output_h=[False])
    add(_gdn_decode_step, operands)
    name = add(_kda_paged_prefill, operands, recurrent_layout=["v_major"], prefill_capacity=[True])
    # The runtime asks for KDA by the name of one of its own solutions, which no priority outranks.
    os.environ.setdefault(_KDA_OVERRIDE, name)
    say("tokenspeed-kernel has Merganser's kernels for its delta-rule layers")
