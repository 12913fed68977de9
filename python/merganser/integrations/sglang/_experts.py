"""In place of the function behind SGLang's Triton runner of experts."""

from collections.abc import Iterator
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import get_device_capability

import merganser.torch as mg
from merganser.integrations._plugins import decline, say

# Each must be off. The function's other options are honoured below.
_NOT_OFFERED = (
    *("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant", "w1_zp", "w2_zp"),
    *("a1_q", "a1_scale", "a2_scale"),
    *("apply_router_weight_on_input", "no_combine", "defer_sum", "fuse_swiglu_interleaved"),
)


@cache
def _defaults(function: Any) -> dict[str, Any]:
    return {name: x.default for name, x in signature(function).parameters.items()}


@cache
def _is_hopper() -> bool:
    return tuple(get_device_capability()) == (9, 0)


def _gate(call: Any) -> dict[str, Any] | None:
    """The options of `moe` that give this activation, if any do."""
    match call.is_gated and call.activation, call.gemm1_alpha, call.gemm1_limit, call.swiglu_limit:
        case "silu", None, None, limit:
            return {"activation": "silu", "gate_limit": limit}
        case "silu", 1.702, limit, None if limit:
            layout = "interleaved" if call.gate_up_interleaved else "concat"
            return {"activation": "swiglu_oai", "gate_limit": limit, "gate_layout": layout}
        case "gelu" | "gelu_tanh" as name, None, None, None:
            return {"activation": name}
        case "situ", None | 4, 25, None:
            return {"activation": "situ"}
    return None


def _refusals(call: Any) -> Iterator[str]:
    if not _is_hopper():
        yield "the plug-in's are for Hopper"
    if is_batch_invariant_mode_enabled():
        yield "the plug-in does not offer deterministic inference"
    for name in _NOT_OFFERED:
        if (value := getattr(call, name)) is not None and value is not False:
            yield f"the plug-in does not offer {name}"
    blocks = {tuple(x or ()) for x in (call.block_shape, call.w2_block_shape or call.block_shape)}
    if call.use_fp8_w8a8 and (blocks != {(128, 128)} or call.w1_scale.dtype != torch.float32):
        yield "the plug-in needs float8 weights to be in blocks of 128 x 128, with float32 scales"
    if call.hidden_states.dtype not in (torch.bfloat16, torch.float16):
        yield f"the plug-in needs a 16-bit model, got {call.hidden_states.dtype}"
    multiple, sizes = 128 if call.use_fp8_w8a8 else 8, tuple(call.w2.shape[1:])
    if any(size % multiple for size in sizes):
        yield f"the plug-in needs sizes that are multiples of {multiple}, got {sizes}"
    if _gate(call) is None:
        yield f"the plug-in has no {call.activation} with this model's gate and limits"


def fused_experts(own: Any, *given: Any, **named: Any) -> Any:
    defaults = _defaults(own)
    call = SimpleNamespace(**defaults | dict(zip(defaults, given, strict=False)) | named)
    if refusal := next(_refusals(call), None):
        decline("sglang", refusal, "experts")
        return own(*given, **named)
    say("sglang runs its experts on Merganser")

    x, factor = call.hidden_states, call.routed_scaling_factor
    options = {"gate_up_bias": call.b1, "down_bias": call.b2, **(_gate(call) or {})}
    if call.use_fp8_w8a8:
        options |= {"gate_up_scale": call.w1_scale, "down_scale": call.w2_scale}
    operands = x, call.w1, call.w2, call.topk_ids, call.topk_weights
    if call.inplace:  # `out` may not be `x`.
        return torch.mul(mg.moe(*operands, **options), 1 if factor is None else factor, out=x)
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = torch.empty_like(x)
    mg.moe(*operands, out=out, **options)
    return out if factor in (None, 1) else out.mul_(factor)
