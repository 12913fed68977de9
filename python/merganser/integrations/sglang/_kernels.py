"""SGLang's kernels for prefill and decoding. They extend its Triton ones, which keep verification
and whatever else Merganser does not offer."""

from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel

import merganser.torch as mg
from merganser.integrations._plugins import say
from merganser.integrations._rule import heads_of, raw_gates

_NULL_SLOT = 0
_CHUNK = 64  # the unit of track_chunk_idx


def install(kernel: Any, dispatcher: Any) -> None:
    dispatcher.extend_kernel = dispatcher.decode_kernel = kernel
    dispatcher.supports_packed_decode = dispatcher.supports_packed_decode_safe_gate = True
    say("sglang prefills and decodes its delta-rule layers on Merganser")


def _decode(rule: Any, qkv: Any, a: torch.Tensor, b: torch.Tensor, call: dict[str, Any]) -> Any:
    """q, k and v are [B, 1, heads, size], and the result is [1, B, HV, V]."""
    gates = raw_gates(call["A_log"], call["dt_bias"], call.get("lower_bound"))
    rows = len(qkv[0])
    out = rule(
        *qkv,
        a.reshape(rows, 1, *gates["dt_bias"].shape),
        b.reshape(rows, 1, len(gates["a_log"])),
        call["ssm_states"],
        state_indices=call["cache_indices"],
        null_slot=_NULL_SLOT,
        scale=call.get("scale"),
        **gates,
    )
    return out.transpose(0, 1)


def _extend(rule: Any, tokens: Any, call: dict[str, Any], **options: Any) -> Any:
    """Slot 0 is no null slot here: SGLang may pass a copy of just the batch's states."""
    pool, slots, snapshots = call["ssm_states"], call["cache_indices"], call.get("track_state")
    options |= {
        "cu_seqlens": call["query_start_loc"],
        "batch_invariant": is_batch_invariant_mode_enabled(),
    }
    if snapshots is None:
        return rule(*tokens, pool, state_indices=slots, **options)

    # The snapshots are not in the pool, so the call runs on one that holds both. A row of
    # padding, at -1, reads and writes back what some real row does.
    count = len(slots)
    rows = torch.arange(count, device=slots.device)
    real = torch.where(slots >= 0, rows, slots.argmax())
    slots = slots[real].clamp(min=_NULL_SLOT).long()
    both = snapshots.new_empty(2 * count, *pool.shape[1:])
    both[:count] = pool.index_select(0, slots)
    out = rule(
        *tokens,
        both,
        checkpoint_indices=count + rows,
        checkpoint_offsets=call["track_chunk_idx"] * _CHUNK,
        **options,
    )
    pool.index_copy_(0, slots, both[real].to(pool.dtype))
    snapshots.copy_(both[count:])
    return out


class _Decoding:
    _rule: Any

    def packed_decode(self, mixed_qkv: Any, a: Any, b: Any, **call: Any) -> Any:
        if call.get("replayssm_d") is not None:
            say("sglang decodes with its own kernel, which keeps the records of ReplaySSM")
            return super().packed_decode(mixed_qkv, a, b, **call)  # type: ignore[misc]
        return _decode(self._rule, heads_of(mixed_qkv[:, None], call["ssm_states"]), a, b, call)

    def decode(self, q: Any, k: Any, v: Any, a: Any, b: Any, **call: Any) -> Any:
        return _decode(self._rule, [x.transpose(0, 1) for x in (q, k, v)], a, b, call)


class MerganserKDAKernel(_Decoding, TritonKDAKernel):
    _rule = staticmethod(mg.kda_decode)

    def extend(self, q: Any, k: Any, v: Any, g: Any, beta: Any, **call: Any) -> Any:
        options: dict[str, Any] = {"l2norm": True, "state_layout": "vk"}
        if call.get("A_log") is not None:
            options = raw_gates(call["A_log"], call["dt_bias"], call.get("lower_bound"))
        options["beta_sigmoid"] = call.get("beta_is_raw", False)
        out = _extend(mg.kda_prefill, (q, k, v, g, beta), call, **options)
        return (out, None) if call.get("return_intermediate_states") else out


class MerganserGDNKernel(_Decoding, TritonGDNKernel):
    _rule = staticmethod(mg.gated_delta_rule_decode)
    keeps_only_snapshots = True

    def extend(self, q: Any, k: Any, v: Any, g: Any, beta: Any, **call: Any) -> Any:
        if call.get("out") is not None or not call.get("inplace_update", True):
            say("sglang scores multiple items with its own kernel")
            return super().extend(q, k, v, g, beta, **call)
        options = {"l2norm": call.get("use_qk_l2norm_in_kernel", True), "state_layout": "vk"}
        return _extend(mg.gated_delta_rule_prefill, (q, k, v, g, beta), call, **options), None, None
