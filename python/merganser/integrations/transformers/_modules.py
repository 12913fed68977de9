"""What the replacements need to know of transformers' modules."""

from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules import module as torch_module
from transformers import activations

from merganser.ops.activations import PlainActivation

Module = Any
"""One of transformers', whose attributes have no types."""

NAME = "merganser"
"""In transformers' registries."""

_ACTIVATIONS: dict[type, PlainActivation] = {
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.ReLUSquaredActivation: "relu_sq",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def is_from(package: str, thing: Any) -> bool:
    """Whether a class or a function was defined there."""
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == package


def class_of(module: Module) -> type:
    """Beneath the one that FSDP puts over it."""
    return next(c for c in type(module).__mro__ if not issubclass(c, FSDPModule))


def attention_layers(model: Module) -> list[Module]:
    """Of a text model. Kimi's delta layers go by the same name."""
    layers = (getattr(layer, "self_attn", None) for layer in model.layers)
    return [x for x in layers if x is not None and not hasattr(x, "conv1d")]


def is_ours(method: Any) -> bool:
    return isinstance(method, partial) and is_from(NAME, method.func)


def forward_name(module: Module) -> str:
    """Accelerate keeps the real one under another name, and moves operands before it calls that."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def has_own_forward(module: Module) -> bool:
    """Whether it runs its class's, or the replacement for that."""
    present = module.__dict__.get(forward_name(module))
    if present is None or is_ours(present):
        return True
    return getattr(present, "__func__", None) is type(module).forward


def is_offloaded(module: Module) -> bool:
    return bool(getattr(module.__dict__.get("_hf_hook"), "offload", False))


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def can_bypass(module: Module) -> bool:
    """Whether a kernel may do its work without calling it. Adapters, quantisers and tensor
    parallelism replace or hook a module, and may do so after `patch`."""
    if has_hooks(module):
        return False
    # Accelerate, which offloads, sets a `forward` too.
    return "forward" not in module.__dict__ or (
        has_own_forward(module) and not is_offloaded(module)
    )


def activation_of(module: Module) -> PlainActivation | None:
    """None if no epilogue can stand for it."""
    function: Module = module._modules.get("act_fn")
    name = _ACTIVATIONS.get(type(function))
    return name if name and can_bypass(function) else None


def is_plain_linear(module: Module) -> bool:
    """Whether its weight and bias say all that it does."""
    return (
        type(module) is torch.nn.Linear
        and type(module._parameters.get("weight")) is torch.nn.Parameter
        and "bias" in module._parameters
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )


def is_quantised(weight: torch.Tensor) -> bool:
    """Quantisers use a narrow dtype, or a tensor class of their own."""
    is_plain = type(weight) is torch.nn.Parameter or is_from("torch", type(weight))
    return not is_plain or weight.element_size() < 2


def is_trained(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
