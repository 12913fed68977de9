"""The families of models that `patch` knows, and the forward for each of their modules."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from merganser.integrations.transformers import _delta, _experts, _layers
from merganser.integrations.transformers._modules import Module, class_of
from merganser.integrations.transformers._support import log_fallback, operand_dtype

Refusal = Callable[[Module, torch.device, torch.dtype], str | None]


class Forward(NamedTuple):
    function: Callable[..., Any]
    """It runs transformers' own code whenever `refusal` gives a reason."""
    operators: str
    refusal: Refusal


def _unless_refused(
    function: Callable[..., Any], refusal: Refusal, self: Module, *positional: Any, **named: Any
) -> Any:
    x = positional[0] if positional else named.get("hidden_states", named.get("x"))
    if isinstance(x, torch.Tensor):
        reason = refusal(self, x.device, operand_dtype(x))
        if not reason:
            return function(self, *positional, **named)
        log_fallback(type(self).__name__, reason)
    return type(self).forward(self, *positional, **named)


def _forward(function: Callable[..., Any], operators: str, refusal: Refusal) -> Forward:
    return Forward(partial(_unless_refused, function, refusal), operators, refusal)


def _delta_layer(project: Callable[..., Any], rule: str) -> Forward:
    operators = f"causal_conv1d, {rule}, {rule}_decode_step"
    return Forward(partial(_delta.layer, project), operators, _delta.refusal)


_SHARED = {
    "RMSNorm": _forward(_layers.norm, "rms_norm", _layers.norm_refusal),
    "RMSNormGated": _forward(_layers.gated_norm, "rms_norm", _layers.gated_norm_refusal),
    "MLP": _forward(_layers.mlp, "linear", _layers.mlp_refusal),
    "TopkRouter": _forward(_experts.sigmoid_router, "route", _experts.router_refusal),
    "TopKRouter": _forward(_experts.softmax_router, "route", _experts.router_refusal),
}
_QWEN = _SHARED | {"RMSNorm": _forward(_layers.zero_centred_norm, "rms_norm", _layers.norm_refusal)}
_QWEN3_5 = _QWEN | {"GatedDeltaNet": _delta_layer(_delta.qwen3_5, "gated_delta_rule")}

# For each family, what its classes' names begin with, and the forward for each ending.
_FAMILIES = {
    "llama": ("Llama", _SHARED),
    "deepseek_v3": ("DeepseekV3", _SHARED),
    "kimi_linear": ("KimiLinear", _SHARED | {"DeltaAttention": _delta_layer(_delta.kimi, "kda")}),
    "qwen3_next": (
        "Qwen3Next",
        _QWEN | {"GatedDeltaNet": _delta_layer(_delta.qwen3_next, "gated_delta_rule")},
    ),
    "qwen3_5": ("Qwen3_5", _QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5),
}


def kind_of(module: Module | type) -> tuple[str | None, dict[str, Forward]]:
    """The ending of its class's name. A subclass from elsewhere may do anything, and has none."""
    own = module if isinstance(module, type) else class_of(module)
    package, _, family = own.__module__.rpartition(".")[0].rpartition(".")
    if package != "transformers.models" or family not in _FAMILIES:
        return None, {}
    prefix, forwards = _FAMILIES[family]
    return own.__name__.removeprefix(prefix), forwards
