"""A provider of vLLM's two RMSNorm operators. Its compiler chooses providers after its own fusions,
so a norm that it joins with an all-reduce or a quantiser stays its own."""

from typing import Any

import torch
from torch import Tensor
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

import merganser.torch as mg
from merganser.integrations._plugins import decline, say
from merganser.integrations.vllm._hooks import around_platform, replace_layer

_PROVIDER = "merganser"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _refusal(
    x: Tensor, residual: Tensor, weight: Tensor | None, variance_size: int | None
) -> str | None:
    if variance_size is not None:
        return "the plug-in takes the variance of whole rows"
    if any(each is not None and each.dtype not in _FLOATS for each in (x, residual, weight)):
        return "the plug-in needs floats of 16 or 32 bits"
    if residual.shape != x.shape or (weight is not None and weight.shape != x.shape[-1:]):
        return "the plug-in does not broadcast a residual or a weight"
    return None


# vLLM compares the names, types and defaults of these four with its operators'.
def _takes_sum(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    refusal = _refusal(x, x_residual, weight, variance_size)
    if refusal and not torch.compiler.is_dynamo_compiling():
        decline("vllm", refusal, "kernel for a norm")
    return refusal is None


def _takes(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _takes_sum(x, x, weight, epsilon, variance_size)


def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return mg.rms_norm(x, weight, eps=epsilon)


def _fused_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return mg.rms_norm(x, weight, eps=epsilon, residual=x_residual, residual_dtype=x.dtype)


class MerganserGemmaRMSNorm(GemmaRMSNorm):
    """It spares the launches in which vLLM adds 1 to the weight."""

    def forward_cuda(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight, eps = self.weight.data, self.variance_epsilon
        if residual is None:
            chosen = ir.ops.rms_norm.dispatch(x, weight, eps)
        else:
            chosen = ir.ops.fused_add_rms_norm.dispatch(x, residual, weight, eps)
        if chosen.provider != _PROVIDER:
            return super().forward_cuda(x, residual)
        dtype = None if residual is None else x.dtype
        return mg.rms_norm(
            x, weight, eps=eps, weight_offset=1.0, residual=residual, residual_dtype=dtype
        )


def _priorities(own: Any, config: Any) -> Any:
    """They follow any that the user gives, and are part of the key of vLLM's compile cache."""
    defaults = own(config)
    defaults.rms_norm = [_PROVIDER, *defaults.rms_norm]
    defaults.fused_add_rms_norm = [_PROVIDER, *defaults.fused_add_rms_norm]
    return defaults


def register() -> None:
    if _PROVIDER in ir.ops.rms_norm.impls:
        return
    ir.ops.rms_norm.register_impl(_PROVIDER, supports_args=_takes)(_rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_takes_sum)(
        _fused_add_rms_norm
    )
    around_platform("get_default_ir_op_priority", _priorities)
    replace_layer(MerganserGemmaRMSNorm)
    say("vllm has Merganser's kernels for its RMS norms")
