"""What the replacements need to know of transformers' modules."""

from typing import Any

import torch

from merganser.ops.gemm import PlainActivation

Module = Any
"""One of transformers', whose attributes have no types."""

NAME = "merganser"
"""In transformers' registries."""

_ACTIVATIONS: dict[str, PlainActivation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu_sq",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def activation_of(module: Module) -> PlainActivation | None:
    """None if no epilogue has it."""
    return _ACTIVATIONS.get(type(getattr(module, "act_fn", None)).__name__)


def is_plain_linear(module: Module) -> bool:
    """Whether its weight and bias say all that it does: adapters, quantisers and tensor parallelism
    replace or hook a layer, and may do so after `patch`."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return (
        type(module) is torch.nn.Linear
        and type(module.weight) is torch.nn.Parameter
        and "forward" not in module.__dict__
        and not any(hooks)
    )


def is_trained(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
